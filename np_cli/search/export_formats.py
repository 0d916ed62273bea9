"""The two export formats, and which mixes each can hold. Nothing heavy is imported."""

import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from np_cli.errors import SettingError
from np_cli.search.kernels import ExportFormat
from np_cli.search.layout import Group
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode

# vLLM's quark reader looks up no settings for a layer that the files hold fused: it takes the global ones.
FUSED_IN_FILES = (
    *(".qkv_proj", ".query_key_value", ".qkv", ".wqkv", ".Wqkv"),
    *(".gate_up_proj", ".up_gate_proj", ".input_linear"),
    *(".in_proj", ".in_proj_qkvz"),
)

SERVE_IT = "To serve its export"
_UNHELD = {
    ExportFormat.QUARK: (Mode.INT8, Mode.INT4, Mode.NVFP4),
    ExportFormat.COMPRESSED_TENSORS: (Mode.MXFP4_FP8, Mode.MXFP6_E2M3),  # vLLM would run the first as mxfp4
}


@dataclass(frozen=True)
class ServeCommand:
    """What the server needs, to compute what was evaluated at the speed that was estimated."""

    environment: tuple[str, ...]  # as NAME=VALUE
    program: tuple[str, ...]
    flags: tuple[str, ...]
    warnings: tuple[str, ...]

    def line(self, folder: Path | str) -> str:
        return " ".join((*self.environment, shlex.join((*self.program, str(folder), *self.flags))))


def held_modes(format: ExportFormat) -> tuple[Mode, ...]:
    return tuple(mode for mode in Mode if mode not in _UNHELD[format])


def check_format(format: ExportFormat | None, modes: Collection[Mode]) -> None:
    """Without a format, some format must hold them all."""
    lacking = {each: " or ".join(sorted(set(modes) & set(_UNHELD[each]))) for each in ExportFormat}
    if format and lacking[format]:
        other = next(each for each in ExportFormat if each is not format)
        fix = f"Export as {other}, or keep to the modes {', '.join(held_modes(format))}."
        raise SettingError(f"The {format} format cannot hold {lacking[format]}.", fix, key=("export_format",))
    if all(lacking.values()):
        problem = "No format holds all these modes: " + ", and ".join(f"{a} lacks {b}" for a, b in lacking.items())
        raise SettingError(f"{problem}.", "Leave out one or the other.", key=("modes",))


def is_fused_in_files(group: Group) -> bool:
    return not group.is_routed and group.matrices[0].name.endswith(FUSED_IN_FILES)


def first_conv1d(groups: Iterable[Group]) -> str | None:
    firsts = (group.matrices[0] for group in groups if not group.is_routed)
    return next((matrix.name for matrix in firsts if matrix.is_transposed), None)


def refusal(format: ExportFormat, groups: Collection[Group], mix: Mix) -> str | None:
    """Why vLLM could not serve this mix of these groups from the format, if so."""
    if lacking := sorted(mix.used_modes - set(held_modes(format))):
        return f"the {format} format cannot hold {' or '.join(lacking)}"
    if conv1d := first_conv1d(group for group in groups if mix.mode_of(group) is not Mode.NATIVE):
        return f"{conv1d} is a Conv1D, which neither format describes"
    precisions = {group.precision(mix.mode_of(group)) for group in groups if is_fused_in_files(group)}
    if format is ExportFormat.QUARK and len(precisions - {None}) > 1:
        return "from the quark format, vLLM gives one mode to all the layers that this model's files hold fused"
    return None
