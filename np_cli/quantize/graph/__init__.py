"""Graph quantization in four stages: prepare, calibrate, decide and lower."""
