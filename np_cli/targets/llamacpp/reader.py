"""Reading back a GGUF file that np wrote, for the output check. The `gguf` package dequantizes it, and not np."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch

from np_cli.models.checkpoint.loader import Loader
from np_cli.models.checkpoint.names import ModelWeights
from np_cli.models.checkpoint.quantized import EncodedLayer
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.source import Source
from np_cli.targets.llamacpp.tensors import FileTensor


def tensor_of(layer: LinearLayer, tensors: Sequence[FileTensor]) -> FileTensor:
    own = (each for each in tensors if each.parameter == layer.parameter)
    return next(each for each in own if (each.rows.start or 0) == layer.stored.rows.start)


@dataclass(frozen=True)
class _Deferred:
    read: Callable[[], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class _WrittenLayer(EncodedLayer):
    values: _Deferred

    def read(self) -> torch.Tensor:
        return self.values.read()


class WrittenFile:
    def __init__(self, path: Path, tensors: Sequence[FileTensor]) -> None:
        self._stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
        self._tensors = tensors

    def layers(self, plan: LayerPlan) -> dict[str, EncodedLayer]:
        layers: dict[str, EncodedLayer] = {}
        for layer, precision in plan.quantized.values():
            values = _Deferred(partial(self._rows, tensor_of(layer, self._tensors), layer.stored.expert))
            layers[layer.stored.name] = _WrittenLayer(layer.stored.name, precision, {}, values=values)
        return layers

    def loader(self, source: Source) -> Loader:
        """What the file leaves out, and the text never reaches, comes from the source."""
        model = empty_model(source.folder, trust_code=source.model.is_custom_code())
        readers = {name: _Deferred(partial(source.weights.read, name)) for name, _ in model.named_parameters()}
        readers |= {each.parameter: _Deferred(partial(self._parameter, each.parameter)) for each in self._tensors}
        return Loader(model, ModelWeights(model, readers, str(source.folder), in_memory=True), source.device)

    def _parameter(self, name: str) -> torch.Tensor:
        tensors = [each for each in self._tensors if each.parameter == name]
        values = torch.cat(list(map(self._rows, tensors)), dim=1) if tensors[1:] else self._rows(tensors[0])
        if tensors[0].kind is gguf.MODEL_TENSOR.FFN_GATE_INP_SHEXP:
            return values[None]
        return values.T.contiguous() if tensors[0].is_transposed else values

    def _rows(self, tensor: FileTensor, expert: int | None = None) -> torch.Tensor:
        stored = self._stored[tensor.name]
        data = stored.data if expert is None else stored.data[expert]
        return tensor.to_rows(torch.from_numpy(np.require(gguf.dequantize(data, stored.tensor_type), requirements="W")))
