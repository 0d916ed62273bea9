"""graph_quantize on a decoder graph. It is the usual quantizer, but for the head and the embedding."""
