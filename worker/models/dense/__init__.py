"""Families with attention and one MLP in every layer."""
