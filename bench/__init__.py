"""Benchmarks: the roofline, a load generator for any OpenAI URL, and the same load in one process."""
