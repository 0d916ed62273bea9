"""What ONNX Runtime cannot run on a GPU.

Its CUDA provider has MatMulNBits and GatherBlockQuantized, so weights in blocks run on it. It has none of the kernels
that take an activation as unsigned bytes, and no GroupQueryAttention in float32.
"""

from collections.abc import Sequence
from pathlib import Path

from np_cli.formats.schemes import ActivationMode
from np_cli.models.onnx.files import load_graph
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.quantize.graph.ffn import settings as ffn
from np_cli.quantize.graph.precision import is_blocked, possible_precisions
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.llm.settings import LlmSettings

# A QuantizeLinear has a CUDA kernel, but only the CPU's provider fuses it and its neighbours into integer arithmetic.
_INT8_OPERATORS = (
    "ConvInteger", "DynamicQuantize", "MatMulInteger", "QAttention", "QGemm", "QLinear", "QuantizeLinear",
)  # fmt: skip


def has_int8_activations(models: Sequence[ModelSource], settings: Sequence[object]) -> bool:
    """Whether these models have them, or steps with these settings give them some."""
    return any(map(_makes_int8, settings)) or any(map(_holds_int8, models))


def _makes_int8(settings: object) -> bool:
    match settings:
        case QuantizeSettings():
            rounded = (each for each in possible_precisions(settings) if each and not is_blocked(each))
            return any(each.scheme.activations is not ActivationMode.FLOAT for each in rounded)
        case LlmSettings():  # its dynamic schemes become MatMulNBits
            return settings.has_static_activations
        case ffn.FfnSettings():
            precisions = (settings.precision, *(rule.precision for rule in settings.rules))
            return ffn.FfnPrecision.INT8 in precisions and settings.activations is not False and not settings.list_only
    return False


def _holds_int8(model: ModelSource) -> bool:
    paths = [path for path in (*model.components.values(), model.path) if model_kind(path) is ModelKind.ONNX]
    graphs = (load_graph(Path(path)).graph for path in dict.fromkeys(paths))
    return any(node.op_type.startswith(_INT8_OPERATORS) for graph in graphs for node in graph.all_nodes())
