"""Finds and reads a checkpoint's files, without JAX."""
