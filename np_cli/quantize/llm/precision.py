"""Resolves a scheme and its `weight` and `activation` settings to a Precision. Nothing heavy is imported."""

from dataclasses import dataclass, field, replace

from np_cli.errors import SettingError
from np_cli.formats.format import Granularity, ScaleType
from np_cli.formats.integers import int8_activations
from np_cli.formats.precision import Precision
from np_cli.formats.presets import FLOAT_PRESETS, INTEGER_PRESETS
from np_cli.formats.schemes import MINMAX, ActivationMode, Scheme, WeightType
from np_cli.formats.zero_points import ZeroPointFormat
from np_cli.quantize.settings import (
    ActivationSettings,
    WeightSettings,
    inherit_activation,
    inherit_weight,
    range_method,
    weight_format,
    weight_range,
)


@dataclass(frozen=True)
class Choices:
    """What the user stated. A scheme of None means float, and any other None means the default."""

    scheme: Scheme | Precision | None  # a Precision is a target's own scheme
    weight: WeightSettings = field(default_factory=WeightSettings)
    activation: ActivationSettings = field(default_factory=ActivationSettings)
    signed_scales: bool | None = None

    def over(self, base: "Choices") -> "Choices":
        """These choices, with what they leave open taken from `base`."""
        if self.scheme is None or base.scheme is None:
            return self
        if self.scheme != base.scheme and self.scheme in FLOAT_PRESETS:  # the step's groups and ranges do not suit it
            return self
        activation = self.activation
        if _activation_mode(self.scheme) is _activation_mode(base.scheme):
            activation = inherit_activation(activation, base.activation)
        signed = base.signed_scales if self.signed_scales is None else self.signed_scales
        return Choices(self.scheme, inherit_weight(self.weight, base.weight), activation, signed)


def scheme_name(scheme: Scheme | Precision) -> str:
    return str(scheme.name if isinstance(scheme, Precision) else scheme)


def scheme_for(dtype: WeightType | None, base: Scheme | Precision | None) -> Scheme | Precision | None:
    """The scheme of the layers that a rule gives another type of weights."""
    if dtype is None:
        return base
    if dtype is WeightType.FLOAT:
        return None
    if isinstance(base, Precision) and base in INTEGER_PRESETS:
        return base if base.scheme.with_weights(dtype) is base.scheme else base.scheme.with_weights(dtype)
    return (base if isinstance(base, Scheme) else Scheme.W8_A16).with_weights(dtype)


def precision_of(choices: Choices, *, signed_scales: bool = True, for_graph: bool = True) -> Precision | None:
    """None for float. `signed_scales` is the target's default, and `for_graph` says that graph steps follow."""
    scheme = choices.scheme
    if scheme is None:
        if choices != Choices(None):
            key = "activation" if choices.activation != ActivationSettings() else "weight"
            raise SettingError(f"Layers that stay in float have no `{key}` settings.", "Remove them.", key=(key,))
        return None
    if isinstance(scheme, Precision):
        if scheme not in INTEGER_PRESETS:
            return _own_scheme(scheme, choices)
        defaults = WeightSettings(granularity=scheme.weights.granularity, group_size=scheme.weights.group_size)
        plain = replace(choices, scheme=scheme.scheme, weight=inherit_weight(choices.weight, defaults))
        precision = precision_of(plain, signed_scales=signed_scales, for_graph=for_graph)
        assert precision is not None
        return _with_zero_points(scheme, precision, choices) if scheme.weights.has_zero_point else precision
    weights, signed = weight_format(scheme.bits, choices.weight), choices.signed_scales
    if signed is None:
        # Marlin's GPU kernel reads group scales as unsigned when activations are integers.
        may_be_misread = weights.group_size is not None and scheme.activations is not ActivationMode.FLOAT
        signed = signed_scales and scheme.bits == 4 and (for_graph or not may_be_misread)
    weights = replace(weights, scale_type=ScaleType.MODEL, signed_scales=signed)
    method, is_static = weight_range(scheme.bits, choices.weight), scheme.activations is ActivationMode.STATIC
    granularity = _activation_granularity(scheme, choices.activation)
    activations = int8_activations(granularity, is_static=is_static) if granularity else None
    return Precision(weights, activations, is_static, method)


def fits_graphs(precision: Precision) -> bool:
    return precision.name not in {each.name for each in FLOAT_PRESETS} and not precision.weights.has_zero_point


def _with_zero_points(scheme: Precision, symmetric: Precision, choices: Choices) -> Precision:
    if choices.signed_scales:
        problem = f"{scheme.name} has zero points in place of signed scales."
        raise SettingError(problem, "Remove `signed_scales`.", key=("weight", "signed_scales"))
    own = symmetric.weights
    weights = ZeroPointFormat(own.element, own.granularity, own.group_size, own.scale_type)
    return replace(symmetric, weights=weights, name=scheme.name)


def _own_scheme(scheme: Precision, choices: Choices) -> Precision:
    """A target's own scheme fixes the formats, and leaves open how scales are chosen."""
    inputs = scheme.activations
    fixed = {  # each key's stated value, and the scheme's own
        ("weight", "granularity"): (choices.weight.granularity, scheme.weights.granularity),
        ("weight", "group_size"): (choices.weight.group_size, scheme.weights.group_size),
        ("weight", "signed_scales"): (choices.signed_scales, scheme.weights.signed_scales),
        ("activation", "granularity"): (choices.activation.granularity, inputs and inputs.granularity),
        ("activation", "calibration_method"): (choices.activation.calibration_method, inputs and "MINMAX"),
    }
    if scheme.weights.rows_share_scales:
        fixed["weight", "calibration_method"] = choices.weight.calibration_method, MINMAX.method
    for key, (asked, own) in fixed.items():
        if asked not in (None, own):
            raise SettingError(f"The scheme {scheme.name} fixes `{key[1]}`.", "Remove it.", key=key)
    return replace(scheme, weight_range=range_method(choices.weight, "weight") or scheme.weight_range)


def _activation_mode(scheme: Scheme | Precision) -> ActivationMode:
    return scheme.activation_mode if isinstance(scheme, Precision) else scheme.activations


def _activation_granularity(scheme: Scheme, asked: ActivationSettings) -> Granularity | None:
    if scheme.activations is ActivationMode.DYNAMIC:
        return asked.granularity or Granularity.TOKEN
    dynamic = f"`scheme: W{scheme.bits}-A8_dynamic`"
    if scheme.activations is ActivationMode.FLOAT:
        if asked != ActivationSettings():
            fix = f"Use {dynamic}, or remove the `activation` settings."
            raise SettingError(f"{scheme} does not quantize activations.", fix, key=("activation",))
        return None
    if asked.granularity is Granularity.TOKEN:
        problem = f"{scheme} fixes ranges at calibration, and a TOKEN's range is known only at run time."
        raise SettingError(problem, f"Use {dynamic}, or `granularity: TENSOR`.", key=("activation", "granularity"))
    return Granularity.TENSOR
