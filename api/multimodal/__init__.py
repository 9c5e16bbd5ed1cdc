"""Images in chat: from URLs to the tokens and patches of a request."""
