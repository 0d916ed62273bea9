"""The `vllm` engine: one vLLM engine, in which each mix is emulated in place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from np_cli.machine.devices import CPU
from np_cli.search.mix import Mix
from np_cli.search.roofline.operators import cache_bytes
from np_cli.search.settings import EngineOptions
from np_cli.search.source import SourceCheckpoint
from np_cli.targets.vllm.language_model import CPU_CACHE_BYTES, VllmModel, start_vllm
from np_cli.targets.vllm.language_model import select_devices as select_devices

_WORKER = "np_cli.targets.vllm.worker.EmulatingWorker"
# ROCm's fused kernels would run a shared expert as a routed one, under the wrong mode.
_UNFUSED = {"VLLM_ROCM_USE_AITER_MOE": "0", "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "0"}


class VllmEmulator:
    def __init__(self, model: VllmModel) -> None:
        self.model = model

    def apply(self, mix: Mix) -> None:
        self.model.engine.collective_rpc("np_apply", args=(mix,))
        self.model.forget_prefixes()

    def start_observing(self) -> None:
        self.model.engine.collective_rpc("np_start_observing")

    def stop_observing(self) -> dict[str, float]:
        ranks = self.model.engine.collective_rpc("np_stop_observing")
        return {tap: max(rank[tap] for rank in ranks) for tap in ranks[0]}


@contextmanager
def start_emulator(source: SourceCheckpoint, options: EngineOptions) -> Iterator[VllmEmulator]:
    """A source that is stored in FP8 is held in 16 bits, since FP8 could not hold another mode's values."""
    groups, arguments = source.layout.groups, dict[str, object]()
    has_experts, is_fp8 = any(group.is_routed for group in groups), any(group.stored for group in groups)
    if has_experts and options.devices[0] != CPU:
        os.environ.update(_UNFUSED)
        arguments["moe_backend"] = "triton"  # the one that leaves routing to vLLM, and pads nothing
    if options.devices[0] == CPU:  # room for two of the longest requests, in float32
        ranks, length = len(options.devices), options.max_length
        longest = sum(cache_bytes(each, ranks, length, 4) for each in source.layout.attention)
        arguments["kv_cache_memory_bytes"] = max(CPU_CACHE_BYTES, int(2 * longest))
    if is_fp8:
        arguments |= {"load_format": "dummy", "hf_overrides": {"quantization_config": None}}
    with start_vllm(source.folder, options, _WORKER, arguments) as model:
        model.engine.collective_rpc("np_attach", args=(str(source.folder), options.trust_code))
        emulator = VllmEmulator(model)
        if has_experts or is_fp8:
            emulator.apply(Mix({}))
        yield emulator
