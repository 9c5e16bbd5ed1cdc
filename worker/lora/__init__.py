"""LoRA adapters: their files, their copies in host memory, and the slots that hold them on the devices."""
