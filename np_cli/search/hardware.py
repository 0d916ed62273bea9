"""The GPUs that the Roofline knows. Nothing heavy is imported."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from np_cli.formats.integers import Integer
from np_cli.formats.precision import Precision
from np_cli.search.kernels import AMD, Architecture
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.summaries.roofline import Constants, Gpu

_NOT_AMDS_DEFAULT = (Mode.FP8_BLOCK, Mode.INT8, Mode.INT4, Mode.NVFP4)


@dataclass(frozen=True)
class Hardware(Gpu):
    modes: tuple[Mode, ...]
    architecture: Architecture = field(kw_only=True)

    @property
    def default_modes(self) -> tuple[Mode, ...]:
        return tuple(mode for mode in self.modes if self.architecture not in AMD or mode not in _NOT_AMDS_DEFAULT)

    def tflops(self, precision: Precision | None) -> float:
        """The peak rate of a matmul. One that the GPU lacks is computed in 16 bits."""
        return getattr(self, rate_keys(precision)[0]) or self.bf16_tflops

    def is_device(self, description: str) -> bool:
        """Whether the driver's name for a device, such as `NVIDIA H100 80GB HBM3`, is of this GPU."""
        model = {word for word in _words(self.description) if re.search(r"\d", word)}
        return bool(model) and model <= _words(description) and not _words(description) & {"PCIE", "NVL", "40GB"}


def rate_keys(precision: Precision | None) -> list[str]:
    """The rates that a GPU must have for a precision. The first, that of the wider operand, sets its speed."""
    if not (precision and precision.activations):
        return ["bf16_tflops"]
    if isinstance(precision.weights.element, Integer):
        return ["int8_tops"]
    return [f"fp{each.bits}_tflops" for each in (precision.activations, precision.weights)]


def with_modes(gpu: Hardware) -> Hardware:
    """The GPU, with the modes that its rates allow, except the other maker's own."""
    foreign = Mode.NVFP4 if gpu.architecture in AMD else Mode.MXFP4_FP8
    allowed = (mode for mode in Mode if all(getattr(gpu, key) for key in rate_keys(PRECISIONS.get(mode))))
    return replace(gpu, modes=tuple(mode for mode in allowed if mode is not foreign))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", text.upper()))


_MI300 = Constants(0.737, 4.07, 5.66, 45.3)
_H100 = Constants(0.78, 3.47, 4.52, 88.3)
_H200 = Constants(0.772, 3.5, 4.38, 131)
_B200 = Constants(0.716, 3.4, 3.08, 68)

_DATA_SHEETS: tuple[tuple[Any, ...], ...] = (
    # The architecture and INT8 TOPS, and then the fields of a Gpu.
    ("gfx942", 2614.9, "mi300", "AMD MI300X", 1307.4, 2614.9, None, None, 5.3, 192, 7, 64, (), _MI300),
    ("gfx942", 2614.9, "mi325", "AMD MI325X", 1307.4, 2614.9, None, None, 6.0, 256, 7, 64, (), _MI300, "mi300"),
    ("gfx950", 5033.2, "mi355", "AMD MI355X", 2516.6, 5033.2, 10066.3, 10066.3, 8.0, 288, 7, 76.8, (), _MI300, "mi300"),
    ("sm90", 1978, "h100", "NVIDIA H100 SXM", 989, 1978, None, None, 3.35, 80, 1, 450, (), _H100),
    ("sm90", 1978, "h200", "NVIDIA H200", 989, 1978, None, None, 4.8, 141, 1, 450, (), _H200),
    ("sm100", 4500, "b200", "NVIDIA B200", 2250, 4500, None, 9000, 7.7, 180, 1, 900, (), _B200),
    ("sm80", 624, "a100", "NVIDIA A100 SXM", 312, None, None, None, 2.039, 80, 1, 300, (), _H100, "h100"),
    ("sm89", 733, "l40s", "NVIDIA L40S", 362, 733, None, None, 0.864, 48, 1, 32, (), _H100, "h100"),
    ("sm89", 242, "l4", "NVIDIA L4", 121, 242, None, None, 0.3, 24, 1, 32, (), _H100, "h100"),
)
HARDWARE: dict[str, Hardware] = {
    sheet[0]: with_modes(Hardware(*sheet, architecture=Architecture(architecture), int8_tops=int8_tops))
    for architecture, int8_tops, *sheet in _DATA_SHEETS
}
