"""The scheduler's part in speculative decoding: how many drafts a step has, and room for them."""
