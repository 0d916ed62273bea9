"""graph_optimize: rewrites that keep a model's results."""
