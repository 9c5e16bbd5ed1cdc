"""Brings a checkpoint's tensors to the devices that need them."""
