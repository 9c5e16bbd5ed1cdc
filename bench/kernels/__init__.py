"""`podserve bench kernels`. Each operation has a file of cases, which `check.py` runs on every kernel."""
