"""Graph quantization in four stages: decide, observe, prepare, lower."""
