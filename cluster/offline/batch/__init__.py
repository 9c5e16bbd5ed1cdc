"""Batch jobs, for `podserve generate --input`: a file of requests in, and a file of results out."""
