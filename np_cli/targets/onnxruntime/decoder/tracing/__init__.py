"""From a transformers model to ONNX nodes, by running its code once without its large weights.

torch's exporter reasons about symbolic sizes, which takes minutes. Here the batch and the sequence have sizes that no
other axis has a factor of, so that plain shapes say which axes vary.
"""
