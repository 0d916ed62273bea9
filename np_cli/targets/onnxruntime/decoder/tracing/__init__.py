"""From a transformers model to ONNX nodes, by running its code once without its large weights.

`torch.export` takes five times as long, and fails on dynamic RoPE. Here the batch and the sequence have sizes that no
other axis has a factor of, so that plain shapes say which axes vary.
"""
