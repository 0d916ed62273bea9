"""The two export formats, and which mixes each can hold. Nothing heavy is imported."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from np_cli.errors import SettingError
from np_cli.search.layout import Group, ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode

# vLLM's quark reader looks up no settings for a layer that the files hold fused: it takes the global ones.
FUSED_IN_FILES = (
    *(".qkv_proj", ".query_key_value", ".qkv", ".wqkv", ".Wqkv"),
    *(".gate_up_proj", ".up_gate_proj", ".input_linear"),
    *(".in_proj", ".in_proj_qkvz"),
)


class ExportFormat(StrEnum):
    QUARK = "quark"
    COMPRESSED_TENSORS = "compressed-tensors"


@dataclass(frozen=True)
class Exported:
    size_bytes: int
    serve_flags: tuple[str, ...]  # what the server needs, to compute what was evaluated
    warnings: tuple[str, ...]


def held_modes(format: ExportFormat) -> tuple[Mode, ...]:
    """The modes that vLLM reads from a format. In compressed-tensors it would run `mxfp4_fp8` as `mxfp4`."""
    return tuple(Mode) if format is ExportFormat.QUARK else (Mode.NATIVE, Mode.FP8, Mode.PTPC_FP8, Mode.MXFP4)


def check_format(format: ExportFormat, modes: Iterable[Mode]) -> None:
    if lacking := sorted(set(modes) - set(held_modes(format))):
        fix = f"Export as quark, or keep to the modes {', '.join(held_modes(format))}."
        raise SettingError(f"The {format} format cannot hold {' or '.join(lacking)}.", fix, key=("export_format",))


def is_fused_in_files(group: Group) -> bool:
    return not group.is_routed and group.matrices[0].name.endswith(FUSED_IN_FILES)


def first_conv1d(groups: Iterable[Group]) -> str | None:
    firsts = (group.matrices[0] for group in groups if not group.is_routed)
    return next((matrix.name for matrix in firsts if matrix.is_transposed), None)


def refusal(format: ExportFormat, layout: ModelLayout, mix: Mix) -> str | None:
    """Why vLLM could not serve this mix of this model from the format, if so."""
    if lacking := sorted(mix.used_modes - set(held_modes(format))):
        return f"the {format} format cannot hold {' or '.join(lacking)}"
    if conv1d := first_conv1d(group for group in layout.groups if mix.mode_of(group) is not Mode.NATIVE):
        return f"{conv1d} is a Conv1D, which neither format describes"
    precisions = {group.precision(mix.mode_of(group)) for group in layout.groups if is_fused_in_files(group)}
    if format is ExportFormat.QUARK and len(precisions - {None}) > 1:
        return "from the quark format, vLLM gives one mode to all the layers that this model's files hold fused"
    return None
