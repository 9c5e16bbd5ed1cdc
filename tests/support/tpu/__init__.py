"""What the checks for TPUs share: the cases, and how a lowered or a compiled program is examined."""
