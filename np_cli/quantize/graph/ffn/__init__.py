"""The FFN quantizer: linear layers as literal Q/DQ or cast pairs, and a residual stream that survives them."""
