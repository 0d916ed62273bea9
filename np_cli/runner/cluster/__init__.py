"""The Ray executor. Nothing here is imported unless it is asked for."""
