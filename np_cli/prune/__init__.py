"""Structured pruning of an ONNX graph, with no training and no labels."""
