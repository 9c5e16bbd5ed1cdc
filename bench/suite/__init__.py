"""`podserve bench suite`: named shapes and workloads, each on a server of its own."""
