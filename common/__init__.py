"""What two packages share, and is no setting."""
