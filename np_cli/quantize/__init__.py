"""Choosing a model's numbers, for any target."""
