"""The indexer of sparse attention, which chooses the groups of keys that each token attends to."""
