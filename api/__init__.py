"""HTTP to token ids and back: schemas, routes, chat templates and detokenising."""
