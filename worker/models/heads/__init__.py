"""Draft heads: small networks that guess further tokens from the hidden states of a model, their target."""
