"""The files that launch a layout on Google Cloud."""
