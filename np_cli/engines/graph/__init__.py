"""Engines that act on ONNX graphs."""
