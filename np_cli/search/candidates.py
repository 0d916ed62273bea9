"""The mixes of whole partitions that a model can take on a GPU, and the order in which a search tries them."""

from collections.abc import Collection, Mapping
from itertools import product

from np_cli.errors import SettingError
from np_cli.search.hardware import Hardware
from np_cli.search.layout import ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition

_FAILS_THAT_BRACKET = 2


def allowed_modes(hardware: Hardware, requested: Collection[Mode] | None) -> tuple[Mode, ...]:
    """The requested modes, or else all that the GPU has. `native` is always among them."""
    if missing := [mode for mode in requested or () if mode not in hardware.modes]:
        fix = f"Choose from {', '.join(hardware.modes)}."
        raise SettingError(f"{hardware.name} has no `{missing[0]}` mode.", fix, key=("modes",))
    return tuple(mode for mode in Mode if mode is Mode.NATIVE or mode in (requested or hardware.modes))


def list_candidates(
    layout: ModelLayout, modes: Collection[Mode], tensor_parallel_size: int = 1, kv_cache_quant: bool = False
) -> tuple[list[Mix], list[str]]:
    """Every way to give each partition one of `modes`, all native first, and a warning for each that is left out."""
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
    return [Mix(dict(zip(choices, chosen, strict=True))) for chosen in product(*choices.values())], warnings


def next_candidate(passed: Mapping[int, bool], count: int, anchor: int, *, exhaustive: bool = False) -> int | None:
    """The candidate to try next, given the verdicts so far, or None when none is left. Number 0 is the fastest.

    Until one passes, the search goes from the anchor to ever slower candidates. After that only a faster one could win,
    so it goes the other way, until the two just faster than the best pass have both failed.
    """
    best = best_candidate(passed)
    ahead = range(anchor, count) if best is None else range(best - 1, max(best - 1 - _FAILS_THAT_BRACKET, -1), -1)
    return next((index for index in (*ahead, *range(count * exhaustive)) if index not in passed), None)


def best_candidate(passed: Mapping[int, bool]) -> int | None:
    return min((index for index, has_passed in passed.items() if has_passed), default=None)
