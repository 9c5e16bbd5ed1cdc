"""OpenAI's routes: their request bodies, and their responses."""
