"""Scores that are computed the same way for every model."""
