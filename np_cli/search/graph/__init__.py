"""Automatic mixed precision for graphs and programs."""
