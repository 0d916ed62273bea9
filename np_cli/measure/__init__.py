"""Profiling and evaluation."""
