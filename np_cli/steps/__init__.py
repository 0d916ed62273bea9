"""One thin adapter a step, from settings to an engine."""
