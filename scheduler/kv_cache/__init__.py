"""Block pools, the prefix cache, and a manager for each kind of cache."""
