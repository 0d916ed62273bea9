"""The two formats, and what each can hold. Nothing heavy is imported."""

from collections.abc import Iterable
from enum import StrEnum

from np_cli.engines.search.layout import Layout
from np_cli.engines.search.mix import Mix
from np_cli.engines.search.modes import Mode
from np_cli.errors import SettingError

# vLLM's quark reader looks up no settings for a layer that the files hold fused: it takes the global ones.
FUSED_IN_FILES = (".qkv_proj", ".gate_up_proj", ".query_key_value", ".in_proj_qkvz")


class ExportFormat(StrEnum):
    QUARK = "quark"
    COMPRESSED_TENSORS = "compressed-tensors"


def held_modes(format: ExportFormat) -> tuple[Mode, ...]:
    """From compressed-tensors, vLLM would take `mxfp4_fp8` for `mxfp4` without a word, and it reads no FP6."""
    return tuple(Mode) if format is ExportFormat.QUARK else (Mode.NATIVE, Mode.FP8, Mode.PTPC_FP8, Mode.MXFP4)


def check_format(format: ExportFormat, modes: Iterable[Mode]) -> None:
    if lacking := sorted(set(modes) - set(held_modes(format))):
        fix = f"Export as quark, or keep to the modes {', '.join(held_modes(format))}."
        raise SettingError(f"The {format} format cannot hold {' or '.join(lacking)}.", fix, key=("export_format",))


def refusal(format: ExportFormat, layout: Layout, mix: Mix) -> str | None:
    """Why vLLM could not serve this mix of this model from the format, if so."""
    if lacking := sorted(mix.used_modes - set(held_modes(format))):
        return f"the {format} format cannot hold {' or '.join(lacking)}"
    fused_schemes = set()
    for group in layout.groups:
        mode, first = mix.mode_of(group), group.matrices[0]
        if mode is not Mode.NATIVE and first.is_transposed and not group.is_routed:
            return f"{first.name} is a Conv1D, which neither format describes"
        if first.name.endswith(FUSED_IN_FILES) and not group.is_routed:
            fused_schemes.add(group.scheme(mode))
    if format is ExportFormat.QUARK and len(fused_schemes - {None}) > 1:
        return "from the quark format, vLLM gives one mode to all the layers that this model's files hold fused"
    return None
