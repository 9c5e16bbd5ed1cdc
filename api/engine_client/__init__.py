"""The API server's side of its streams to the engines: routing, and resubmitting after a fault."""
