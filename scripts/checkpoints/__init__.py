"""The generator of `tests/data/checkpoints`. Start at `recipes`."""
