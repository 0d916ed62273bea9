"""A checkpoint's quantized layers, in any layout: their tensors, and how they dequantize."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from np_cli.errors import InputError
from np_cli.formats.floats import FP8_BLOCK, FP8_BLOCKS, FP8_CHANNEL, FP8_TENSOR, FP8_TOKEN
from np_cli.formats.format import Format, Granularity
from np_cli.formats.mx import MX_BLOCK, MXFP4, MXFP6
from np_cli.formats.nvfp4 import NvFp4, scales_of
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.reading import StoredTensor

_PIECE_VALUES = 1 << 20  # as float32, small enough to stay in the processor's cache through the rounding
_WEIGHTS = ("weight_packed", "weight")
_SCALES = ("weight_scale", "weight_scale_inv")  # despite its name, the second is a multiplier too
_INPUT_SCALES = ("input_scale", "input_scale_ub", "input_global_scale")
_PARTS = (*_WEIGHTS, *_SCALES, *_INPUT_SCALES, "weight_shape", "weight_zero_point", "weight_global_scale")
CACHE_SCALE = re.compile(r"\.([qkv]_scale|kv_scale|(prob_)?output_scale)$")


@dataclass(frozen=True)
class EncodedLayer:
    """A quantized layer, whose tensors are read from the files on demand."""

    name: str
    precision: Precision  # of the weights alone, where the layer was recognized by its tensors
    stored: Mapping[str, StoredTensor]
    group: str | None = None  # its key in `config_groups`

    @property
    def format(self) -> Format:
        return self.precision.weights

    @property
    def weight(self) -> StoredTensor:
        return self._part(*_WEIGHTS)

    @property
    def rows(self) -> int:
        return self.weight.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        if stated := self.stored.get(f"{self.name}.weight_shape"):
            return self.rows, int(stated.read()[1])
        return self.rows, self.weight.shape[1] * self._per_word[0] // self._per_word[1]

    @property
    def _per_word(self) -> tuple[int, int]:
        """So many weights fill so many of the stored elements."""
        return self.weight.dtype.itemsize * 8, self.format.bits

    def levels(self, rows: slice | None = None, columns: slice | None = None, device: str = "cpu") -> torch.Tensor:
        """The weights before scaling, as [outputs, inputs]. Integers come as int8. `columns` must start a word."""
        columns, (weights, words) = columns or slice(0, self.shape[1]), self._per_word
        span = slice(columns.start * words // weights, math.ceil(columns.stop * words / weights))
        raw = (self.weight.rows(rows) if rows else self.weight).read_columns(span).to(device)
        if raw.dtype is torch.int8:
            return raw
        return self.format.element.unpack(raw.view(torch.uint8))[:, : columns.stop - columns.start]

    def scales(self, rows: slice | None = None, device: str = "cpu") -> torch.Tensor:
        """The scales in float32. They may be negative, and one that several rows share is given once."""
        format, parts, stored = self.format, self.parts(), self._part(*_SCALES)
        scales = format.unpack_scales((stored.rows(rows) if rows else stored).read().to(device))
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        if isinstance(format, NvFp4):
            return scales_of(scales, 1 / parts["weight_global_scale"].read().float().to(device))
        if format.has_zero_point:
            codes = parts["weight_zero_point"].read().T.flatten().view(torch.uint8).view(scales.shape[1], -1)
            return torch.stack([scales, format.element.unpack(codes).T[: len(scales)].float()], dim=-1)
        return scales

    def parts(self) -> dict[str, StoredTensor]:
        """Its tensors, by the last part of their names."""
        return {part: self.stored[key] for part in _PARTS if (key := f"{self.name}.{part}") in self.stored}

    def input_scale(self) -> torch.Tensor | None:
        if inverse := self.stored.get(f"{self.name}.input_global_scale"):
            return 1 / inverse.read().float()
        scale = self.stored.get(f"{self.name}.input_scale")
        return scale.read().float() if scale else None

    def encoded_pieces(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The levels and each row's scales, a few rows at a time."""
        scales = self.scales()
        return ((self.levels(span), self._of_rows(scales, span)) for span in row_spans(self.weight))

    def pieces(self) -> Iterator[torch.Tensor]:
        """The dequantized rows, a few at a time."""
        return (self.format.dequantized(*each) for each in self.encoded_pieces())

    def read_part(self, rows: slice, columns: slice, device: str = "cpu") -> torch.Tensor:
        """Some rows and columns, which are dequantized on the device."""
        format, size = self.format, self.format.group_size
        is_by_row = not (format.rows_share_scales or format.has_zero_point)
        scales = self.scales(rows, device) if is_by_row else self._of_rows(self.scales(), rows).to(device)
        wide = widened(columns, math.lcm(size or 1, MX_BLOCK), self.shape[1])
        scales = scales[:, wide.start // size : math.ceil(wide.stop / size)] if size else scales
        return format.dequantized(self.levels(rows, wide, device), scales)[:, within(columns, wide)]

    def _of_rows(self, scales: torch.Tensor, rows: slice) -> torch.Tensor:
        rows_a_scale = {Granularity.TENSOR: self.rows, Granularity.BLOCK: FP8_BLOCK}.get(self.format.granularity, 1)
        return scales[torch.arange(rows.start, rows.stop) // rows_a_scale]

    def read(self) -> torch.Tensor:
        return torch.cat(list(self.pieces()))

    def _part(self, usual: str, other: str) -> StoredTensor:
        return self.stored.get(f"{self.name}.{usual}") or self.stored[f"{self.name}.{other}"]


def row_spans(tensor: StoredTensor) -> Iterator[slice]:
    """Slices of a few rows each, which never split an FP8 block."""
    rows, step = tensor.shape[0], FP8_BLOCK * max(1, _PIECE_VALUES // (FP8_BLOCK * math.prod(tensor.shape[1:])))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def widened(span: slice, multiple: int, limit: int) -> slice:
    return slice(span.start - span.start % multiple, min(span.stop + -span.stop % multiple, limit))


def within(span: slice, wider: slice) -> slice:
    return slice(span.start - wider.start, span.stop - wider.start)


def small_float_layers(stored: Mapping[str, StoredTensor]) -> dict[str, EncodedLayer]:
    """The FP8 and MX layers. Several dialects of config.json describe them, so they are recognized by their tensors."""
    layers = {}
    for key, weight in stored.items():
        name, _, part = key.rpartition(".")
        is_narrow = weight.dtype.itemsize == 1 and (weight.dtype.is_floating_point or part == "weight")
        if part in _SCALES or not (is_narrow or part == "weight_packed"):
            continue
        scale = stored.get(f"{name}.{_SCALES[0]}") or stored.get(f"{name}.{_SCALES[1]}")
        if part not in _WEIGHTS or not scale or len(weight.shape) != 2 or not (format := _format(weight, scale)):
            problem = f"np cannot read how {key} is quantized, or its scale is missing."
            raise InputError(problem, "Give the model in 16 bits or in FP8.", str(weight.path))
        layers[name] = EncodedLayer(name, Precision(format), stored)
    return layers


def _format(weight: StoredTensor, scale: StoredTensor) -> Format | None:
    rows, columns = weight.shape
    by_shape: dict[tuple[float, ...], Format] = {}
    if weight.dtype is torch.float8_e4m3fn and scale.dtype is not torch.uint8:
        by_shape = {(1, 1): FP8_TENSOR, (math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK)): FP8_BLOCKS}
        by_shape |= {(rows,): FP8_CHANNEL, (rows, 1): FP8_CHANNEL, (1,): FP8_TENSOR, (): FP8_TENSOR}
    elif weight.dtype is scale.dtype is torch.uint8:
        by_shape = {(rows, columns * 8 / (each.bits * MX_BLOCK)): each for each in (MXFP4, MXFP6)}
    return by_shape.get(scale.shape)


def plain_tensors(stored: Mapping[str, StoredTensor], layers: Mapping[str, EncodedLayer]) -> dict[str, StoredTensor]:
    """The tensors that are no part of a quantized layer."""
    parts = {f"{name}.{part}" for name, layer in layers.items() for part in layer.parts()}
    return {key: tensor for key, tensor in stored.items() if key not in parts}


def fp8_precision(strategy: str, block: list[int] | None, is_dynamic: bool) -> Precision | None:
    """The precision that a config.json describes by the strategy of its weights, or None if np does not know it."""
    if strategy == "block":
        return Precision(FP8_BLOCKS, FP8_BLOCKS) if list(block or ()) == [FP8_BLOCK, FP8_BLOCK] else None
    weights = {"tensor": FP8_TENSOR, "channel": FP8_CHANNEL}.get(strategy)
    return Precision(weights, FP8_TOKEN if is_dynamic else FP8_TENSOR, is_static=not is_dynamic) if weights else None
