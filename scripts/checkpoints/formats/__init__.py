"""The published formats of quantized weights. Each module's `convert` takes a checkpoint's folder."""
