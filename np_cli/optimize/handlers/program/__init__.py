"""The handlers that act on a torch.export program, before it becomes ONNX."""
