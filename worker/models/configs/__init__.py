"""From `config.json` to transformers' config object, refusing whatever a model would silently leave out."""
