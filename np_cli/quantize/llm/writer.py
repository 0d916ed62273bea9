"""The base of every target's checkpoint writer: a Hugging Face folder, with the float tensors as they were.

Nothing heavy is imported until a method runs, so a target may define its writer in the file that `np validate` reads.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from np_cli.errors import StepError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from np_cli.formats.precision import Precision
    from np_cli.models.checkpoint.loader import Loader
    from np_cli.models.checkpoint.quantized import EncodedLayer
    from np_cli.quantize.llm.block import LoadedBlock
    from np_cli.quantize.llm.layers import LinearLayer
    from np_cli.quantize.llm.plan import LayerPlan
    from np_cli.quantize.llm.source import Source
    from np_cli.quantize.llm.streams import Sample

NamedTensors = Iterator[tuple[str, "torch.Tensor"]]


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
    def check_model(cls, model: PreTrainedModel, folder: Path) -> None:
        """Refuses a model that the target cannot run at any precision."""

    @classmethod
    def completed(cls, plan: LayerPlan) -> Mapping[str, Precision | None]:
        """The layers' real precisions, where a scheme stands for several."""
        return {}

    @staticmethod
    def joined_experts(layer: LinearLayer) -> str:
        """The name of the routed experts' layers that run as one with this one."""
        return layer.parameter.rpartition(".")[0]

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

    def reference_reader(self, folder: Path) -> Callable[[EncodedLayer], torch.Tensor]:
        """The function that dequantizes a written layer for the output check: the format's own library, if any."""
        return lambda layer: layer.read()

    def read_model(self, folder: Path, layers: Mapping[str, EncodedLayer]) -> Loader:
        """The written model, for the output check."""
        from np_cli.models.checkpoint.loader import open_checkpoint

        return open_checkpoint(folder, layers, self.source.device, trust_code=self.source.model.is_custom_code())

    def runtime_logits(self, folder: Path, batches: Sequence[Sample]) -> Iterator[torch.Tensor] | None:
        """Each window's logits in the target's own runtime, if that is installed and quick to start."""
        return None

    def planned_bytes(self) -> int:
        """The most that the result will take. A target with `tensor_types` must tell."""
        raise NotImplementedError

    def stored_names(self, layer: LinearLayer) -> list[str]:
        return [layer.stored.name]

    def renamed(self, name: str, tensor: torch.Tensor) -> NamedTensors:
        """What the files hold for one of the source's tensors."""
        yield name, tensor

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The contents of config.json, given the source's."""
        return config

    def block_tensors(self, block: LoadedBlock, layers: Sequence[LinearLayer]) -> NamedTensors:
        from np_cli.models.checkpoint.kv_cache import scale_keys

        source, replaced = self.source, set()
        for layer, linear, levels, scales in block.quantized_rows(layers):
            replaced.add(layer.parameter)
            input_scale = None if linear.input_scale is None else linear.input_format.pack_scales(linear.input_scale)
            yield from self.layer_tensors(layer, levels, linear.format.pack_scales(scales), input_scale).items()
        for attention, scales in block.cache_scales.items():
            keys = scale_keys(source.model, f"{block.name}.{attention}")
            yield from zip(keys, (scale.to(block.linears[0].dtype) for scale in scales), strict=True)
        floats = {}
        for path, tensor in block.module.state_dict().items():
            if (name := f"{block.name}.{path}") not in replaced and name in source.weights:
                floats[name] = tensor.to(source.dtype_of(name))
                if not floats[name].isfinite().equal(tensor.isfinite()):
                    problem = f"Scaling took {name} past the range of {floats[name].dtype}."
                    raise StepError(problem, "Save the model in bfloat16, or use `algorithm: RTN`.")
        fused = {layer.parameter for layer in layers if layer.is_expert and self.stacks_float_experts}
        yield from ((name, floats.pop(name)) for name in sorted(fused - replaced))
        yield from source.weights.to_stored(floats).items()

    def write(self, folder: Path, blocks: Sequence[Path]) -> int:
        """Joins the finished blocks' folders and the rest of the model, and returns the size of the weights."""
        from np_cli.models.checkpoint.reading import read_config, stored_tensors
        from np_cli.models.checkpoint.writing import ShardWriter, write_side_files

        finished = ((name, tensor.read()) for block in blocks for name, tensor in stored_tensors(block).items())
        with ShardWriter(folder) as writer:
            for name, tensor in chain(self._untouched(block.name for block in blocks), finished):
                for named in self.renamed(name, tensor):
                    writer.add(*named)
            for key in self.carried:
                if key in self.source.encoded:
                    writer.add(key, self.source.encoded[key].read().to(self.source.float_type))
                else:
                    writer.copy(key, self.source.stored[key])
        config = read_config(self.source.folder)
        for section in (config, config.get("text_config") or {}):
            section.pop("quantization_config", None)
        write_side_files(self.source.folder, folder, self.config(config))
        return writer.size_bytes

    def _untouched(self, finished: Iterable[str]) -> NamedTensors:
        source = self.source
        together = defaultdict(list)  # those that the files hold as one tensor
        for name in source.names_outside(finished):
            if name in source.weights:
                together[source.weights.stored_names(name)[0]].append(name)
        for names in together.values():
            tensors = {name: source.weights.read(name).to(source.dtype_of(name)) for name in names}
            yield from source.weights.to_stored(tensors).items()
