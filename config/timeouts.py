"""Timeouts that are no settings, but that a test must be able to shorten in every process of a cluster."""

import os


def timeout(name: str, default: float) -> float:
    """A timeout in seconds. $PODSERVE_<NAME>_SECONDS overrides the default, and child processes inherit it."""
    return float(os.environ.get(f"PODSERVE_{name}_SECONDS", default))
