"""The schemes that compressed-tensors has names for. Nothing heavy is imported."""

from dataclasses import replace

from np_cli.formats.floats import FP8_BLOCKS, FP8_CHANNEL, FP8_TENSOR, FP8_TOKEN
from np_cli.formats.format import Format, Granularity, ScaleType
from np_cli.formats.integers import INT4, INT8, int8_activations
from np_cli.formats.mx import MXFP4
from np_cli.formats.nvfp4 import NVFP4
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.formats.zero_points import ZeroPointFormat

_SEARCHED = RangeMethod(CalibrationMethod.HISTOGRAM)
# transformers holds scales in the model's own type, and would round any others.
_TENSOR, _CHANNEL, _BLOCKS = (
    replace(each, scale_type=ScaleType.MODEL) for each in (FP8_TENSOR, FP8_CHANNEL, FP8_BLOCKS)
)

FLOAT_PRESETS = (
    Precision(_TENSOR, _TENSOR, is_static=True, name="FP8"),
    Precision(_CHANNEL, FP8_TOKEN, name="FP8_DYNAMIC"),
    Precision(_BLOCKS, FP8_BLOCKS, name="FP8_BLOCK"),
    Precision(NVFP4, NVFP4, is_static=True, weight_range=_SEARCHED, name="NVFP4"),
    Precision(NVFP4, weight_range=_SEARCHED, name="NVFP4A16"),
    Precision(MXFP4, MXFP4, weight_range=_SEARCHED, name="MXFP4"),
    Precision(MXFP4, weight_range=_SEARCHED, name="MXFP4A16"),
)
INTEGER_PRESETS = (
    Precision(Format(INT4, Granularity.GROUP, 128), name="W4A16"),
    Precision(ZeroPointFormat(INT4, Granularity.GROUP, 128), name="W4A16_ASYM"),
    Precision(Format(INT8, Granularity.CHANNEL), int8_activations(Granularity.TOKEN, is_static=False), name="W8A8"),
)
"""These give defaults, which the `weight` and `activation` settings may change."""

KV_CACHE_FORMATS = {"FP8": _TENSOR}
