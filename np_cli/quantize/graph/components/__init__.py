"""Quantizing a model of several graphs."""
