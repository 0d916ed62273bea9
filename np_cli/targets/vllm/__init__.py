"""The target vllm: checkpoints that vLLM serves."""
