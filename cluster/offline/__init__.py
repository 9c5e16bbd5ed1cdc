"""An engine in this process, with no Ray."""
