"""Measuring a model of several graphs."""
