"""Steps to tokens: the gRPC service, the runner, models, loading and sampling."""
