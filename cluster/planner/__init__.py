"""Which layouts of a model fit a TPU slice, and how fast they could be."""
