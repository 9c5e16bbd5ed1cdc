"""One file for each family of models, with its tool format and its reasoning format."""
