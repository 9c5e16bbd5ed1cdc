"""The ways in which quantized checkpoints are stored. Each is one class, which `registry.py` lists."""
