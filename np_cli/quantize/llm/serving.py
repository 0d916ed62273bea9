"""What vLLM needs of a mix of precisions. It loads some wrong mixes without a word, so they are refused here."""

from collections.abc import Mapping, Sequence

from np_cli.errors import SettingError
from np_cli.formats.format import Granularity
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.quantize.llm.layers import Layer
from np_cli.quantize.llm.settings import Precision

_RULES = ("mixed_precision", "by_name")


def check_for_vllm(
    layers: Sequence[Layer], precisions: Mapping[str, Precision | None], hidden_size: int, tensor_parallel: int
) -> None:
    by_name = {layer.stored.name: layer for layer in layers}  # vLLM goes by the names in the files
    fusions = fused_layers(by_name)
    for names in fusions:
        require_alike([by_name[name] for name in names], precisions, "vLLM joins them into one layer")
    fused = {name for names in fusions for name in names}
    for layer in layers:
        if precision := precisions[layer.name]:
            _check_kernel(layer, precision)
            # A layer that writes the residual stream is split by its inputs.
            if layer.shape[0] == hidden_size and layer.stored.name not in fused:
                _check_shards(layer, precision, tensor_parallel)


def require_alike(layers: Sequence[Layer], precisions: Mapping[str, Precision | None], reason: str) -> None:
    def described(layer: Layer) -> str:
        return str(precisions[layer.name] or "float")

    def stored_form(layer: Layer) -> object:
        chosen = precisions[layer.name]
        return chosen and (chosen.weight.bits, chosen.weight.group_size, chosen.activation)

    for other in layers[1:]:
        if stored_form(other) != stored_form(layers[0]):
            problem = f"`{layers[0].name}` ({described(layers[0])}) and `{other.name}` ({described(other)}) differ, "
            raise SettingError(f"{problem}but {reason}.", "Write the rule so that it matches them all.", key=_RULES)


def _check_kernel(layer: Layer, precision: Precision) -> None:
    weight, activation = precision.weight, precision.activation
    if activation is None:
        return
    if activation.dynamic and activation.granularity is Granularity.TENSOR:
        problem = "vLLM finds dynamic activation ranges for each token, never for a whole tensor."
        raise SettingError(problem, "Use `granularity: TOKEN`.", key=("activation", "granularity"))
    if not activation.dynamic and weight.group_size:
        problem = "vLLM has no kernel for static activations with weights in groups."
        raise SettingError(problem, "Use `granularity: CHANNEL`.", key=("weight", "granularity"))
    if layer.is_expert and (weight.bits != 8 or weight.group_size or not activation.dynamic):
        problem = f"vLLM cannot run routed experts such as `{layer.name}` as {precision}."
        raise SettingError(problem, "Use W4-A16, W8-A16, or W8-A8_dynamic by channel.", key=("scheme",))
    if weight.signed_scales and weight.group_size:
        problem = "vLLM's Marlin kernel reads group scales as unsigned when activations are integers."
        raise SettingError(problem, "Use `signed_scales: false`.", key=("weight", "signed_scales"))


def _check_shards(layer: Layer, precision: Precision, tensor_parallel: int) -> None:
    inputs, size = layer.shape[1], precision.weight.group_size
    if size and inputs % (size * tensor_parallel):
        problem = (
            f"On {tensor_parallel} GPUs each holds {inputs / tensor_parallel:g} of the inputs of `{layer.name}`, "
            f"which groups of {size} do not divide."
        )
        fix = "Use a smaller `group_size`, `granularity: CHANNEL`, or fewer GPUs."
        raise SettingError(problem, fix, key=("weight", "group_size"))
