"""Models of several graphs: encoder-decoder models, and ONNX files that feed one another."""
