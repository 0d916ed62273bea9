"""The quantized checkpoint's files, in the compressed-tensors format."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from np_cli.errors import StepError
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.models.checkpoint.integers import NOT_FOR_VLLM, IntegerLayer, LayerFormat, config_group
from np_cli.models.checkpoint.names import to_stored
from np_cli.models.checkpoint.reading import read_config
from np_cli.models.checkpoint.unloaded import module_patterns
from np_cli.models.checkpoint.writing import ShardWriter, copy_companions, write_json
from np_cli.quantize.llm import gpt2
from np_cli.quantize.llm.block import Block
from np_cli.quantize.llm.journal import Entry
from np_cli.quantize.llm.layers import Layer
from np_cli.quantize.llm.linears import Linear
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.storage import Storage

Named = Iterator[tuple[str, torch.Tensor]]


class Output:
    def __init__(self, source: Source, storage: Storage) -> None:
        self._source = source
        self.storage = storage
        self.carried = [key for key in source.weights.unloaded() if not (storage.as_opt and gpt2.is_causal_mask(key))]
        """The tensors that transformers does not load, which are copied as they are."""

    def stored_names(self, layer: Layer) -> list[str]:
        return gpt2.opt_names(layer.stored.name) if self.storage.as_opt else [layer.stored.name]

    def block_tensors(self, block: Block, layers: Sequence[Layer]) -> Named:
        source, replaced = self._source, set()
        for layer, linear, integers, scales in quantized_rows(block, layers):
            replaced.add(layer.parameter)
            input_scale = None if linear.input_scale is None else linear.input_scale.to(linear.dtype)
            stored = IntegerLayer(integers, scales.to(linear.dtype), self.storage.formats[layer.name], input_scale)
            yield from stored.tensors(layer.stored.name).items()
        floats = {}
        for path, tensor in block.module.state_dict().items():
            if (name := f"{block.name}.{path}") not in replaced and name in source.weights:
                floats[name] = tensor.to(source.dtype_of(name))
                if not torch.equal(floats[name].isfinite(), tensor.isfinite()):
                    problem = f"Scaling took {name} past the range of {floats[name].dtype}."
                    raise StepError(problem, "Save the model in bfloat16, or use `algorithm: RTN`.")
        fused = {layer.parameter for layer in layers if layer.is_expert and self.storage.fused_float_experts}
        yield from ((name, floats.pop(name)) for name in sorted(fused - replaced))
        yield from to_stored(source.model, floats).items()

    def write(self, folder: Path, entries: Sequence[Entry]) -> int:
        """Returns the size of the weights."""
        walked = ((name, tensor.read()) for entry in entries for name, tensor in entry.tensors().items())
        with ShardWriter(folder) as writer:
            for part in (self._untouched([entry.folder.name for entry in entries]), walked):
                for name, tensor in part:
                    for named in gpt2.opt_tensors(name, tensor) if self.storage.as_opt else [(name, tensor)]:
                        writer.add(*named)
            for key in self.carried:
                writer.copy(key, self._source.stored[key])
        copy_companions(self._source.folder, folder)
        write_json(folder / "config.json", self._config())
        return writer.size_bytes

    def _untouched(self, walked: Iterable[str]) -> Named:
        source, prefixes = self._source, tuple(f"{name}." for name in walked)
        together = defaultdict(list)  # those that the files hold as one tensor
        for name in source.model.state_dict():
            if name in source.weights and not name.startswith(prefixes):
                together[source.weights.stored_names(name)[0]].append(name)
        for names in together.values():
            yield from to_stored(source.model, {name: source.weights.read(name) for name in names}).items()

    def _config(self) -> dict[str, Any]:
        source = self._source
        config = read_config(source.folder)
        config.pop("transformers_weights", None)  # the source's file
        if self.storage.as_opt:
            config = gpt2.opt_config(source.model.config, source.dtype_of(source.survey.layers[0].parameter))
        if not self.storage.formats:
            return config
        groups = [config_group(format, targets) for format, targets in self._targets()]
        kinds = {group["format"] for group in groups}
        named = {f"group_{number}": group for number, group in enumerate(groups)}
        if reason := self.storage.not_for_vllm:
            named[NOT_FOR_VLLM] = {
                "targets": [f"vLLM would compute this checkpoint wrongly. {reason}"],
                "weights": None,
            }
        floats = [layer for layer in source.survey.layers if layer.name not in self.storage.formats]
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "version": version("compressed-tensors"),
            "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": named,
            "ignore": self._patterns(floats) + self._carried_patterns(),
            "kv_cache_scheme": None,
        } | ({"dequantize": True} if self.storage.dequantize_on_load else {})
        return config

    def _targets(self) -> list[tuple[LayerFormat, list[str]]]:
        """Routed experts come last, in a group of their own, which is how transformers tells them from the rest."""
        dense: dict[LayerFormat, list[Layer]] = defaultdict(list)
        experts: dict[LayerFormat, list[Layer]] = defaultdict(list)
        for layer, _ in self._source.survey.quantized.values():
            (experts if layer.is_expert else dense)[self.storage.formats[layer.name]].append(layer)
        is_uniform = len(dense) == 1 and all(layer.block for layers in dense.values() for layer in layers)
        groups = [(format, ["Linear"] if is_uniform else self._patterns(layers)) for format, layers in dense.items()]
        return groups + [(format, self._patterns(layers)) for format, layers in experts.items()]

    def _patterns(self, layers: Iterable[Layer]) -> list[str]:
        """transformers goes by names in memory and vLLM by those in the files, but it renames experts' projections."""
        names = []
        for layer in layers:
            if layer.block and self._source.model.get_parameter(layer.parameter).ndim == 3:
                block = re.escape(".".join(layer.block.split(".")[-2:]))
                names.append(rf"re:(.*\.)?{block}\.(.*\.)?{layer.parameter.split('.')[-2]}\.\d+\..*")
            if not (layer.is_expert and layer.block):
                names += self.stored_names(layer) + ([] if self.storage.as_opt else [layer.name])
        return list(dict.fromkeys(names))

    def _carried_patterns(self) -> list[str]:
        """Without them, vLLM would take a carried layer for an integer one.

        One that it joins to an integer layer is left out, or it would refuse the model: that is the unused key or
        value projection of a block that shares another's cache.
        """
        source = self._source
        matrices = {key.removesuffix(".weight"): key for key in self.carried if len(source.stored[key].shape) > 1}
        integers = {layer.stored.name for layer, _ in source.survey.quantized.values()}
        joined = {name for each in fused_layers([*matrices, *integers]) if integers & {*each} for name in each}
        floats = {name: key for name, key in matrices.items() if name not in joined}
        return [*floats, *module_patterns(floats.values(), source.stored.keys() - set(self.carried))]


def quantized_rows(block: Block, layers: Sequence[Layer]) -> Iterator[tuple[Layer, Linear, torch.Tensor, torch.Tensor]]:
    """Each quantized layer of the files, what it is a part of in memory, and its integers and scales."""
    linears = {(f"{block.name}.{linear.parameter}", linear.expert): linear for linear in block.linears}
    for layer in layers:
        linear = linears.get((layer.parameter, layer.stored.expert))
        if linear and linear.integers is not None and linear.scales is not None:
            yield layer, linear, linear.integers[layer.stored.rows], linear.scales[layer.stored.rows]


def checksum(weight: torch.Tensor) -> tuple[float, float]:
    """Sums of the weights and of their sizes, with a factor for each input. Those of a layer's parts add up."""
    factors = torch.arange(weight.shape[1], device=weight.device).sin() + 2
    return float((weight @ factors).double().sum()), float(weight.norm(p=1, dim=1).double().sum())
