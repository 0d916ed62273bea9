"""A vLLM engine as a LanguageModel. vLLM frees a GPU only when the process that holds it ends."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError, StepError
from np_cli.machine.devices import CPU
from np_cli.models.language import Continuation, Likelihood, Prompt
from np_cli.progress import Progress, silent
from np_cli.search.settings import EngineOptions
from np_cli.targets.vllm.arguments import PRIVATE, engine_arguments
from np_cli.targets.vllm.target import SPARE_POSITIONS

CPU_CACHE_BYTES = 2**29  # unless told, vLLM would take most of the machine's memory
_SCORED_TOKENS = 2**12  # in one step: their logits are not in the memory that vLLM sets aside
_SCORED_AT_ONCE = 64


class LogitsExtension:
    """Mixed into each of vLLM's workers. Its API gives logits only as one Python object a value."""

    model_runner: Any
    rank: int

    def np_record_logits(self) -> None:
        model, recorded = self.model_runner.get_model(), []
        compute = model.compute_logits

        def recording(*arguments: Any, **keywords: Any) -> Any:
            logits = compute(*arguments, **keywords)
            if self.rank == 0 and len(logits) > 1:  # a single row is for sampling
                recorded.append(logits.float().cpu().numpy().copy())
            return logits

        model.compute_logits, self._np_logits = recording, recorded

    def np_take_logits(self) -> list[np.ndarray]:
        del self.model_runner.get_model().compute_logits
        return self.__dict__.pop("_np_logits")


class VllmModel:
    batch_size = 1

    def __init__(self, engine: Any, tokenizer: TextTokenizer, max_length: int, device: str) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.device = device

    def logits(self, tokens: np.ndarray, last: int | None = None) -> np.ndarray:
        rows = []
        for row in tokens.tolist():
            self.engine.collective_rpc("np_record_logits")
            self._read([[*row, row[-1]]])  # vLLM computes no prompt logits for the last token
            rows.append(np.concatenate(self.engine.collective_rpc("np_take_logits")[0])[: len(row)][-(last or 0) :])
        return np.stack(rows)

    def likelihoods(self, continuations: Sequence[Continuation], progress: Progress = silent) -> list[Likelihood]:
        found = []
        for at in range(0, len(continuations), _SCORED_AT_ONCE):
            batch = continuations[at : at + _SCORED_AT_ONCE]
            for each, output in zip(batch, self._read([each.tokens for each in batch]), strict=True):
                places = zip(output.prompt_logprobs[-each.scored :], each.tokens[-each.scored :], strict=True)
                scored = [place[token] for place, token in places]
                found.append(Likelihood(sum(one.logprob for one in scored), all(one.rank == 1 for one in scored)))
            progress("Scoring", len(found), len(continuations))
        return found

    def complete(self, prompts: Sequence[Prompt], progress: Progress = silent) -> list[list[int]]:
        from vllm import SamplingParams

        ends = list(self.tokenizer.end_ids)
        settings = [
            SamplingParams(
                temperature=0,
                max_tokens=prompt.max_tokens,
                stop=list(filter(None, prompt.stop)),
                stop_token_ids=ends,
                skip_special_tokens=False,
            )
            for prompt in prompts
        ]
        progress("Generating", 0, len(prompts))
        outputs = self._run([prompt.tokens for prompt in prompts], settings)
        return [[token for token in output.outputs[0].token_ids if token not in ends] for output in outputs]

    def forget_prefixes(self) -> None:
        """Empties the prefix cache, or after a change to the model, answers would build on the old one's."""
        if self.engine.reset_prefix_cache() is False:
            raise StepError("vLLM did not empty its prefix cache.")

    def _read(self, rows: Sequence[Sequence[int]]) -> list[Any]:
        from vllm import SamplingParams

        return self._run(rows, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False))

    def _run(self, rows: Sequence[Sequence[int]], settings: object) -> list[Any]:
        return self.engine.generate([{"prompt_token_ids": list(row)} for row in rows], settings, use_tqdm=False)


@contextmanager
def start_vllm(
    folder: Path,
    options: EngineOptions,
    extension: str = f"{__name__}.{LogitsExtension.__name__}",
    arguments: Mapping[str, object] | None = None,
) -> Iterator[VllmModel]:
    """An eager engine, in which a module's hooks run. `extension` names a LogitsExtension; `arguments` go to `LLM`."""
    chosen = prepare_engine(options.devices)
    import torch
    from vllm import LLM

    tokenizer = TextTokenizer(folder, trust_code=options.trust_code)
    length = min(options.max_length + SPARE_POSITIONS, tokenizer.max_length or sys.maxsize)
    if options.devices[0] != CPU and options.memory_utilization is not None:
        chosen["gpu_memory_utilization"] = options.memory_utilization
    if options.devices[0] == CPU and not torch.cpu._is_avx512_bf16_supported():
        chosen["dtype"] = "float32"
    if options.frees_devices and options.devices[0] != CPU:
        chosen["distributed_executor_backend"] = "mp"
    chosen |= {"max_model_len": length, "max_num_batched_tokens": max(length, _SCORED_TOKENS), "seed": 0}
    chosen |= {"language_model_only": True, "generation_config": "vllm"} | engine_arguments(options.arguments)
    engine = LLM(
        model=str(folder),
        tensor_parallel_size=len(options.devices),
        trust_remote_code=options.trust_code,
        worker_extension_cls=extension,
        **(chosen | {"enforce_eager": True, **(arguments or {})}),
    )
    length = min(length, engine.llm_engine.model_config.max_model_len)
    try:
        yield VllmModel(engine, tokenizer, length - SPARE_POSITIONS, options.devices[0])
    finally:
        engine.llm_engine.engine_core.shutdown()


def prepare_engine(devices: tuple[str, ...]) -> dict[str, object]:
    """Sets this process up to start an engine, and returns the arguments that the devices need."""
    os.environ.update(PRIVATE)
    select_devices(devices)
    # The ranks' sockets would lie in the task's scratch folder, whose path is too long for a socket's name.
    os.environ.setdefault("VLLM_RPC_BASE_PATH", "/tmp")
    if devices[0] != CPU and len(devices) > 1:  # vLLM divides the cores among its ranks, unless they are set
        os.environ.pop("OMP_NUM_THREADS", None)
    from vllm.platforms import current_platform

    if current_platform.is_cpu() != (devices[0] == CPU):
        build = "the CPU" if current_platform.is_cpu() else "GPUs"
        problem = f"The installed vLLM is built for {build}, and the device is {devices[0]}."
        raise InputError(problem, "Choose another device, or the `torch` engine.")
    return {"kv_cache_memory_bytes": CPU_CACHE_BYTES, "gpu_memory_utilization": 0.05} if devices[0] == CPU else {}


def select_devices(devices: tuple[str, ...]) -> tuple[str, ...]:
    """Hides the other GPUs, since vLLM takes the first that it sees, and returns the new names of these.

    It has no effect once the process has used a GPU.
    """
    indices = [int(device.partition(":")[2]) for device in devices if device != CPU]
    if indices == list(range(len(indices))):
        return devices
    names = [name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if name in os.environ]
    present = os.environ[names[0]].split(",") if names else list(map(str, range(max(indices) + 1)))
    os.environ.update(dict.fromkeys(names or ["CUDA_VISIBLE_DEVICES"], ",".join(present[index] for index in indices)))
    return tuple(f"cuda:{index}" for index in range(len(indices)))
