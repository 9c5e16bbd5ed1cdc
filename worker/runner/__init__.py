"""Runs a pipeline stage's steps on its devices."""
