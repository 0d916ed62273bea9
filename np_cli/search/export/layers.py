"""A checkpoint's weight matrices, in float or in any of the modes' encodings, read some rows at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from np_cli.errors import InputError
from np_cli.formats.float_formats import MX_BLOCK
from np_cli.models.checkpoint.reading import StoredTensor
from np_cli.search.modes import FP8_BLOCK, FP8_BLOCKS, FP8_ROW, FP8_TENSOR, MXFP4, MXFP6, Encoding, Scaling
from np_cli.search.quantizers import Quantized

_PIECE_VALUES = 1 << 20  # as float32, small enough to stay in the processor's cache through the rounding
_SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # despite its name, the second is a multiplier too
_PART_NAMES = ("weight", "weight_packed", *_SCALE_NAMES, "input_scale", "input_scale_ub")


@dataclass(frozen=True)
class FloatLayer:
    name: str  # in the files, without `.weight`
    weight: StoredTensor
    columns: slice | None = None  # if the files hold it transposed: its part of that matrix

    @property
    def rows(self) -> int:
        return self.columns.stop - self.columns.start if self.columns else self.weight.shape[0]

    def pieces(self) -> Iterator[torch.Tensor]:
        """Its rows, a few at a time."""
        if self.columns:
            yield self.weight.read()[:, self.columns].T
        else:
            yield from (rows_of(self.weight, span).read() for span in _spans(self.weight))


@dataclass(frozen=True)
class EncodedLayer:
    name: str
    weight: StoredTensor
    scale: StoredTensor
    encoding: Encoding

    @property
    def rows(self) -> int:
        return self.weight.shape[0]

    def pieces(self) -> Iterator[torch.Tensor]:
        """Its rows in float32, a few at a time."""
        scale, scaling = self.scale.read(), self.encoding.scaling
        if scaling is Scaling.TENSOR:
            scale = scale.reshape(1).expand(self.weight.shape[0])
        scale, rows_a_scale = scale.reshape(len(scale), -1), FP8_BLOCK if scaling is Scaling.BLOCK else 1
        for span in _spans(self.weight):
            own = scale[span.start // rows_a_scale : math.ceil(span.stop / rows_a_scale)]
            yield Quantized(self.encoding, rows_of(self.weight, span).read(), own).dequantize()

    def read(self) -> torch.Tensor:
        return torch.cat(list(self.pieces()))


Layer = FloatLayer | EncodedLayer


def encoded_layers(stored: Mapping[str, StoredTensor]) -> dict[str, EncodedLayer]:
    """The quantized layers, each known by its tensors' types and shapes."""
    layers = {}
    for key, weight in stored.items():
        name, _, part = key.rpartition(".")
        is_narrow = weight.dtype.itemsize == 1 and (weight.dtype.is_floating_point or part == "weight")
        if part in _SCALE_NAMES or not (is_narrow or part == "weight_packed"):
            continue
        scale = stored.get(f"{name}.{_SCALE_NAMES[0]}") or stored.get(f"{name}.{_SCALE_NAMES[1]}")
        if not scale or len(weight.shape) != 2 or not (encoding := _encoding(weight, scale)):
            problem = f"np cannot read how {key} is quantized, or its scale is missing."
            raise InputError(problem, "Give the model in 16 bits or in FP8.", str(weight.path))
        layers[name] = EncodedLayer(name, weight, scale, encoding)
    return layers


def plain_tensors(stored: Mapping[str, StoredTensor], layers: Mapping[str, EncodedLayer]) -> dict[str, StoredTensor]:
    """Those that are no part of a quantized layer's weight."""
    parts = {f"{name}.{part}" for name in layers for part in _PART_NAMES}
    return {key: tensor for key, tensor in stored.items() if key not in parts}


def rows_of(tensor: StoredTensor, span: slice) -> StoredTensor:
    row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
    shape = (span.stop - span.start, *tensor.shape[1:])
    return replace(tensor, shape=shape, offset=tensor.offset + span.start * row_bytes)


def _spans(tensor: StoredTensor) -> Iterator[slice]:
    """Whole blocks of rows, so that none splits an FP8 block."""
    rows, step = tensor.shape[0], FP8_BLOCK * max(1, _PIECE_VALUES // (FP8_BLOCK * math.prod(tensor.shape[1:])))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _encoding(weight: StoredTensor, scale: StoredTensor) -> Encoding | None:
    rows, columns = weight.shape
    if weight.dtype is torch.float8_e4m3fn and scale.dtype is not torch.uint8:
        blocks = (math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK))
        by_shape = {blocks: FP8_BLOCKS, (rows,): FP8_ROW, (rows, 1): FP8_ROW, (1,): FP8_TENSOR, (): FP8_TENSOR}
        return by_shape.get(scale.shape, FP8_TENSOR if scale.shape == (1, 1) else None)
    if weight.dtype is scale.dtype is torch.uint8:
        blocks_by_encoding = {each: columns * 8 / (each.element.bits * MX_BLOCK) for each in (MXFP4, MXFP6)}
        return next((each for each, count in blocks_by_encoding.items() if scale.shape == (rows, count)), None)
    return None
