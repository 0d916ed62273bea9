"""The float or FP8 checkpoint, loaded into its empty model a part at a time."""

from collections.abc import Iterable, Sequence

import torch

from np_cli.errors import InputError
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.models.checkpoint.interleaved_experts import restacked, tensors_by_expert
from np_cli.models.checkpoint.loader import Loader
from np_cli.models.checkpoint.names import ModelWeights, Readable
from np_cli.models.checkpoint.quantized import CACHE_SCALE, plain_tensors, small_float_layers
from np_cli.models.checkpoint.reading import float_type, read_config
from np_cli.quantize.llm.layers import LinearLayer, Stack, block_lists
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.streams import Sample, has_images


class Source(Loader):
    def __init__(self, plan: LayerPlan, device: str) -> None:
        folder = plan.folder
        self.folder, self.plan, self.stored = folder, plan, tensors_by_expert(folder)
        layers = small_float_layers(self.stored) if read_config(folder).get("quantization_config") else {}
        self.encoded = {f"{name}.weight": layer for name, layer in layers.items()}
        self.float_type = float_type(folder)
        """What an FP8 layer's weights are written as, if they stay in float."""
        plain = plain_tensors(self.stored, layers)
        if layers:  # its cache's scales go with its `quantization_config`
            plain = {key: each for key, each in plain.items() if not CACHE_SCALE.search(key)}
        self.readable: dict[str, Readable] = restacked(folder, {**plain, **self.encoded})
        super().__init__(plan.model, ModelWeights(plan.model, self.readable, str(folder)), device)
        for layer in plan.layers:
            if (dtype := self.dtype_of(layer.parameter)).itemsize < 2 or not dtype.is_floating_point:
                problem = f"{layer.parameter} is already quantized: its type is {dtype}."
                raise InputError(problem, "Start from the float model.", str(folder))

    def dtype_of(self, name: str) -> torch.dtype:
        key = self.weights.stored_names(name)[0]
        return self.stored[key].dtype if key in self.stored and key not in self.encoded else self.float_type

    def needed_to_reach(self, stacks: list[Stack], samples: Sequence[Sample]) -> list[str]:
        """The parameters that a forward pass needs, up to the first block of the last of these stacks."""
        head = self.model.get_output_embeddings()
        # Images pass a vision tower, which is small beside the language model, and is loaded whole.
        lists = self.plan.stacks[0].blocks if any(map(has_images, samples)) else block_lists(self.model)
        skipped = [*lists, *(name for name, each in self.model.named_modules() if each is head)]
        blocks = [*(block for stack in stacks[:-1] for block in stack.blocks), stacks[-1].blocks[0]]
        return self.names_outside(skipped) + [name for block in blocks for name in self.names_in(block)]

    def linears(self, block: str, layers: Iterable[LinearLayer]) -> list[LoadedLinear]:
        """A loaded block's layers. An expert's fused gate and up projections are one, named after the gate."""
        precisions = self.plan.assignment.precisions
        component = next((stack.component for stack in self.plan.stacks if block in stack.blocks), None)
        linears: dict[tuple[str, int | None], LoadedLinear] = {}
        by_stored_name: dict[str, LoadedLinear] = {}
        for layer in layers:
            weight, expert = self.model.get_parameter(layer.parameter).data, layer.stored.expert
            if (layer.parameter, expert) in linears or weight.ndim != (2 if expert is None else 3):
                continue
            weight = weight if expert is None else weight[expert]
            weight = weight.T if layer.is_conv1d else weight
            if not all(extreme.isfinite() for extreme in weight.aminmax()):
                problem = f"The weights of {layer.name} are not all finite."
                raise InputError(problem, "Save the model again, in bfloat16 or float32.", str(self.folder))
            bias = self.model.get_submodule(layer.parameter.rpartition(".")[0])._parameters.get("bias")
            linears[layer.parameter, expert] = by_stored_name[layer.stored.name] = LoadedLinear(
                layer.name,
                layer.parameter.removeprefix(f"{block}."),
                expert,
                weight,
                None if bias is None else bias.data,
                precisions[layer.name],
                self.dtype_of(layer.parameter),
                is_foreign=layer.component != component,
            )
        for names in fused_layers(by_stored_name):  # any checkpoint may be handed to a runtime that fuses them
            for name in names:
                by_stored_name[name].fused_weights = tuple(by_stored_name[each].weight for each in names)
        return list(linears.values())
