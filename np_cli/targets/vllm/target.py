"""What vLLM can serve. Nothing heavy is imported."""

from np_cli.targets.target import Target

VLLM = Target("vllm", "vLLM", library="vllm", usual_steps="aq", extra="vllm")
