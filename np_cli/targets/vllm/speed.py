"""Timing a checkpoint in a fresh vLLM engine, in a process of its own, which frees the GPUs when it ends."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from np_cli.data.tokens import TextTokenizer
from np_cli.machine.devices import CPU
from np_cli.search.export_formats import ServeCommand
from np_cli.search.measuring import TIMED_STEPS, Workload
from np_cli.search.roofline.scorer import PREFILL_TOKENS
from np_cli.summaries.search import Speed
from np_cli.targets.vllm.arguments import parse_flags
from np_cli.targets.vllm.language_model import prepare_engine

_FIRST_TOKENS = 3  # timed, after one that warms up


def measure_speed(
    folder: Path, command: ServeCommand, workload: Workload, devices: tuple[str, ...], environment: dict[str, str]
) -> Speed | None:
    """None if the engine fails. Its output goes to this process's."""
    environment = environment | dict(each.split("=", 1) for each in command.environment)
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch) / "speed.json"
        order = json.dumps([str(folder), command.flags, asdict(workload), devices, str(result)])
        subprocess.run([sys.executable, "-P", "-m", __name__, order], env=environment, check=False)
        return Speed(**json.loads(result.read_bytes())) if result.exists() else None


def _serve(folder: str, flags: list[str], asked: dict[str, int], devices: list[str], result: str) -> None:
    workload, needed = Workload(**asked), prepare_engine(tuple(devices))
    from vllm import LLM

    given = parse_flags(flags)
    if devices[0] == CPU:
        given.pop("gpu_memory_utilization", None)
    usual = {"max_num_batched_tokens": PREFILL_TOKENS, "max_num_seqs": workload.batch, "seed": 0}
    fixed = {"max_model_len": workload.context_tokens + workload.new_tokens, "enable_prefix_caching": False}
    engine = LLM(model=folder, **(usual | needed | given | fixed)).llm_engine
    tokenizer = TextTokenizer(Path(folder), trust_code=given.get("trust_remote_code", False))
    firsts = [_steps(engine, tokenizer.size, 1, workload.prompt_tokens, 1) for _ in range(1 + _FIRST_TOKENS)]
    steps = _steps(engine, tokenizer.size, workload.batch, workload.context_tokens, workload.new_tokens)
    batch = max(count for count, _ in steps)  # fewer than were asked for, if the cache is too small
    speed = Speed(
        batch,
        batch / statistics.median(seconds for count, seconds in steps if count == batch),
        1000 * statistics.median(sum(seconds for _, seconds in each) for each in firsts[1:]),
    )
    Path(result).write_text(json.dumps(asdict(speed)), encoding="utf-8")
    engine.engine_core.shutdown()


def _steps(engine: Any, vocabulary: int, batch: int, length: int, new_tokens: int) -> list[tuple[int, float]]:
    """For each step, how many requests it decoded, or 0 if it finished a prompt, and its seconds."""
    from vllm import SamplingParams

    # Unlike greedy answers to random prompts, sampled ones spread over the experts.
    sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    tokens, names = random.Random(0), [f"{time.monotonic_ns()}-{number}" for number in range(batch)]
    for name in names:
        engine.add_request(name, {"prompt_token_ids": tokens.choices(range(vocabulary), k=length)}, sampling)
    steps: list[tuple[int, float]] = []
    while engine.has_unfinished_requests() and sum(count == batch for count, _ in steps) < TIMED_STEPS:
        start, outputs = time.perf_counter(), engine.step()
        is_decoding = all(len(each.outputs[0].token_ids) > 1 for each in outputs)
        steps.append((len(outputs) * is_decoding, time.perf_counter() - start))
    engine.abort_request(names)
    return steps


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
