"""What the tests of the API server share."""
