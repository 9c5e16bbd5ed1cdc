"""Sums over a model's parameters and caches: its stages, what fits a device, and the least that a step costs."""
