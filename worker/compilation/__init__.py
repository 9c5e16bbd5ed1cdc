"""Compiled programs, and the compile cache that keeps them."""
