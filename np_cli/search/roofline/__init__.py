"""Estimates of how fast a precision mix runs on a GPU, from the model's shapes alone."""
