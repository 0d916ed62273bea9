"""The mixes of whole partitions that a model can take on a GPU."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import product

from np_cli.errors import SettingError
from np_cli.models.checkpoint.patterns import matches_module
from np_cli.search.export_formats import held_modes
from np_cli.search.hardware import Hardware
from np_cli.search.kernels import ExportFormat
from np_cli.search.layout import Group, ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import PRECISIONS, Mode, Partition
from np_cli.search.roofline.settings import RooflineSettings

_UNLISTED = ("visual", "vision", "mtp", "embed")  # parts that stay native, and are in no layout


def allowed_modes(hardware: Hardware, requested: Collection[Mode] | None) -> tuple[Mode, ...]:
    """The requested modes, or else the GPU's default ones. `native` is always among them."""
    if missing := [mode for mode in requested or () if mode not in hardware.modes]:
        fix = f"Choose from {', '.join(hardware.modes)}."
        raise SettingError(f"{hardware.name} has no `{missing[0]}` mode.", fix, key=("modes",))
    return tuple(mode for mode in Mode if mode is Mode.NATIVE or mode in (requested or hardware.default_modes))


def with_format(layout: ModelLayout, settings: RooflineSettings) -> RooflineSettings:
    """Unless a format is named, the one from which the server runs the most weights in the most modes."""

    def served(option: RooflineSettings) -> int:
        pairs = (
            (group, mode if group in searched else Mode.NATIVE) for group in layout.groups for mode in option.modes
        )
        return sum(group.parameters for group, mode in pairs if not why_not(group, mode, option))

    searched = set(searched_groups(layout, settings))
    options = (replace(settings, export_format=each) for each in ExportFormat)
    return settings if settings.export_format else max(options, key=served)


def why_not(group: Group, mode: Mode, settings: RooflineSettings) -> str | None:
    """Why the group cannot be served in this mode, if so."""
    server, precision = settings.server, group.precision(mode)
    if mode not in held_modes(server.format):
        return f"the {server.format} format cannot hold it"
    if not server.rule(precision, group.kind).support.serves:
        return f"on {settings.hardware.name}, {server.describe(precision, group.kind)}"
    return group.refusal(mode, settings.tensor_parallel_size)


def searched_groups(layout: ModelLayout, settings: RooflineSettings) -> list[Group]:
    """Those that `exclude` leaves. One excluded layer keeps its whole group native."""
    return [group for group in layout.groups if not any(_matches(_names(group), each) for each in settings.exclude)]


def list_candidates(layout: ModelLayout, settings: RooflineSettings) -> tuple[list[Mix], list[str]]:
    """Every way to give each partition a mode, and a warning for each mode that is left out."""
    layout.check_tensor_parallel_size(settings.tensor_parallel_size)
    members: dict[Partition, list[Group]] = {partition: [] for partition in Partition}
    for group in (searched := searched_groups(layout, settings)):
        members[group.narrow_partition if settings.separate_mlps else group.partition].append(group)
    choices = {partition: list[Mode]() for partition, groups in members.items() if groups}
    left_out: dict[tuple[Mode, str], list[Partition]] = {}
    for partition, mode in product(choices, settings.modes):
        if reason := next(filter(None, (why_not(group, mode, settings) for group in members[partition])), None):
            left_out.setdefault((mode, reason), []).append(partition)
        else:
            choices[partition].append(mode)
    if settings.kv_cache_quant:
        if not layout.cached_attention:
            raise SettingError("This model has no KV cache to quantize.", "Leave it out.", key=("kv_cache_quant",))
        cache = PRECISIONS[Mode.FP8], layout.cache_kind
        if settings.server.rule(*cache).support.serves:
            choices[Partition.KV_CACHE] = [Mode.NATIVE, Mode.FP8]
        else:
            left_out[Mode.FP8, settings.server.describe(*cache)] = [Partition.KV_CACHE]
    warnings = [f"{mode} is left out for {' and '.join(each)}: {reason}." for (mode, reason), each in left_out.items()]
    warnings += map("`{}` in `exclude` matches no layer.".format, _idle_patterns(layout, settings.exclude))
    names = {group.name for group in searched}
    excluded = [each for each in layout.groups if each.name not in names]
    if reason := next(filter(None, (why_not(group, Mode.NATIVE, settings) for group in excluded)), None):
        raise SettingError(f"An excluded layer cannot stay native: {reason}.", "Do not exclude it.", key=("exclude",))
    overrides = {each.name: Mode.NATIVE for each in excluded if {each.partition, each.narrow_partition} & {*choices}}
    return [Mix(dict(zip(choices, each, strict=True)), overrides) for each in product(*choices.values())], warnings


def _names(group: Group) -> list[str]:
    experts = [f"{group.name}.0.{leaf}" for leaf in ("gate_proj", "up_proj", "down_proj") if group.is_routed]
    return [group.name, *(matrix.name for matrix in group.matrices), *experts]


def _matches(names: Iterable[str], pattern: str) -> bool:
    return any(matches_module(name, pattern) for name in names)


def _idle_patterns(layout: ModelLayout, patterns: Iterable[str]) -> list[str]:
    names = [*(name for group in layout.groups for name in _names(group)), *(each.name for each in layout.native)]
    return [each for each in patterns if not (_matches(names, each) or any(part in each for part in _UNLISTED))]
