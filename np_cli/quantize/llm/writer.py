"""What every target's checkpoint writer shares: a Hugging Face folder, with the float tensors as they were."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from np_cli.errors import StepError
from np_cli.models.checkpoint.names import to_stored
from np_cli.models.checkpoint.quantized import EncodedLayer
from np_cli.models.checkpoint.reading import read_config
from np_cli.models.checkpoint.writing import ShardWriter, copy_companions, write_json
from np_cli.quantize.llm.block import Block
from np_cli.quantize.llm.journal import JournalEntry
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.quantize.llm.linears import Linear
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.source import Source

Named = Iterator[tuple[str, torch.Tensor]]


class CheckpointWriter(ABC):
    """A target's subclass says how a quantized layer is written, and how it is read back for the output check."""

    loads_in_transformers = False
    stacks_float_experts = False  # float experts are saved as they are in memory, and not one by one

    def __init__(self, source: Source) -> None:
        self.source = source
        self.carried = source.weights.unloaded()  # tensors that transformers does not load, which are copied
        self.warnings: list[str] = []
        self.highlights: list[str] = []

    @classmethod  # noqa: B027
    def check(cls, plan: LayerPlan, tensor_parallel: int) -> None:
        """Refuses what the target cannot hold or run, before any weight is read."""

    @abstractmethod
    def layer_tensors(
        self, layer: LinearLayer, levels: torch.Tensor, scales: torch.Tensor, input_scale: torch.Tensor | None
    ) -> Mapping[str, torch.Tensor]:
        """The tensors of a quantized layer, by their names in the files. The scales are in their scale type."""

    @abstractmethod
    def read_layers(self, folder: Path) -> Mapping[str, EncodedLayer]:
        """The quantized layers of the written folder."""

    def reference_reader(self, folder: Path) -> Callable[[str], torch.Tensor]:
        """What dequantizes a written layer for the output check: the format's own library, if it has one."""
        layers = self.read_layers(folder)
        return lambda name: layers[name].read()

    def stored_names(self, layer: LinearLayer) -> list[str]:
        return [layer.stored.name]

    def renamed(self, name: str, tensor: torch.Tensor) -> Named:
        """What the files hold for one of the source's tensors."""
        yield name, tensor

    def config(self) -> dict[str, Any]:
        config = read_config(self.source.folder)
        config.pop("transformers_weights", None)  # the source's file
        return config

    def block_tensors(self, block: Block, layers: Sequence[LinearLayer]) -> Named:
        source, replaced = self.source, set()
        for layer, linear, levels, scales in quantized_rows(block, layers):
            replaced.add(layer.parameter)
            input_scale = None if linear.input_scale is None else linear.input_scale.to(linear.dtype)
            yield from self.layer_tensors(layer, levels, linear.format.pack_scales(scales), input_scale).items()
        floats = {}
        for path, tensor in block.module.state_dict().items():
            if (name := f"{block.name}.{path}") not in replaced and name in source.weights:
                floats[name] = tensor.to(source.dtype_of(name))
                if not torch.equal(floats[name].isfinite(), tensor.isfinite()):
                    problem = f"Scaling took {name} past the range of {floats[name].dtype}."
                    raise StepError(problem, "Save the model in bfloat16, or use `algorithm: RTN`.")
        fused = {layer.parameter for layer in layers if layer.is_expert and self.stacks_float_experts}
        yield from ((name, floats.pop(name)) for name in sorted(fused - replaced))
        yield from to_stored(source.model, floats).items()

    def write(self, folder: Path, entries: Sequence[JournalEntry]) -> int:
        """Returns the size of the weights."""
        finished = ((name, tensor.read()) for entry in entries for name, tensor in entry.tensors().items())
        with ShardWriter(folder) as writer:
            for part in (self._untouched([entry.folder.name for entry in entries]), finished):
                for name, tensor in part:
                    for named in self.renamed(name, tensor):
                        writer.add(*named)
            for key in self.carried:
                writer.copy(key, self.source.stored[key])
        copy_companions(self.source.folder, folder)
        write_json(folder / "config.json", self.config())
        return writer.size_bytes

    def _untouched(self, finished: Iterable[str]) -> Named:
        source, prefixes = self.source, tuple(f"{name}." for name in finished)
        together = defaultdict(list)  # those that the files hold as one tensor
        for name in source.model.state_dict():
            if name in source.weights and not name.startswith(prefixes):
                together[source.weights.stored_names(name)[0]].append(name)
        for names in together.values():
            yield from to_stored(source.model, {name: source.weights.read(name) for name in names}).items()


def quantized_rows(
    block: Block, layers: Sequence[LinearLayer]
) -> Iterator[tuple[LinearLayer, Linear, torch.Tensor, torch.Tensor]]:
    """Each quantized layer of the files, what it is a part of in memory, and its levels and scales."""
    linears = {(f"{block.name}.{linear.parameter}", linear.expert): linear for linear in block.linears}
    for layer in layers:
        linear = linears.get((layer.parameter, layer.stored.expert))
        if linear and linear.levels is not None and linear.scales is not None:
            yield layer, linear, linear.levels[layer.stored.rows], linear.scales[layer.stored.rows]


def checksum(weight: torch.Tensor) -> tuple[float, float]:
    """A weighted sum of the weights, and the sum of their magnitudes. The checksums of a layer's parts add up."""
    factors = torch.arange(weight.shape[1], device=weight.device).sin() + 2
    return float((weight @ factors).double().sum()), float(weight.norm(p=1, dim=1).double().sum())
