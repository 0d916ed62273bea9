"""Number formats, ranges, packing and error measures."""
