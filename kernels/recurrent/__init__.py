"""Mamba-2 and gated DeltaNet on a ragged batch."""
