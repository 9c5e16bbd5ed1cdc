"""Launch files. `templates/` is installed with the package, for `podserve plan --write`."""
