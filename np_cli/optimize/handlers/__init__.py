"""The pattern handlers of graph_optimize, one file a family."""
