"""Describes a checkpoint's model without its weights (`AbstractModel`), and brings its tensors to the devices."""
