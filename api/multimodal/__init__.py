"""Images in chat: from URLs to the tokens and tiles of a request."""
