"""ONNX graphs: their files, modules and layers, and sessions that run them."""
