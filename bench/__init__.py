"""Benchmarks: a load generator, the roofline, the scheduler's simulator, and single measurements."""
