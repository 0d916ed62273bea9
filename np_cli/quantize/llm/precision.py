"""From what a user chose to a layer's full precision. Nothing heavy is imported."""

from dataclasses import dataclass, field

from np_cli.errors import SettingError
from np_cli.formats.format import Granularity
from np_cli.formats.schemes import ActivationMode, Scheme, WeightType
from np_cli.quantize.llm.settings import ActivationSpec, Precision, WeightSpec
from np_cli.quantize.settings import (
    ActivationSettings,
    WeightSettings,
    inherit_activation,
    inherit_weight,
    weight_format,
    weight_range,
)


@dataclass(frozen=True)
class Choices:
    """None is the default, except that a scheme of None is float."""

    scheme: Scheme | None
    weight: WeightSettings = field(default_factory=WeightSettings)
    activation: ActivationSettings = field(default_factory=ActivationSettings)
    signed_scales: bool | None = None

    def over(self, base: "Choices") -> "Choices":
        """These choices, with what they leave open taken from `base`."""
        if self.scheme is None or base.scheme is None:
            return self
        activation = self.activation
        if self.scheme.activations is base.scheme.activations:
            activation = inherit_activation(activation, base.activation)
        signed = base.signed_scales if self.signed_scales is None else self.signed_scales
        return Choices(self.scheme, inherit_weight(self.weight, base.weight), activation, signed)


def scheme_for(dtype: WeightType | None, base: Scheme | None) -> Scheme | None:
    """The scheme of the layers that a rule gives another type of weights."""
    if dtype is None:
        return base
    return None if dtype is WeightType.FLOAT else (base or Scheme.W8_A16).with_weights(dtype)


def precision_of(choices: Choices, *, for_vllm: bool, for_graph: bool = True) -> Precision | None:
    """`for_graph` says that later steps make a graph of the checkpoint, which is then not what gets served."""
    if choices.scheme is None:
        if choices != Choices(None):
            key = "activation" if choices.activation != ActivationSettings() else "weight"
            raise SettingError(f"Layers that stay in float have no `{key}` settings.", "Remove them.", key=(key,))
        return None
    bits = choices.scheme.bits
    weights = weight_format(bits, choices.weight)
    signed = choices.signed_scales
    if signed is None:
        vllm_misreads = weights.group_size is not None and choices.scheme.activations is not ActivationMode.FLOAT
        signed = bits == 4 and not for_vllm and (for_graph or not vllm_misreads)
    spec = WeightSpec(bits, weights.group_size, weight_range(bits, choices.weight), signed)
    return Precision(spec, _activation(choices.scheme, choices.activation))


def _activation(scheme: Scheme, asked: ActivationSettings) -> ActivationSpec | None:
    if scheme.activations is ActivationMode.DYNAMIC:
        return ActivationSpec(asked.granularity or Granularity.TOKEN, dynamic=True)
    dynamic = f"`scheme: W{scheme.bits}-A8_dynamic`"
    if scheme.activations is ActivationMode.FLOAT:
        if asked != ActivationSettings():
            fix = f"Use {dynamic}, or remove the `activation` settings."
            raise SettingError(f"{scheme} does not quantize activations.", fix, key=("activation",))
        return None
    if asked.granularity is Granularity.TOKEN:
        problem = f"{scheme} fixes ranges at calibration, and a TOKEN's range is known only at run time."
        raise SettingError(problem, f"Use {dynamic}, or `granularity: TENSOR`.", key=("activation", "granularity"))
    return ActivationSpec(Granularity.TENSOR, dynamic=False)
