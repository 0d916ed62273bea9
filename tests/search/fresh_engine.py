"""Prints a checkpoint's perplexity in a plain vLLM engine, with nothing of np's in it.

Its arguments are the checkpoint's folder, and a JSON file of windows of tokens.
"""

import json
import math
import sys
from pathlib import Path
from statistics import fmean

from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

if __name__ == "__main__":
    windows = json.loads(Path(sys.argv[2]).read_text())
    memory = {"kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.05} if current_platform.is_cpu() else {}
    engine = LLM(sys.argv[1], dtype="bfloat16", enforce_eager=True, max_model_len=len(windows[0]) + 1, **memory)
    prompts = [{"prompt_token_ids": window} for window in windows]
    outputs = engine.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    losses = [
        -place[token].logprob
        for output, window in zip(outputs, windows, strict=True)
        for place, token in zip(output.prompt_logprobs[1:], window[1:], strict=True)
    ]
    quantization = engine.llm_engine.model_config.quantization
    print("RESULT", json.dumps({"perplexity": math.exp(fmean(losses)), "quantization": quantization}))
