"""The checkpoint that a mix is applied to: which layers in its files belong to each group."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from np_cli.errors import InputError
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.interleaved_experts import restacked, tensors_by_expert
from np_cli.models.checkpoint.names import ModelWeights
from np_cli.models.checkpoint.quantized import EncodedLayer, plain_tensors, row_spans, small_float_layers
from np_cli.models.checkpoint.reading import StoredTensor
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.models.checkpoint.storage import SourcePrecision, read_storage
from np_cli.search.discovery import layout_of
from np_cli.search.layout import Group, WeightMatrix

_ONE_EXPERT = re.compile(r".*\.(\d+)\.\w+\.weight")
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class FloatLayer:
    name: str  # in the files, without `.weight`
    weight: StoredTensor
    columns: slice | None = None  # if the files hold it transposed: its part of that matrix

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.weight.shape
        return (self.columns.stop - self.columns.start, rows) if self.columns else (rows, columns)

    def pieces(self) -> Iterator[torch.Tensor]:
        """Its rows, a few at a time."""
        spans = [slice(0, self.shape[0])] if self.columns else row_spans(self.weight)
        return (self.read_part(span, slice(0, self.shape[1])) for span in spans)

    def read_part(self, rows: slice, columns: slice, device: str = "cpu") -> torch.Tensor:
        if not self.columns:
            return self.weight.rows(rows).read_columns(columns).to(device)
        first = self.columns.start
        return self.weight.rows(columns).read_columns(slice(first + rows.start, first + rows.stop)).to(device).T


SourceLayer = FloatLayer | EncodedLayer


@dataclass(frozen=True)
class FusedLayers:
    """Layers that are multiplied as one matrix, such as q, k and v, or one expert's gate and up."""

    layers: tuple[SourceLayer, ...]
    matrices: tuple[WeightMatrix, ...]  # that they are part of
    expert: int | None = None


