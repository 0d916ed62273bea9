"""A choice of modes for one model, and the small file that holds it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from np_cli.errors import InputError
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.layout import AttentionKind, Group, ModelLayout
from np_cli.search.modes import Mode, Partition

MIX_FILE = "mix.json"
WEIGHTS_FILE = "mix.weights"  # beside it, until it is exported, if GPTQ rounded them
_VERSIONS = {1: Algorithm.RTN, 2: Algorithm.GPTQ}  # a reader of the first would round a later mix to nearest
_SEARCH_AGAIN = "Use the mix that a search wrote for this model."


@dataclass(frozen=True)
class Mix:
    modes: Mapping[Partition, Mode]  # a partition that is left out is native
    overrides: Mapping[str, Mode] = field(default_factory=dict)  # by group's name; they beat its partition's mode
    input_scales: Mapping[str, float] = field(default_factory=dict)  # by matrix's name, for modes that calibrate
    kv_scales: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # keys' and values', by attention's name
    algorithm: Algorithm = Algorithm.RTN
    checksums: Mapping[str, str] = field(default_factory=dict)  # of the `source` and of GPTQ's `weights`
    rounds_queries: bool = False  # beside an FP8 cache, as the GPU that was searched for does

    def mode_of(self, group: Group) -> Mode:
        return self.overrides.get(group.name) or self.partition_mode(group)

    def partition_mode(self, group: Group) -> Mode:
        return self.modes.get(group.narrow_partition) or self.modes.get(group.partition, Mode.NATIVE)

    @property
    def kv_cache(self) -> Mode:
        return self.modes.get(Partition.KV_CACHE, Mode.NATIVE)

    @property
    def named_modes(self) -> dict[str, str]:
        return {partition.value: mode.value for partition, mode in self.modes.items()}

    @property
    def used_modes(self) -> frozenset[Mode]:
        return frozenset((*self.modes.values(), *self.overrides.values())) - {Mode.NATIVE}

    @property
    def calibrates(self) -> bool:
        return any(mode.calibrates for mode in self.used_modes)

    @property
    def label(self) -> str:
        """Such as `self_attn=native mlp=mxfp4`."""
        count = len(self.overrides)
        overrides = f" and {count} override{'s' * (count > 1)}" if count else ""
        return " ".join(f"{partition}={mode}" for partition, mode in self.modes.items()) + overrides

    def check(self, layout: ModelLayout) -> None:
        """Raises unless the mix was made for this model, and has every scale that its modes need."""
        foreign = sorted(self.overrides.keys() - {group.name for group in layout.groups})
        absent = set(Partition) - {
            *layout.partitions,
            *(each.narrow_partition for each in layout.groups),
            Partition.KV_CACHE,
        }
        foreign += [partition for partition in absent if self.modes.get(partition, Mode.NATIVE) is not Mode.NATIVE]
        if foreign:
            raise InputError(f"The mix names `{foreign[0]}`, which this model does not have.", _SEARCH_AGAIN)
        if self.kv_cache not in (Mode.NATIVE, Mode.FP8):
            raise InputError(f"The KV cache cannot be `{self.kv_cache}`.", "Make it native or fp8.")
        unscaled = []
        for group in layout.groups:
            mode = self.mode_of(group)
            if reason := group.refusal(mode):
                raise InputError(f"`{mode}` does not suit this model: {reason}.", _SEARCH_AGAIN)
            unscaled += [each.name for each in group.matrices if mode.calibrates and each.name not in self.input_scales]
        if self.kv_cache is Mode.FP8:
            scaled = [each.name for each in layout.attention if each.kind is AttentionKind.GROUPED]
            unscaled += [name for name in scaled if name not in self.kv_scales]
        if unscaled:
            raise InputError(f"The mix has no calibrated scale for `{unscaled[0]}`.", _SEARCH_AGAIN)


def write_mix(mix: Mix, folder: Path) -> None:
    version = next(number for number, algorithm in _VERSIONS.items() if algorithm is mix.algorithm)
    tables = {key: dict(value) for key, value in vars(mix).items() if isinstance(value, Mapping)}
    if mix.algorithm is Algorithm.RTN:
        del tables["checksums"]
    content = {"version": version, **tables} | ({"rounds_queries": True} if mix.rounds_queries else {})
    (folder / MIX_FILE).write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_mix(given: Path) -> Mix:
    """Reads a mix from its file, which may have any name, or from its folder."""
    path = given if given.is_file() or given.suffix == ".json" else given / MIX_FILE
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if (version := content["version"]) not in _VERSIONS:
            raise InputError(f"The format version `{version}` is not one that this np knows.", "Upgrade np.", str(path))
        return Mix(
            {Partition(partition): Mode(mode) for partition, mode in content["modes"].items()},
            {name: Mode(mode) for name, mode in content["overrides"].items()},
            {name: _scale(scale) for name, scale in content["input_scales"].items()},
            {name: (_scale(keys), _scale(values)) for name, (keys, values) in content["kv_scales"].items()},
            _VERSIONS[version],
            dict(content.get("checksums", {})),
            content.get("rounds_queries") is True,
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"The mix cannot be read: {reason}.", _SEARCH_AGAIN, str(path)) from error


def _scale(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"a scale cannot be {value}")
    return float(value)
