"""The layers that models are built from. They declare their weights and caches, and run on one device's shard."""
