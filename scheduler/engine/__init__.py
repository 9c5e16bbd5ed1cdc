"""The loop and the I/O around the scheduler."""
