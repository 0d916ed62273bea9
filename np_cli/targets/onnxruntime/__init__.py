"""The target onnxruntime: ONNX graphs on ONNX Runtime's integer kernels."""
