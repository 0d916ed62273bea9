"""A sweep that names its winner: which trials are run, which can be passed over, and which is the best."""
