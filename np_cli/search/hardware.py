"""The GPUs that the Roofline knows. Nothing heavy is imported."""

from dataclasses import dataclass

from np_cli.search.modes import Mode
from np_cli.summaries.roofline import Constants, Gpu


@dataclass(frozen=True)
class Hardware(Gpu):
    modes: tuple[Mode, ...]

    def tflops(self, bits: int) -> float:
        """The peak rate at this width. A width that the GPU lacks is computed in 16 bits."""
        return {8: self.fp8_tflops, 6: self.fp6_tflops, 4: self.fp4_tflops}.get(bits) or self.bf16_tflops


_FP8 = (Mode.NATIVE, Mode.FP8, Mode.PTPC_FP8)

_MI300 = Constants(0.737, 4.07, 5.66, 45.3)
_H100 = Constants(0.78, 3.47, 4.52, 88.3)
_H200 = Constants(0.772, 3.5, 4.38, 131)
_B200 = Constants(0.716, 3.4, 3.08, 68)

HARDWARE = {
    gpu.name: gpu
    for gpu in (
        Hardware("mi300", "AMD MI300X", 1307.4, 2614.9, None, None, 5.3, 192, 7, 64, _FP8, _MI300),
        Hardware("mi325", "AMD MI325X", 1307.4, 2614.9, None, None, 6.0, 256, 7, 64, _FP8, _MI300, "mi300"),
        Hardware("mi355", "AMD MI355X", 2516.6, 5033.2, 10066.3, 10066.3, 8.0, 288, 7, 76.8, (*Mode,), _MI300, "mi300"),
        Hardware("h100", "NVIDIA H100 SXM", 989, 1978, None, None, 3.35, 80, 1, 450, _FP8, _H100),
        Hardware("h200", "NVIDIA H200", 989, 1978, None, None, 4.8, 141, 1, 450, _FP8, _H200),
        Hardware("b200", "NVIDIA B200", 2250, 4500, None, 9000, 7.7, 180, 1, 900, (*_FP8, Mode.MXFP4), _B200),
    )
}
