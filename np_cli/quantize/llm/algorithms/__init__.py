"""One file an algorithm, each with a `quantize(block, parameters)`; `block.py` says what that may do."""
