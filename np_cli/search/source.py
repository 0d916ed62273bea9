"""The checkpoint that a mix is applied to: which layers in its files belong to each group."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from np_cli.errors import InputError
from np_cli.models.checkpoint.names import ModelWeights
from np_cli.models.checkpoint.quantized import EncodedLayer, plain_tensors, row_spans, small_float_layers
from np_cli.models.checkpoint.reading import StoredTensor, stored_tensors
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.models.checkpoint.storage import read_storage
from np_cli.search.discovery import layout_of
from np_cli.search.layout import Group, WeightMatrix
from np_cli.search.modes import Mode
from np_cli.search.quantizers import emulate_weight, shared_scale

_ONE_EXPERT = re.compile(r".*\.(\d+)\.\w+\.weight")
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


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
            yield from (self.weight.rows(span).read() for span in row_spans(self.weight))


SourceLayer = FloatLayer | EncodedLayer


@dataclass(frozen=True)
class FusedLayers:
    """Layers that are multiplied as one matrix, such as q, k and v, or one expert's gate and up."""

    layers: tuple[SourceLayer, ...]
    matrices: tuple[WeightMatrix, ...]  # that they are part of

    def shared_scale(self, mode: Mode) -> torch.Tensor | None:
        """Their one per-tensor scale, if any. Given one each, the runtime would round them a second time."""
        return shared_scale((piece for layer in self.layers for piece in layer.pieces()), mode)


class SourceCheckpoint:
    """A checkpoint of which only config.json and the headers are read, until weights are asked for."""

    def __init__(self, folder: Path, trust_code: bool = False) -> None:
        self.folder, self.storage = folder, read_storage(folder)
        self.stored = stored_tensors(folder)
        self.encoded = small_float_layers(self.stored)
        if self.encoded and not self.storage.precision:
            problem = f"{min(self.encoded)} is quantized, but config.json has no `quantization_config`."
            raise InputError(problem, "Use the config.json that was saved with these weights.", str(folder))
        self.plain = plain_tensors(self.stored, self.encoded)
        model = empty_model(folder, trust_code=trust_code)
        self.layout = layout_of(model, self.storage)
        weights = self.plain | {f"{name}.weight": layer.weight for name, layer in self.encoded.items()}
        self._weights = ModelWeights(model, weights, str(folder))
        self._weights.require(name for name, _ in model.named_parameters())
        self.unloaded = set(self._weights.unloaded())
        """The weights that transformers does not load, such as multi-token prediction layers, and a cache's scales."""

    def stored_keys(self, group: Group) -> list[str]:
        """The weight tensors in the files."""
        return [key for matrix in group.matrices for key in self._weights.stored_names(matrix.parameter)]

    def input_scale(self, layer: str) -> torch.Tensor:
        """The static input scale that an FP8 model's files hold for a layer."""
        if (scale := self.stored.get(f"{layer}.input_scale")) is None:
            fix = "Check that the model's files are all there, and that config.json is theirs."
            raise InputError(f"The checkpoint has no {layer}.input_scale.", fix, str(self.folder))
        return scale.read().float()

    def fused_layers(self, group: Group) -> list[FusedLayers]:
        if group.is_routed:
            return [FusedLayers(layers, (matrix,)) for matrix in group.matrices for layers in self._experts(matrix)]
        return [FusedLayers(tuple(map(self._dense, group.matrices)), group.matrices)]

    def emulated(self, group: Group, mode: Mode, device: str = "cpu") -> Iterator[tuple[str, torch.Tensor]]:
        """The weights that an export would hold, as floats, by their names in the files. FP8 is read as float32."""
        for fused in self.fused_layers(group):
            scale = fused.shared_scale(mode)
            for layer in fused.layers:
                shared = None if scale is None else scale.to(device)
                weight = torch.cat([emulate_weight(piece.to(device), mode, shared) for piece in layer.pieces()])
                is_conv1d = fused.matrices[0].is_transposed and not group.is_routed
                yield f"{layer.name}.weight", weight.T if is_conv1d else weight

    def _dense(self, matrix: WeightMatrix) -> SourceLayer:
        key, *others = self._weights.stored_names(matrix.parameter)
        shape = (matrix.inputs, matrix.outputs) if matrix.is_transposed else (matrix.outputs, matrix.inputs)
        if others or self.stored[key].shape != shape:
            raise self._mismatch(key, matrix)
        if matrix.is_transposed:
            return FloatLayer(key.removesuffix(".weight"), self.stored[key], slice(0, matrix.outputs))
        return self._layer(key)

    def _experts(self, matrix: WeightMatrix) -> list[tuple[SourceLayer, ...]]:
        keys = self._weights.stored_names(matrix.parameter)
        if len(self.stored[keys[0]].shape) == 3:
            return self._unstacked(keys[0], matrix)
        experts: dict[int, list[SourceLayer]] = defaultdict(list)
        for key in keys:
            if not (match := _ONE_EXPERT.fullmatch(key)):
                raise self._mismatch(key, matrix)
            experts[int(match[1])].append(self._layer(key))
        for number in range(matrix.experts):
            shapes = [layer.weight.shape for layer in experts[number]]
            if not shapes or set(shapes) != {(matrix.outputs / len(shapes), matrix.inputs)}:
                problem = f"Expert {number} of {matrix.name} is missing, or has another shape than config.json says."
                raise InputError(problem, "Check that the model's files are all there.", str(self.folder))
        return [tuple(layers) for layers in experts.values()]

    def _unstacked(self, key: str, matrix: WeightMatrix) -> list[tuple[SourceLayer, ...]]:
        """Splits stacked experts, as vLLM reads them one by one. A stack with biases is interleaved, and is refused."""
        container, _, leaf = key.rpartition(".")
        stack, plain = self.stored[key], (matrix.experts, matrix.outputs, matrix.inputs)
        is_transposed = stack.shape != plain or (matrix.is_transposed and matrix.outputs == matrix.inputs)
        expected = (matrix.experts, matrix.inputs, matrix.outputs) if is_transposed else plain
        if leaf not in _STACKED or f"{key}_bias" in self.stored or stack.shape != expected:
            raise self._mismatch(key, matrix)
        rows = matrix.outputs // len(_STACKED[leaf])

        def layer(expert: StoredTensor, name: str, span: slice) -> SourceLayer:
            return FloatLayer(name, expert, span) if is_transposed else FloatLayer(name, expert.rows(span))

        experts = (replace(stack.rows(slice(each, each + 1)), shape=stack.shape[1:]) for each in range(plain[0]))
        return [
            tuple(
                layer(expert, f"{container}.{number}.{part}", slice(index * rows, (index + 1) * rows))
                for index, part in enumerate(_STACKED[leaf])
            )
            for number, expert in enumerate(experts)
        ]

    def _layer(self, key: str) -> SourceLayer:
        name = key.removesuffix(".weight")
        return self.encoded.get(name) or FloatLayer(name, self.stored[key])

    def _mismatch(self, key: str, matrix: WeightMatrix) -> InputError:
        shape = [*([matrix.experts] if matrix.experts else ()), matrix.outputs, matrix.inputs]
        problem = f"np cannot quantize {key}, of {list(self.stored[key].shape)}, as {matrix.name}, of {shape}."
        fix = "Check that config.json belongs to these weights. If it does, this partition has to stay native."
        return InputError(problem, fix, str(self.folder))
