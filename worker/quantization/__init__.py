"""Quantization schemes, and the formats of quantized checkpoints."""
