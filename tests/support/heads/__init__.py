"""Small draft heads under their published tensor names, and what they should compute."""
