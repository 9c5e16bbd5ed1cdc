"""`podserve bench`."""

from podserve.cli.bench.serve import register

__all__ = ["register"]
