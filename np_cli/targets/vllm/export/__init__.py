"""Writing a precision mix as a checkpoint that vLLM serves."""
