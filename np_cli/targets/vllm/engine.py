"""The `vllm` engine: one vLLM engine, in which each mix is emulated in place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from np_cli.machine.devices import CPU
from np_cli.models.checkpoint.interleaved_experts import MODEL_TYPE as GPT_OSS
from np_cli.search.layout import Group
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.roofline.operators import cache_bytes
from np_cli.search.settings import EngineOptions
from np_cli.search.weights import MixWeights
from np_cli.targets.vllm.arguments import engine_arguments as engine_arguments
from np_cli.targets.vllm.language_model import CPU_CACHE_BYTES, VllmModel, start_vllm
from np_cli.targets.vllm.language_model import select_devices as select_devices

_WORKER = "np_cli.targets.vllm.worker.EmulatingWorker"
# ROCm's fused kernels would run a shared expert as a routed one, under the wrong mode.
_UNFUSED = {"VLLM_ROCM_USE_AITER_MOE": "0", "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "0"}


class VllmEmulator:
    def __init__(self, model: VllmModel, weights: MixWeights, ranks: int, saved: Path) -> None:
        self.model, self._weights, self._ranks, self._saved = model, weights, ranks, saved
        self._seen: set[tuple[Group, Mode]] = set()
        self.loaded: list[int] = []  # how many weights each rank read for the last mix

    def apply(self, mix: Mix) -> None:
        groups = self._weights.source.layout.groups if self._ranks > 1 else ()
        unseen = {(group, mix.mode_of(group)) for group in groups} - self._seen
        new = list(filter(None, (self._weights.save_peaks(*each, self._saved) for each in unseen)))
        self._seen |= unseen
        self.loaded = self.model.engine.collective_rpc("np_apply", args=(mix, new))
        self.model.forget_prefixes()

    def start_observing(self) -> None:
        self.model.engine.collective_rpc("np_start_observing")

    def stop_observing(self) -> dict[str, float]:
        ranks = self.model.engine.collective_rpc("np_stop_observing")
        return {tap: max(rank[tap] for rank in ranks) for tap in ranks[0]}


@contextmanager
def start_emulator(weights: MixWeights, options: EngineOptions, saved: Path) -> Iterator[VllmEmulator]:
    """A source that is stored quantized is held in 16 bits, since its own type could not hold another mode's values."""
    source = weights.source
    groups, arguments = source.layout.groups, dict[str, object]()
    has_experts, is_quantized = any(group.is_routed for group in groups), any(group.stored for group in groups)
    if has_experts:  # or a rank's unused rows would count in calibration
        arguments["enable_expert_parallel"] = False
    if has_experts and options.devices[0] != CPU:
        os.environ.update(_UNFUSED)
        arguments["moe_backend"] = "triton"  # the one that leaves routing to vLLM, and pads nothing
    if options.devices[0] == CPU:  # room for two of the longest requests, in float32
        ranks, length = len(options.devices), options.max_length
        longest = sum(cache_bytes(each, ranks, length, 4) for each in source.layout.attention)
        arguments["kv_cache_memory_bytes"] = max(CPU_CACHE_BYTES, int(2 * longest))
        if source.layout.model_type == GPT_OSS or Partition.LINEAR_ATTN in source.layout.partitions:
            arguments["dtype"] = "bfloat16"  # the CPU's kernels for sinks and linear attention take no other
    if is_quantized:
        arguments |= {"load_format": "dummy", "hf_overrides": _without_quantization}
    with start_vllm(source.folder, options, _WORKER, arguments) as model:
        # A worker is sent the layout, since vLLM replaces transformers' config classes for some models.
        model.engine.collective_rpc("np_attach", args=(weights, is_quantized))
        yield VllmEmulator(model, weights, len(options.devices), saved)


def _without_quantization(config: Any) -> Any:
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    return config
