"""The XNNPACK target: a torch.export program, quantized by the graph quantizer's decisions and written as a .pte."""
