"""The mixes of whole partitions that a model can take on a GPU."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import product

from np_cli.errors import SettingError
from np_cli.search.hardware import Hardware
from np_cli.search.layout import Layout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition


@dataclass(frozen=True)
class Candidates:
    mixes: tuple[Mix, ...]  # the first is all native
    warnings: tuple[str, ...]  # what was left out, and why


def allowed_modes(hardware: Hardware, requested: Collection[Mode] | None) -> tuple[Mode, ...]:
    """Those requested, or else all that the GPU has. Any partition may also stay native."""
    if missing := [mode for mode in requested or () if mode not in hardware.modes]:
        fix = f"Choose from {', '.join(hardware.modes)}."
        raise SettingError(f"{hardware.name} has no `{missing[0]}` mode.", fix, key=("modes",))
    return tuple(mode for mode in Mode if mode is Mode.NATIVE or mode in (requested or hardware.modes))


def list_candidates(
    layout: Layout, modes: Collection[Mode], tensor_parallel_size: int = 1, kv_cache_quant: bool = False
) -> Candidates:
    """Every way to give each partition one of `modes`, which are from `allowed_modes`."""
    layout.check_tensor_parallel_size(tensor_parallel_size)
    choices: dict[Partition, list[Mode]] = {partition: [] for partition in layout.partitions}
    warnings = []
    for partition, mode in product(layout.partitions, modes):
        refusals = (
            group.refusal(mode, tensor_parallel_size) for group in layout.groups if group.partition is partition
        )
        if reason := next(filter(None, refusals), None):
            warnings.append(f"{partition}={mode} is left out: {reason}.")
        else:
            choices[partition].append(mode)
    if kv_cache_quant:
        if not layout.cached_attention:
            raise SettingError("This model has no KV cache to quantize.", "Leave it out.", key=("kv_cache_quant",))
        choices[Partition.KV_CACHE] = [Mode.NATIVE, Mode.FP8]
    mixes = tuple(Mix(dict(zip(choices, chosen, strict=True))) for chosen in product(*choices.values()))
    return Candidates(mixes, tuple(warnings))
