"""Puts an engine's workers on the hosts of a Ray cluster."""
