"""The plan, its cache keys, and running it."""
