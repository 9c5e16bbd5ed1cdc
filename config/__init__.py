"""Settings, and what a checkpoint's `config.json` says about its shapes and caches."""
