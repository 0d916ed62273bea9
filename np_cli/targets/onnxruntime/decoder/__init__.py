"""Language models as ONNX graphs with a KV cache: exporting, optimizing and quantizing them."""
