"""StructuredOutputManager, and the token masks that enforce them."""
