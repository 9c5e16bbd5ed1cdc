"""Block pools, the prefix cache, and a policy for each kind of cache."""
