"""Every decision and refusal that needs no weights: which layer gets which precision, and whether that can load."""

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from transformers import PreTrainedModel

from np_cli.errors import InputError, SettingError
from np_cli.formats.schemes import GROUP_SIZES
from np_cli.models.checkpoint.reading import read_config
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.quantize.llm.gpt2 import check_convertible
from np_cli.quantize.llm.layers import Layer, Stack, layers_of, stacks_of
from np_cli.quantize.llm.rules import Assignment, assign
from np_cli.quantize.llm.serving import check_for_vllm, require_alike
from np_cli.quantize.llm.settings import LlmSettings, Precision


@dataclass(frozen=True)
class Survey:
    model: PreTrainedModel  # on the meta device
    stacks: list[Stack]
    layers: list[Layer]
    assignment: Assignment  # a layer with an obstacle has None, whatever was asked
    unservable: str | None = None  # why vLLM would misread it, when vLLM is not the target

    @property
    def quantized(self) -> dict[str, tuple[Layer, Precision]]:
        precisions = self.assignment.precisions
        return {layer.name: (layer, chosen) for layer in self.layers if (chosen := precisions[layer.name])}


def survey(folder: Path, settings: LlmSettings, tensor_parallel: int = 1, trust_code: bool = False) -> Survey:
    _refuse_quantized(folder)
    model = empty_model(folder, trust_code=trust_code)
    stacks = stacks_of(model, str(folder))
    layers = layers_of(model, stacks)
    components = {
        stack.component: [layer.name for layer in layers if layer.component == stack.component]
        for stack in stacks
        if stack.component
    }
    outside = {layer.name for layer in layers if layer.block is None}
    asked = assign(settings, [layer.name for layer in layers], outside, components)
    obstacles = {layer.name: layer.obstacle for layer in layers if layer.obstacle}
    _refuse_hopeless_rules(asked, obstacles)
    found = Survey(model, stacks, layers, Assignment(asked.precisions | dict.fromkeys(obstacles), asked.matches))

    for layer, precision in found.quantized.values():
        _check_layer(layer, precision)
    _check_experts(layers, found.assignment.precisions, settings.for_vllm)
    if any(layer.is_conv1d for layer, _ in found.quantized.values()):
        check_convertible(model.config, str(folder))
    try:
        check_for_vllm(layers, found.assignment.precisions, model.config.get_text_config().hidden_size, tensor_parallel)
    except SettingError as error:
        if settings.for_vllm or tensor_parallel > 1:  # only vLLM shares a model between GPUs
            raise
        found = replace(found, unservable=error.problem)
    if settings.precision and not found.quantized:
        reasons = sorted({layer.obstacle for layer in layers if layer.block and layer.obstacle})
        fix = f"A layer stays in float if {', or '.join(reasons)}." if reasons else "Remove some of the `null` rules."
        raise SettingError("No layer is left to quantize.", fix, key=("mixed_precision",))
    return found


def _refuse_quantized(folder: Path) -> None:
    config = read_config(folder)
    if quantized := config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        problem = f"The checkpoint is already quantized ({quantized.get('quant_method')}), and would be rounded twice."
        fix = "Start from the float model. To compose two steps, give the first one `scheme: null`."
        raise InputError(problem, fix, str(folder))


def _refuse_hopeless_rules(asked: Assignment, obstacles: dict[str, str]) -> None:
    for match in asked.matches:
        if all(name in obstacles and asked.precisions[name] for name in match.matched):
            name = match.matched[0]
            key = (*(("components", match.component) if match.component else ()), "mixed_precision", "by_name")
            fix = "Remove the rule. `graph_quantize` can quantize a tied head, together with the embedding."
            raise SettingError(f"`{name}` stays in float: {obstacles[name]}.", fix, key=(*key, match.pattern))


def _check_experts(layers: list[Layer], precisions: dict[str, Precision | None], for_vllm: bool) -> None:
    experts = [layer for layer in layers if layer.is_expert]
    for _, together in groupby(experts, key=lambda layer: layer.parameter.rpartition(".")[0]):
        require_alike(list(together), precisions, "one block's routed experts run as one layer")
    if not for_vllm:
        reason = "transformers reads all integer experts in one format (`target: vllm` allows one for each block)"
        require_alike([layer for layer in experts if precisions[layer.name]], precisions, reason)


def _check_layer(layer: Layer, precision: Precision) -> None:
    inputs, size = layer.shape[1], precision.weight.group_size
    if size and inputs % size:
        fitting = [f"`group_size: {each}`" for each in GROUP_SIZES if inputs % each == 0]
        fix = f"Use {' or '.join([*fitting, '`granularity: CHANNEL`'])}, for all layers or under `by_name`."
        problem = f"Groups of {size} do not divide the {inputs} inputs of `{layer.name}`."
        raise SettingError(problem, fix, key=("weight", "group_size"))
    if precision.is_static and layer.block is None:
        problem = f"`{layer.name}` is outside the blocks, where no activation range is calibrated."
        raise SettingError(problem, "Leave it in float, or use `W8-A8_dynamic`.", key=("mixed_precision", "by_name"))
