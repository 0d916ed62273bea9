"""Which layer gets which precision, and whether the target can load that. No weight is read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name

from transformers import PreTrainedModel

from np_cli.errors import InputError, SettingError
from np_cli.formats.format import Format
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import GROUP_SIZES
from np_cli.models.checkpoint.compressed import as_read_back
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.models.checkpoint.kv_cache import tap_attention
from np_cli.models.checkpoint.reading import read_config
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.models.checkpoint.storage import read_storage
from np_cli.quantize.llm.layers import LinearLayer, Stack, layers_of, stacks_of, table_names, with_embedding
from np_cli.quantize.llm.rules import PrecisionMap, assign
from np_cli.quantize.llm.settings import CheckpointSupport, LlmSettings


@dataclass(frozen=True)
class LayerPlan:
    folder: Path
    model: PreTrainedModel  # on the meta device
    stacks: list[Stack]
    layers: list[LinearLayer]
    assignment: PrecisionMap  # a layer with an obstacle has None, whatever was asked
    kv_cache: Format | None = None

    @cached_property
    def quantized(self) -> dict[str, tuple[LinearLayer, Precision]]:
        precisions = self.assignment.precisions
        return {layer.name: (layer, chosen) for layer in self.layers if (chosen := precisions[layer.name])}

    @property
    def ruled(self) -> set[str]:
        """The layers that a rule names."""
        return {name for match in self.assignment.matches for name in match.matched}

    def with_precisions(self, precisions: Mapping[str, Precision | None]) -> "LayerPlan":
        return replace(
            self, assignment=replace(self.assignment, precisions={**self.assignment.precisions, **precisions})
        )

    def label(self, layer: LinearLayer) -> str:
        precision = self.assignment.precisions[layer.name]
        return precision.label if precision else "float"

    def require_alike(self, layers: Sequence[LinearLayer], reason: str) -> None:
        precisions = [self.assignment.precisions[layer.name] for layer in layers]
        forms = [precision and as_read_back(precision) for precision in precisions]
        for layer, form in zip(layers, forms, strict=True):
            if form != forms[0]:
                both = " and ".join(f"`{each.name}` ({self.label(each)})" for each in (layers[0], layer))
                fix = "Write the rule so that it matches them all."
                raise SettingError(f"{both} differ, but {reason}.", fix, key=("mixed_precision", "by_name"))

    def check_fusions(self, target: CheckpointSupport) -> None:
        by_name = {layer.stored.name: layer for layer in self.layers}  # a runtime goes by the names in the files
        for names in fused_layers(by_name, target.fusions):
            self.require_alike([by_name[name] for name in names], f"{target.runtime} joins them into one layer")


def plan_layers(folder: Path, settings: LlmSettings, tensor_parallel: int = 1, trust_code: bool = False) -> LayerPlan:
    _refuse_quantized(folder)
    model = empty_model(folder, trust_code=trust_code)
    stacks = stacks_of(model, str(folder))
    layers, writer = layers_of(model, stacks), resolve_name(settings.target.writer)
    writer.check_model(model, folder)
    tables = table_names(model) if settings.target.quantizes_tables else set()
    if tables:
        layers = with_embedding(model, layers)
    components = {
        stack.component: [layer.name for layer in layers if layer.component == stack.component]
        for stack in stacks
        if stack.component
    }
    outside = {layer.name for layer in layers if layer.block is None} - tables
    asked = assign(settings, [layer.name for layer in layers], outside, components)
    obstacles = {layer.name: layer.obstacle for layer in layers if layer.obstacle}
    _refuse_hopeless_rules(asked, obstacles)
    assignment = PrecisionMap(asked.precisions | dict.fromkeys(obstacles), asked.matches)
    found = LayerPlan(folder, model, stacks, layers, assignment, settings.kv_cache)
    if settings.kv_cache:
        _tap_cache(found)
    found = found.with_precisions(writer.completed(found))

    for layer, precision in found.quantized.values():
        _check_layer(layer, precision)
    experts = [layer for layer in layers if layer.is_expert]
    for _, together in groupby(experts, key=writer.joined_experts):
        found.require_alike(list(together), "these routed experts run as one layer")
    found.check_fusions(settings.target)
    writer.check(found, tensor_parallel)
    if settings.precision and not found.quantized:
        reasons = sorted({layer.obstacle for layer in layers if layer.block and layer.obstacle})
        fix = f"A layer stays in float if {', or '.join(reasons)}." if reasons else "Remove some of the `null` rules."
        raise SettingError("No layer is left to quantize.", fix, key=("mixed_precision",))
    return found


def _refuse_quantized(folder: Path) -> None:
    config = read_config(folder)
    if quantized := config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        with suppress(InputError):
            if (stored := read_storage(folder).precision) and stored.weights.bits == 8:
                return  # some models are published only in FP8
        problem = f"The checkpoint is already quantized ({quantized.get('quant_method')}), and would be rounded twice."
        fix = "Start from the model in 16 bits or in FP8. To compose two steps, give the first one `scheme: null`."
        raise InputError(problem, fix, str(folder))


def _tap_cache(plan: LayerPlan) -> None:
    config = plan.model.config
    if getattr(config.get_text_config(), "kv_lora_rank", None):
        fix = "Remove it, and serve with `--kv-cache-dtype fp8`."
        raise SettingError("vLLM reads no scales for the cache of latent attention.", fix, key=("kv_cache",))
    # vLLM's own name for the inner part of an attention is `attn`, so it misplaces the scales of one with that name.
    if (
        config.is_encoder_decoder
        or any(".attn." in layer.name for layer in plan.layers)
        or not tap_attention(plan.model)
    ):
        problem = f"np cannot calibrate the KV cache of a `{config.model_type}` model."
        raise SettingError(problem, "Remove it.", key=("kv_cache",))


def _refuse_hopeless_rules(asked: PrecisionMap, obstacles: dict[str, str]) -> None:
    for match in asked.matches:
        if all(name in obstacles and asked.precisions[name] for name in match.matched):
            name = match.matched[0]
            key = (*(("components", match.component) if match.component else ()), "mixed_precision", "by_name")
            fix = "Remove the rule. `graph_quantize` can quantize a tied head, together with the embedding."
            raise SettingError(f"`{name}` stays in float: {obstacles[name]}.", fix, key=(*key, match.pattern))


def _check_layer(layer: LinearLayer, precision: Precision) -> None:
    inputs, size = layer.shape[1], precision.weights.row_multiple
    if inputs % size:
        fitting = [f"`group_size: {each}`" for each in GROUP_SIZES if inputs % each == 0]
        fix = f"Use {' or '.join([*fitting, '`granularity: CHANNEL`'])}, for all layers or under `by_name`."
        key = ("weight", "group_size")
        if precision.name and not precision.weights.has_zero_point:
            fix = "Choose another scheme, or leave the layer in float under `by_name`."
            key = ("mixed_precision", "by_name")
        problem = f"Groups of {size} do not divide the {inputs} inputs of `{layer.name}`."
        raise SettingError(problem, fix, key=key)
    if precision.weights.rows_share_scales and layer.stored.rows.start % size:
        problem = f"`{layer.name}` is joined to the layer before it, whose outputs blocks of {size} do not divide."
        raise SettingError(problem, "Use FP8_DYNAMIC.", key=("scheme",))
    if precision.is_static and layer.block is None:
        problem = f"`{layer.name}` is outside the blocks, where no activation range is calibrated."
        raise SettingError(problem, "Leave it in float, or use a dynamic scheme.", key=("mixed_precision", "by_name"))
