"""Searches for the fastest mix of precisions within a budget, and the Roofline."""
