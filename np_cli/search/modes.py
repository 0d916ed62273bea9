"""The precision modes, and the partitions of a model that each take one. Nothing heavy is imported."""

from enum import StrEnum

from np_cli.formats.floats import FP8_BLOCKS, FP8_CHANNEL, FP8_TENSOR, FP8_TOKEN
from np_cli.formats.format import Format, Granularity, ScaleType
from np_cli.formats.integers import INT4, INT8, int8_activations
from np_cli.formats.mx import MXFP4, MXFP6
from np_cli.formats.nvfp4 import NVFP4
from np_cli.formats.precision import Precision

NATIVE_BITS = 16  # a float32 checkpoint is served in 16 bits too


class Partition(StrEnum):
    SELF_ATTN = "self_attn"
    LINEAR_ATTN = "linear_attn"
    MLP = "mlp"  # dense, or routed experts
    DENSE_MLP = "dense_mlp"  # these two replace `mlp` on request
    ROUTED_MOE = "routed_moe"
    SHARED_EXPERT = "shared_expert"
    KV_CACHE = "kv_cache"  # native or fp8


class Mode(StrEnum):
    NATIVE = "native"
    FP8 = "fp8"
    PTPC_FP8 = "ptpc_fp8"
    MXFP4 = "mxfp4"
    MXFP4_FP8 = "mxfp4_fp8"
    MXFP6_E2M3 = "mxfp6_e2m3"
    FP8_BLOCK = "fp8_block"
    INT8 = "int8"
    INT4 = "int4"
    NVFP4 = "nvfp4"

    @property
    def calibrates(self) -> bool:
        return self in PRECISIONS and PRECISIONS[self].is_static


PRECISIONS = {  # `native` has none: it is whatever the model's files hold
    Mode.FP8: Precision(FP8_TENSOR, FP8_TENSOR, is_static=True),
    Mode.PTPC_FP8: Precision(FP8_CHANNEL, FP8_TOKEN),
    Mode.MXFP4: Precision(MXFP4, MXFP4),
    Mode.MXFP4_FP8: Precision(MXFP4, FP8_TENSOR, is_static=True),
    Mode.MXFP6_E2M3: Precision(MXFP6, MXFP6),
    Mode.FP8_BLOCK: Precision(FP8_BLOCKS, FP8_BLOCKS),
    Mode.INT8: Precision(Format(INT8, Granularity.CHANNEL), int8_activations(Granularity.TOKEN, is_static=False)),
    # vLLM holds these scales in the model's 16-bit type.
    Mode.INT4: Precision(Format(INT4, Granularity.GROUP, 32, ScaleType.BFLOAT16)),
    Mode.NVFP4: Precision(NVFP4, NVFP4, is_static=True),
}
