"""The files of `podserve generate`."""