class SourceCheckpoint:
    """A checkpoint of which only config.json and the headers are read. It is plain data, which a worker can be sent.

    `precision_of` is for one whose layers differ in precision.
    """

    def __init__(
        self, folder: Path, trust_code: bool = False, precision_of: Callable[[EncodedLayer], Precision] | None = None
    ) -> None:
        self.folder, self.storage = folder, SourcePrecision() if precision_of else read_storage(folder)
        self.stored = tensors_by_expert(folder)
        self.encoded = small_float_layers(self.stored)
        if self.encoded and not (self.storage.precision or precision_of):
            problem = f"{min(self.encoded)} is quantized, but config.json has no `quantization_config`."
            raise InputError(problem, "Use the config.json that was saved with these weights.", str(folder))
        self.plain = plain_tensors(self.stored, self.encoded)
        model = empty_model(folder, trust_code=trust_code)
        self.layout = layout = layout_of(model, self.storage)
        tensors = restacked(folder, self.plain | {f"{name}.weight": layer for name, layer in self.encoded.items()})
        weights = ModelWeights(model, tensors, str(folder))
        weights.require(name for name, _ in model.named_parameters())
        self.unloaded = set(weights.unloaded())
        """The weights that transformers does not load, such as multi-token prediction layers, and a cache's scales."""
        matrices = (matrix for group in layout.groups for matrix in group.matrices)
        self._keys = {matrix.name: weights.stored_names(matrix.parameter) for matrix in matrices}
        self._fused: dict[str, list[FusedLayers]] = {}
        if precision_of:
            firsts = {group: self.encoded_layers(group.matrices[0])[:1] for group in layout.groups}
            groups = (replace(group, stored=precision_of(*own)) if own else group for group, own in firsts.items())
            self.layout = replace(layout, groups=tuple(groups))

    def stored_keys(self, group: Group) -> list[str]:
        """The weight tensors in the files."""
        return [key for matrix in group.matrices for key in self._keys_of(matrix)]

    def stack_name(self, matrix: WeightMatrix) -> str:
        """The name under which loaders take interleaved experts as floats."""
        return self._keys[matrix.name][0]

    def encoded_layers(self, matrix: WeightMatrix) -> list[EncodedLayer]:
        return [layer for key in self._keys_of(matrix) if (layer := self.encoded.get(key.removesuffix(".weight")))]

    def input_scale(self, layer: EncodedLayer) -> torch.Tensor:
        """The static input scale that the files hold for a layer."""
        if (scale := layer.input_scale()) is None:
            fix = "Check that the model's files are all there, and that config.json is theirs."
            raise InputError(f"The checkpoint has no {layer.name}.input_scale.", fix, str(self.folder))
        return scale

    def fused_layers(self, group: Group) -> list[FusedLayers]:
        """Of routed experts, each one's part of the first matrix, and then of the next."""
        if group.name not in self._fused:
            self._fused[group.name] = list(self._find_fused(group))
        return self._fused[group.name]

    def has_layers(self, group: Group) -> bool:
        """Whether the files hold it in a form that np can quantize as it is stored."""
        try:
            return bool(self.fused_layers(group))
        except InputError:
            return False

    def _find_fused(self, group: Group) -> Iterator[FusedLayers]:
        if not group.is_routed:
            yield FusedLayers(tuple(map(self._dense, group.matrices)), group.matrices)
        for matrix in group.matrices if group.is_routed else ():
            yield from (FusedLayers(layers, (matrix,), number) for number, layers in enumerate(self._experts(matrix)))

    def _keys_of(self, matrix: WeightMatrix) -> list[str]:
        keys = self._keys[matrix.name]
        if keys[0] in self.stored or not matrix.is_interleaved:
            return keys
        container, _, leaf = keys[0].rpartition(".")
        return [f"{container}.{number}.{leaf}.weight" for number in range(matrix.experts)]

    def _dense(self, matrix: WeightMatrix) -> SourceLayer:
        key, *others = self._keys_of(matrix)
        shape = (matrix.inputs, matrix.outputs) if matrix.is_transposed else (matrix.outputs, matrix.inputs)
        if others or len(self.stored[key].shape) != 2 or self._layer(key).shape != shape:
            raise self._mismatch(key, matrix)
        if matrix.is_transposed:
            return FloatLayer(key.removesuffix(".weight"), self.stored[key], slice(0, matrix.outputs))
        return self._layer(key)

    def _experts(self, matrix: WeightMatrix) -> list[tuple[SourceLayer, ...]]:
        keys = self._keys_of(matrix)
        if len(self.stored[keys[0]].shape) == 3:
            return self._unstacked(keys[0], matrix)
        experts: dict[int, list[SourceLayer]] = defaultdict(list)
        for key in keys:
            if not (match := _ONE_EXPERT.fullmatch(key)):
                raise self._mismatch(key, matrix)
            experts[int(match[1])].append(self._layer(key))
        for number in range(matrix.experts):
            shapes = [layer.shape for layer in experts[number]]
            if not shapes or set(shapes) != {(matrix.outputs / len(shapes), matrix.inputs)}:
                problem = f"Expert {number} of {matrix.name} is missing, or has another shape than config.json says."
                raise InputError(problem, "Check that the model's files are all there.", str(self.folder))
        return [tuple(experts[number]) for number in range(matrix.experts)]

    def _unstacked(self, key: str, matrix: WeightMatrix) -> list[tuple[SourceLayer, ...]]:
        """Splits stacked experts, as vLLM reads them one by one. Interleaved rows stay together."""
        container, _, leaf = key.rpartition(".")
        stack, plain = self.stored[key], (matrix.experts, matrix.outputs, matrix.inputs)
        is_transposed = stack.shape != plain or (matrix.is_transposed and matrix.outputs == matrix.inputs)
        expected = (matrix.experts, matrix.inputs, matrix.outputs) if is_transposed else plain
        if leaf not in _STACKED or (f"{key}_bias" in self.stored) != matrix.is_interleaved or stack.shape != expected:
            raise self._mismatch(key, matrix)
        parts = (leaf,) if matrix.is_interleaved else _STACKED[leaf]
        rows = matrix.outputs // len(parts)

        def layer(expert: int, part: int) -> SourceLayer:
            name, span = f"{container}.{expert}.{parts[part]}", slice(part * rows, (part + 1) * rows)
            own = stack.at(expert)
            return FloatLayer(name, own, span) if is_transposed else FloatLayer(name, own.rows(span))

        return [tuple(layer(expert, part) for part in range(len(parts))) for expert in range(matrix.experts)]

    def _layer(self, key: str) -> SourceLayer:
        name = key.removesuffix(".weight")
        return self.encoded.get(name) or FloatLayer(name, self.stored[key])

    def _mismatch(self, key: str, matrix: WeightMatrix) -> InputError:
        shape = [*([matrix.experts] if matrix.experts else ()), matrix.outputs, matrix.inputs]
        problem = f"np cannot quantize {key}, of {list(self.stored[key].shape)}, as {matrix.name}, of {shape}."
        fix = "Check that config.json belongs to these weights. If it does, `exclude` this layer."
        return InputError(problem, fix, str(self.folder))
