"""The scheduler under simulated users and workers."""
