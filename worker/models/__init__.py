"""Each family of models is one file, which `registry.py` names. `base.py` says what such a file provides."""
