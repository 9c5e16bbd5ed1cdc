"""What all routes share: access checks, reading bodies and streaming responses."""
