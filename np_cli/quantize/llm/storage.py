"""How the layers are laid out in the files. Where transformers and vLLM want different things, the target decides."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from np_cli.formats.format import Granularity
from np_cli.formats.schemes import ActivationMode
from np_cli.models.checkpoint.integers import LayerFormat
from np_cli.quantize.llm.layers import Layer
from np_cli.quantize.llm.settings import Precision
from np_cli.quantize.llm.survey import Survey


@dataclass(frozen=True)
class Storage:
    formats: dict[str, LayerFormat]  # of the quantized layers
    as_opt: bool
    fused_float_experts: bool  # beside integer layers, transformers reads float experts only as they are in memory
    dequantize_on_load: bool  # otherwise it waits for the whole model's first call, which `generate` skips for encoders
    only_vllm_reads: str | None  # what transformers cannot read, if anything
    not_for_vllm: str | None = None  # why vLLM would misread it; config.json then makes vLLM refuse it


def storage_of(survey: Survey, for_vllm: bool) -> Storage:
    formats = {name: _format_of(layer, precision, for_vllm) for name, (layer, precision) in survey.quantized.items()}
    as_opt = any(layer.is_conv1d for layer, _ in survey.quantized.values())
    needs_weights = not as_opt and _initializer_reads_weights(survey, formats)
    if for_vllm:
        experts = {formats.get(layer.name) for layer in survey.layers if layer.is_expert and formats}
        odd_experts = len(experts) > 1 or any(each is None or not each.is_packed for each in experts)
        unreadable = "its routed experts" if odd_experts else "its packed layers" if needs_weights else None
        return Storage(formats, as_opt, False, False, unreadable)

    # Dequantizing on loading uses one format for all layers, and forgets the activations'.
    kinds = set(formats.values())
    is_plain = len(kinds) == 1 and kinds.pop().activations is ActivationMode.FLOAT
    on_load = is_plain and (needs_weights or survey.model.config.is_encoder_decoder)
    if needs_weights and not on_load:
        dense = (layer.name for layer, _ in survey.quantized.values() if not layer.is_expert)
        formats |= {name: replace(formats[name], is_packed=False) for name in dense}
    return Storage(formats, as_opt, bool(formats), on_load, None, survey.unservable or _misread(survey, formats))


def _misread(survey: Survey, formats: dict[str, LayerFormat]) -> str | None:
    """vLLM passes over tensors that it does not expect, and leaves the layers that they were for uninitialized."""
    for layer in survey.layers if formats else ():
        precision = survey.assignment.precisions[layer.name]
        is_stacked = layer.is_expert and not precision  # float experts, beside integer layers
        if is_stacked or (precision and formats[layer.name] != _format_of(layer, precision, for_vllm=True)):
            return f"`{layer.name}` is laid out for transformers, and vLLM expects other tensors."
    return None


def _format_of(layer: Layer, precision: Precision, for_vllm: bool) -> LayerFormat:
    weight, activation = precision.weight, precision.activation
    # vLLM's W8A8 kernels take a byte a weight, and its others take words. transformers reads experts only as words.
    in_bytes = weight.bits == 8 and activation and not weight.group_size and (for_vllm or not layer.is_expert)
    return LayerFormat(
        weight.bits,
        Granularity.GROUP if weight.group_size else Granularity.CHANNEL,
        weight.group_size,
        precision.scheme.activations,
        activation.granularity if activation else None,
        is_packed=not in_bytes,
    )


def _initializer_reads_weights(survey: Survey, formats: dict[str, LayerFormat]) -> bool:
    """transformers runs a model's initializer on loading. T5's asks for each `weight`, and packed layers have none."""
    model = survey.model
    packed = {
        model.get_submodule(name)
        for name, (layer, _) in survey.quantized.items()
        if formats[name].is_packed and not layer.is_expert
    }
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
