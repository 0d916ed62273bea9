"""Quantizing an ONNX graph, as far as that is the same for every runtime that starts from one."""
