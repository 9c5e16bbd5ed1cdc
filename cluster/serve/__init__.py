"""The Ray Serve application, and the servers that deploy it."""
