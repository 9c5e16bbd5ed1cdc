"""The low-rank products that LoRA adapters add to a matrix's own."""
