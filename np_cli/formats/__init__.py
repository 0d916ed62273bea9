"""Number formats: which values each holds, and how they are scaled, rounded and packed."""
