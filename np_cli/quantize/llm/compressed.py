"""Writing quantized layers in the compressed-tensors format, laid out as transformers reads them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from np_cli.errors import SettingError
from np_cli.formats.integers import Integer
from np_cli.formats.nvfp4 import NVFP4
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.compressed import (
    Compression,
    compressed_layers,
    library_reader,
    quantization_config,
)
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.models.checkpoint.kv_cache import round_cache
from np_cli.models.checkpoint.loader import Loader
from np_cli.models.checkpoint.names import module_patterns
from np_cli.models.checkpoint.quantized import EncodedLayer
from np_cli.quantize.llm import gpt2
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.writer import CheckpointWriter, NamedTensors


def misread_experts(plan: LayerPlan) -> Precision | None:
    """transformers fails on experts' zero points, and on float formats in a mix. It passes over their global scales."""
    is_mix = len({Compression.usual(precision) for _, precision in plan.quantized.values()}) > 1
    for precision in {precision for layer, precision in plan.quantized.values() if layer.is_expert}:
        weights = precision.weights
        if weights.has_zero_point or weights == NVFP4 or (is_mix and not isinstance(weights.element, Integer)):
            return precision
    return None


class CompressedWriter(CheckpointWriter):
    loads_in_transformers = True
    dequantizes_on_load = False  # otherwise it waits for the whole model's first call, which `generate` skips

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        quantized = source.plan.quantized
        self.compressions = {name: Compression.usual(precision) for name, (_, precision) in quantized.items()}
        self.as_opt = any(layer.is_conv1d for layer, _ in quantized.values())
        if self.as_opt:
            self.carried = [key for key in self.carried if not gpt2.is_causal_mask(key)]
            self.warnings.append(
                "compressed-tensors cannot hold Conv1D layers, so GPT-2 is saved as the equivalent OPT model."
            )
        self.adapt_layout()

    @classmethod
    def check(cls, plan: LayerPlan, tensor_parallel: int) -> None:
        reason = "transformers reads all integer experts in one format (`target: vllm` allows one for each block)"
        plan.require_alike([layer for layer, _ in plan.quantized.values() if layer.is_expert], reason)
        if precision := misread_experts(plan):
            problem = f"transformers cannot read routed experts in {precision.label} from this checkpoint."
            raise SettingError(
                problem, "Set `target: vllm` in project.yaml, or choose another scheme.", key=("scheme",)
            )
        gpt2.check_convertible(plan)

    def adapt_layout(self) -> None:
        """Departs from the usual layout where transformers could not read it."""
        plan, compressions = self.source.plan, self.compressions
        experts = {name for name, (layer, _) in plan.quantized.items() if layer.is_expert}
        integers = {name for name, each in compressions.items() if each.packs_either_way}
        compressions |= {name: replace(compressions[name], is_packed=True) for name in experts & integers}
        self.stacks_float_experts = bool(compressions)
        # Dequantizing on loading uses one format for all layers, and forgets the activations'.
        kinds = set(compressions.values())
        is_plain = len(kinds) == 1 and kinds.pop().precision.activations is None and not plan.kv_cache
        needs_weights = self.initializer_reads_weights()
        self.dequantizes_on_load = is_plain and (needs_weights or plan.model.config.is_encoder_decoder)
        if needs_weights and not self.dequantizes_on_load:
            for name in integers - experts:
                compressions[name] = replace(compressions[name], is_packed=False)
            if stuck := [name for name in compressions.keys() - experts if compressions[name].is_packed]:
                problem = f"transformers cannot load this model with {plan.quantized[min(stuck)][1].label} layers here."
                raise SettingError(problem, "Use an FP8 scheme, or one A16 scheme for all layers.", key=("scheme",))

    def initializer_reads_weights(self) -> bool:
        """Whether the initializer, which runs on loading, reads a `weight` that a packed layer lacks. T5's does."""
        model, quantized = self.source.model, self.source.plan.quantized
        dense = (name for name, (layer, _) in quantized.items() if not (layer.is_expert or self.as_opt))
        packed = {model.get_submodule(name) for name in dense if self.compressions[name].is_packed}
        with ExitStack() as restore:
            for module in packed:
                restore.callback(module.register_parameter, "weight", module._parameters.pop("weight"))
            try:
                for module in model.modules():
                    if not packed.isdisjoint(module.children()):
                        model._init_weights(module)
            except AttributeError:
                return True
        return False

    def layer_tensors(
        self, layer: LinearLayer, levels: torch.Tensor, scales: torch.Tensor, input_scale: torch.Tensor | None
    ) -> Mapping[str, torch.Tensor]:
        return self.compressions[layer.name].tensors(layer.stored.name, levels, scales, input_scale)

    def read_layers(self, folder: Path) -> Mapping[str, EncodedLayer]:
        return compressed_layers(folder)

    def read_model(self, folder: Path, layers: Mapping[str, EncodedLayer]) -> Loader:
        loader = super().read_model(folder, layers)
        round_cache(loader.model, folder)
        return loader

    def reference_reader(self, folder: Path) -> Callable[[EncodedLayer], torch.Tensor]:
        return library_reader(folder)

    def stored_names(self, layer: LinearLayer) -> list[str]:
        return gpt2.opt_names(layer.stored.name) if self.as_opt else [layer.stored.name]

    def renamed(self, name: str, tensor: torch.Tensor) -> NamedTensors:
        return gpt2.opt_tensors(name, tensor) if self.as_opt else super().renamed(name, tensor)

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        source = self.source
        if self.as_opt:
            config = gpt2.opt_config(source.model.config, source.dtype_of(source.plan.layers[0].parameter))
        if not self.compressions:
            return config
        floats = [layer for layer in source.plan.layers if layer.name not in self.compressions]
        ignored = self._patterns(floats) + self._carried_patterns()
        settings = quantization_config(self._groups(), ignored, source.plan.kv_cache)
        settings["version"] = version("compressed-tensors")
        if self.dequantizes_on_load:
            settings["dequantize"] = True
        return config | {"quantization_config": settings}

    def _groups(self) -> list[tuple[Compression, list[str]]]:
        """The `config_groups`. Routed experts come last and apart, which is how transformers finds them."""
        dense: dict[Compression, list[LinearLayer]] = defaultdict(list)
        experts: dict[Compression, list[LinearLayer]] = defaultdict(list)
        for layer, _ in self.source.plan.quantized.values():
            (experts if layer.is_expert else dense)[self.compressions[layer.name]].append(layer)
        is_uniform = len(dense) == 1 and all(layer.block for layers in dense.values() for layer in layers)
        groups = [(kind, ["Linear"] if is_uniform else self._patterns(layers)) for kind, layers in dense.items()]
        return groups + [(kind, self._patterns(layers)) for kind, layers in experts.items()]

    def _patterns(self, layers: Iterable[LinearLayer]) -> list[str]:
        """The layers' names in memory and in the files. Experts get a pattern, since servers rename them."""
        names = []
        for layer in layers:
            if layer.block and self.source.model.get_parameter(layer.parameter).ndim == 3:
                block = re.escape(".".join(layer.block.split(".")[-2:]))
                names.append(rf"re:(.*\.)?{block}\.(.*\.)?{layer.parameter.split('.')[-2]}\.\d+\..*")
            if not (layer.is_expert and layer.block):
                names += self.stored_names(layer) + ([] if self.as_opt else [layer.name])
        return list(dict.fromkeys(names))

    def _carried_patterns(self) -> list[str]:
        """The `ignore` entries of the layers that were copied in float, which a server would take for integer ones.

        One that it fuses with an integer layer is left out, or it would refuse the model: that is the unused key or
        value projection of a block that shares another's cache.
        """
        source = self.source
        matrices = {key.removesuffix(".weight"): key for key in self.carried if len(source.stored[key].shape) > 1}
        integers = {layer.stored.name for layer, _ in source.plan.quantized.values()}
        joined = {name for each in fused_layers([*matrices, *integers]) if integers & {*each} for name in each}
        floats = {name: key for name, key in matrices.items() if name not in joined}
        return [*floats, *module_patterns(floats.values(), source.readable.keys() - set(self.carried))]
