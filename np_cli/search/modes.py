"""The six precision modes, and the partitions of a model that each take one. Nothing heavy is imported."""

from dataclasses import dataclass
from enum import StrEnum

from np_cli.formats.float_formats import E2M1, E2M3, E4M3, MX_BLOCK, FloatFormat

NATIVE_BITS = 16  # vLLM serves a float32 checkpoint in 16 bits too
FP8_BLOCK = 128


class Partition(StrEnum):
    SELF_ATTN = "self_attn"
    LINEAR_ATTN = "linear_attn"
    MLP = "mlp"  # dense, or routed experts
    SHARED_EXPERT = "shared_expert"
    KV_CACHE = "kv_cache"  # native or fp8


class Scaling(StrEnum):
    """Which values share a scale."""

    TENSOR = "tensor"  # for activations, fixed at calibration
    ROW = "row"  # an output channel of a weight, or a token
    MX = "mx"  # 32 values of a row, with a power of two as their scale
    BLOCK = "block"  # 128 by 128 weights, or 128 values of a token: only in models that are stored so


@dataclass(frozen=True)
class Encoding:
    element: FloatFormat
    scaling: Scaling

    def stored_bytes(self, rows: float, columns: float) -> float:
        """Of a matrix, with its scales."""
        scale_bytes = {
            Scaling.TENSOR: 4,
            Scaling.ROW: 4 * rows,
            Scaling.MX: rows * columns / MX_BLOCK,
            Scaling.BLOCK: 4 * rows * columns / FP8_BLOCK**2,
        }
        return rows * columns * self.element.bits / 8 + scale_bytes[self.scaling]


@dataclass(frozen=True)
class Scheme:
    weights: Encoding
    activations: Encoding

    @property
    def compute_bits(self) -> int:
        """The matrix cores run at the rate of the wider operand."""
        return max(self.weights.element.bits, self.activations.element.bits)

    @property
    def calibrates(self) -> bool:
        return self.activations.scaling is Scaling.TENSOR


class Mode(StrEnum):
    NATIVE = "native"
    FP8 = "fp8"
    PTPC_FP8 = "ptpc_fp8"
    MXFP4 = "mxfp4"
    MXFP4_FP8 = "mxfp4_fp8"
    MXFP6_E2M3 = "mxfp6_e2m3"

    @property
    def calibrates(self) -> bool:
        return self in SCHEMES and SCHEMES[self].calibrates


FP8_TENSOR, FP8_ROW, FP8_BLOCKS = (Encoding(E4M3, scaling) for scaling in (Scaling.TENSOR, Scaling.ROW, Scaling.BLOCK))
MXFP4, MXFP6 = Encoding(E2M1, Scaling.MX), Encoding(E2M3, Scaling.MX)

SCHEMES = {  # `native` has none: it is whatever the model is stored in
    Mode.FP8: Scheme(FP8_TENSOR, FP8_TENSOR),
    Mode.PTPC_FP8: Scheme(FP8_ROW, FP8_ROW),
    Mode.MXFP4: Scheme(MXFP4, MXFP4),
    Mode.MXFP4_FP8: Scheme(MXFP4, FP8_TENSOR),
    Mode.MXFP6_E2M3: Scheme(MXFP6, MXFP6),
}

EMULATED_BY_VLLM = "vLLM only emulates mxfp6_e2m3: it saves the memory, but will not reach the predicted speed."
