"""Comparisons with other tools. Run each from the repository's root, as `python -m benchmarks.<name>`."""
