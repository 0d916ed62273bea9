"""Data set readers and preprocessing."""
