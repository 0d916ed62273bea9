"""Where graphs run under `gpu_device: auto`: on a GPU only if ONNX Runtime has kernels for them there.

Its CUDA provider has MatMulNBits and GatherBlockQuantized, so weights in blocks run on it. It has none of the kernels
that take an activation as unsigned bytes, and no GroupQueryAttention in float32.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from np_cli.formats.precision import Precision
from np_cli.formats.schemes import ActivationMode
from np_cli.machine.devices import CPU
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.quantize.graph.ffn import settings as ffn
from np_cli.quantize.graph.precision import (
    candidate_precision,
    candidates,
    is_blocked,
    resolve_precision,
    rule_precision,
)
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.llm.settings import LlmSettings
from np_cli.runner.routes import Route

# A QuantizeLinear has a CUDA kernel, but only the CPU's provider fuses it and its neighbours into integer arithmetic.
_INT8_OPERATORS = (
    "ConvInteger", "DynamicQuantize", "MatMulInteger", "QAttention", "QGemm", "QLinear", "QuantizeLinear",
)  # fmt: skip


def graph_device(
    asked: str, route: Route, models: Sequence[ModelSource], settings: Sequence[object] = ()
) -> tuple[str, list[str]]:
    """The one device of these models and of what steps with these settings make of them, so that their timings
    compare; and a note, if `auto` has passed over a GPU for their sake."""
    device = route.device(asked)
    if device == CPU or asked.strip().lower() != "auto":
        return device, []
    if route.measures_checkpoints:
        lacking = "a language model's attention in float32"
    elif any(map(_makes_int8, settings)) or any(map(_holds_int8, models)):
        lacking = "INT8 activations"
    else:
        return device, []
    return CPU, [
        f"`auto` is cpu for every graph here, the input model's too: ONNX Runtime has no GPU kernels for {lacking}. "
        f"To use the GPU all the same, name {device}."
    ]


def _makes_int8(settings: object) -> bool:
    match settings:
        case QuantizeSettings():
            rounded = (each for each in _precisions(settings) if each and not is_blocked(each))
            return any(each.scheme.activations is not ActivationMode.FLOAT for each in rounded)
        case LlmSettings():  # its dynamic schemes become MatMulNBits
            return settings.has_static_activations
        case ffn.FfnSettings():
            precisions = (settings.precision, *(rule.precision for rule in settings.rules))
            return ffn.Precision.INT8 in precisions and settings.activations is not False and not settings.list_only
    return False


def _precisions(settings: QuantizeSettings) -> Iterator[Precision | None]:
    if settings.automatic is None:
        yield resolve_precision(settings)
    else:
        yield from (candidate_precision(settings, each.scheme) for each in candidates(settings))
    yield from (rule_precision(settings, rule) for rule in settings.rules)
    for component in settings.components:
        if component.settings:
            yield from _precisions(component.settings)


def _holds_int8(model: ModelSource) -> bool:
    paths = [path for path in (*model.components.values(), model.path) if model_kind(path) is ModelKind.ONNX]
    if not paths:
        return False
    from np_cli.models.onnx.files import load_graph  # only on a machine with a GPU, so other plans stay quick

    graphs = (load_graph(Path(path)).graph for path in dict.fromkeys(paths))
    return any(node.op_type.startswith(_INT8_OPERATORS) for graph in graphs for node in graph.all_nodes())
