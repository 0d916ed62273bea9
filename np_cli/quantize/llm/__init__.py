"""Quantizing a language model's checkpoint, a block at a time."""
