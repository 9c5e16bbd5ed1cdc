"""Finds and reads a checkpoint's files, without JAX."""

import os

# On import, transformers says that it lacks PyTorch, and its config classes warn of settings that we do honour.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
