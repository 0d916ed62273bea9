"""From settings to a full precision, refusing what no kernel runs. Nothing heavy is imported."""

import re
from dataclasses import dataclass, replace

from np_cli.engines.graph.quantize.settings import (
    XNNPACK,
    ActivationSettings,
    Candidate,
    Operator,
    Override,
    QuantizeSettings,
    Rule,
    RuleKind,
    WeightSettings,
)
from np_cli.errors import SettingError
from np_cli.numerics.schemes import (
    GROUP_SIZES,
    ActivationGranularity,
    ActivationMode,
    CalibrationMethod,
    RangeMethod,
    Scheme,
    WeightGranularity,
    WeightType,
)
from np_cli.runtimes.instruction_set import DEFAULT_INSTRUCTION_SET

# A transformer's largest activations carry meaning and must not be clipped; a convolution's are a thin tail.
LINEAR_RANGE = RangeMethod(CalibrationMethod.MINMAX)
CONVOLUTION_RANGE = RangeMethod(CalibrationMethod.HISTOGRAM)

_MORE_FAITHFUL = {
    Scheme.W8_A8: Scheme.W8_A8_DYNAMIC,
    Scheme.W8_A8_DYNAMIC: Scheme.W8_A16,
    Scheme.W4_A8_DYNAMIC: Scheme.W8_A8_DYNAMIC,
    Scheme.W4_A16: Scheme.W8_A16,
    Scheme.W8_A16: None,
}


@dataclass(frozen=True)
class Precision:
    scheme: Scheme
    weight_granularity: WeightGranularity
    group_size: int | None  # with GROUP alone
    weight_range: RangeMethod
    activation_granularity: ActivationGranularity | None  # None when they stay in float, or there is no choice
    activation_range: RangeMethod | None  # None unless static ranges were given a method

    @property
    def is_static(self) -> bool:
        return self.scheme.activations is ActivationMode.STATIC

    def __str__(self) -> str:
        by_token = self.activation_granularity is ActivationGranularity.TOKEN and not is_blocked(self)
        return f"{self.scheme} by token" if by_token else self.scheme.value

    def static_range(self, operator: Operator) -> RangeMethod:
        return self.activation_range or (LINEAR_RANGE if operator is Operator.LINEAR else CONVOLUTION_RANGE)


def is_blocked(precision: Precision) -> bool:
    """Whether its weights need the runtime's block kernels."""
    return precision.group_size is not None or precision.scheme.bits == 4


def resolve_precision(settings: QuantizeSettings, override: Override | None = None) -> Precision:
    """The precision of the modules that an override reaches, or of all the others."""
    scheme, weight, activation = _merged(settings, override)
    if settings.target == XNNPACK:
        return _resolve_for_xnnpack(scheme, weight, activation)
    precision = _resolve(scheme, weight, activation)
    if settings.portable and is_blocked(precision) and precision.scheme.activations is ActivationMode.DYNAMIC:
        raise SettingError(
            f"Standard ONNX has no kernel for {precision.scheme} with {precision.weight_granularity} weights.",
            f"The nearest portable scheme is W{precision.scheme.bits}-A16; or set `portable: false`.",
            key=() if override else ("portable",),
        )
    return precision


def rule_precision(settings: QuantizeSettings, rule: Rule) -> Precision | None:
    """What a rule gives the modules that it reaches; None is float."""
    override = rule.override
    if override is not None and override.weight.dtype is not WeightType.FLOAT:
        return resolve_precision(settings, override)
    if override not in (None, Override(WeightSettings(WeightType.FLOAT))):
        raise SettingError("A module left in float has no other settings.", "Keep `dtype` alone, or write `null`.")
    return None


def rule_key(rule: Rule) -> tuple[str, ...]:
    return ("mixed_precision", rule.kind.value, rule.pattern)


def check_settings(settings: QuantizeSettings) -> list[SettingError]:
    """Everything wrong with the settings that can be known without the model."""
    try:
        resolve_precision(settings)
    except SettingError as error:
        return [error]  # the rules inherit from these, and would repeat the error
    errors = _check_automatic(settings) + (_only_for_onnx(settings) if settings.target == XNNPACK else [])
    for rule in settings.rules:
        try:
            if rule.kind is RuleKind.BY_NAME:
                re.compile(rule.pattern)
            rule_precision(settings, rule)
        except re.error as error:
            problem = f"`{rule.pattern}` is not a regular expression: {error}."
            errors.append(
                SettingError(problem, "Write `.*` for any text, and `\\[` for a bracket.", key=rule_key(rule))
            )
        except SettingError as error:
            errors.append(SettingError(error.problem, error.fix, key=rule_key(rule) + error.key))
    return errors


def needs_calibration(settings: QuantizeSettings) -> bool:
    return settings.scheme.activations is ActivationMode.STATIC or settings.automatic is not None


def candidates(settings: QuantizeSettings) -> tuple[Candidate, ...]:
    """Those of automatic mixed precision. By default a tenth of the modules get the next more faithful scheme."""
    assert settings.automatic is not None
    if settings.automatic.candidates:
        return settings.automatic.candidates
    if settings.automatic.budget:
        return Candidate(settings.scheme), Candidate(_more_faithful(settings.scheme, settings.target))
    return Candidate(settings.scheme, 0.9), Candidate(_more_faithful(settings.scheme, settings.target), 0.1)


def candidate_precision(settings: QuantizeSettings, scheme: Scheme | None) -> Precision | None:
    """The step's weight and activation settings were chosen for its own scheme. Another keeps its defaults,
    but for the weights' where it can honour them."""
    if scheme is None:
        return None
    if scheme is settings.scheme:
        return resolve_precision(settings)
    other = replace(settings, scheme=scheme, activation=ActivationSettings())
    fits = scheme.bits == settings.scheme.bits and not (scheme is Scheme.W8_A8 and is_grouped(settings.weight))
    return resolve_precision(other if fits else replace(other, weight=WeightSettings()))


def describe_defaults(scheme: Scheme, target: str = QuantizeSettings.target) -> dict[tuple[str, ...], str]:
    """What `default` means for each setting under a scheme."""
    precision = resolve_precision(QuantizeSettings(scheme))
    activation_method = {
        ActivationMode.STATIC: f"{LINEAR_RANGE} for linear layers, {CONVOLUTION_RANGE} for convolutions",
        ActivationMode.DYNAMIC: "MINMAX, at run time",
        ActivationMode.FLOAT: "unused",
    }[scheme.activations]
    by_token = target == XNNPACK and scheme.activations is ActivationMode.DYNAMIC
    granularity = str(ActivationGranularity.TOKEN if by_token else precision.activation_granularity or "unused")
    if scheme is Scheme.W8_A8_DYNAMIC and not by_token:
        granularity += ", or TOKEN for a language model"
    percentile = f"{RangeMethod.percentile:g}, with PERCENTILE"
    return {
        ("weight", "granularity"): precision.weight_granularity.value,
        ("weight", "group_size"): f"{GROUP_SIZES[0]}, with GROUP",
        ("weight", "calibration_method"): str(precision.weight_range),
        ("weight", "percentile"): percentile,
        ("activation", "granularity"): granularity,
        ("activation", "calibration_method"): activation_method,
        ("activation", "percentile"): percentile,
        ("automatic_mixed_precision", "candidates"): f"{scheme} 0.9, {_more_faithful(scheme, target) or 'FLOAT'} 0.1",
        ("instruction_set",): f"{DEFAULT_INSTRUCTION_SET}, which is right on every processor",
    }


def _check_automatic(settings: QuantizeSettings) -> list[SettingError]:
    if settings.automatic is None:
        return []
    listed, key = candidates(settings), ("automatic_mixed_precision", "candidates")
    ratios = [candidate.ratio for candidate in listed if candidate.ratio is not None]
    schemes = [candidate.scheme for candidate in listed]
    if settings.automatic.budget and ratios:
        return [SettingError("A `budget` chooses the ratios itself.", "Remove each `ratio`, or `budget`.", key=key)]
    if not settings.automatic.budget and len(ratios) < len(listed):
        return [SettingError("A candidate has no `ratio`.", "Give each one a ratio, or write a `budget`.", key=key)]
    if ratios and (min(ratios) < 0 or abs(sum(ratios) - 1) > 0.011):  # thirds may be written as 0.33
        problem = f"The ratios are {', '.join(f'{ratio:g}' for ratio in ratios)}."
        return [SettingError(problem, "Write shares from 0 to 1 that sum to 1.", key=key)]
    if len(set(schemes)) < len(schemes):
        return [SettingError("A scheme is a candidate twice.", "List each once.", key=key)]
    if settings.scheme not in schemes and (settings.weight, settings.activation) != (
        WeightSettings(),
        ActivationSettings(),
    ):
        problem = f"`weight` and `activation` are the settings of {settings.scheme}, which is not a candidate."
        return [SettingError(problem, "Make the step's `scheme` one of the candidates.", key=key)]
    try:
        for scheme in schemes:
            candidate_precision(settings, scheme)
    except SettingError as error:
        return [SettingError(error.problem, error.fix, key=key)]
    return []


def _resolve(scheme: Scheme, weight: WeightSettings, activation: ActivationSettings) -> Precision:
    granularity = _weight_granularity(scheme, weight)
    grouped = granularity is WeightGranularity.GROUP
    # With 16 levels, clipping the largest weights a little buys finer steps for the rest; with 256 it buys nothing.
    weight_default = CalibrationMethod.HISTOGRAM if scheme.bits == 4 else CalibrationMethod.MINMAX
    return Precision(
        scheme,
        granularity,
        (weight.group_size or GROUP_SIZES[0]) if grouped else None,
        _range_method(weight, "weight") or RangeMethod(weight_default),
        _activation_granularity(scheme, activation, in_blocks=grouped or scheme.bits == 4),
        _activation_range(scheme, activation),
    )


def _more_faithful(scheme: Scheme, target: str) -> Scheme | None:
    better = _MORE_FAITHFUL[scheme]
    return None if target == XNNPACK and better is Scheme.W8_A16 else better


def _resolve_for_xnnpack(scheme: Scheme, weight: WeightSettings, activation: ActivationSettings) -> Precision:
    if scheme.activations is ActivationMode.FLOAT:
        fix = f"The nearest that runs is W{scheme.bits}-A8_dynamic; or set `target: onnxruntime`."
        raise SettingError(f"XNNPACK has no kernel for {scheme}.", fix, key=("scheme",))
    if scheme.bits == 8 and is_grouped(weight):
        raise SettingError(
            "XNNPACK has no kernel for GROUP weights of 8 bits.",
            "The nearest that runs is `granularity: CHANNEL`; or keep GROUP under `scheme: W4-A8_dynamic`.",
            key=("weight", "granularity" if weight.granularity else "group_size"),
        )
    if scheme.activations is ActivationMode.STATIC:
        return _resolve(scheme, weight, activation)
    if activation.granularity is ActivationGranularity.TENSOR:
        problem = f"XNNPACK has no kernel for TENSOR activations under {scheme}: it finds a range for each token."
        raise SettingError(problem, "The nearest that runs is `granularity: TOKEN`.", key=("activation", "granularity"))
    return replace(_resolve(scheme, weight, activation), activation_granularity=None)


def _only_for_onnx(settings: QuantizeSettings) -> list[SettingError]:
    errors = []
    if settings.portable:
        problem = "`portable` chooses among ONNX operators, and the target xnnpack gives a .pte."
        errors.append(SettingError(problem, "Remove it, or set `target: onnxruntime`.", key=("portable",)))
    if settings.instruction_set:
        problem = "`instruction_set` has no meaning for XNNPACK: one .pte is right on every processor."
        errors.append(SettingError(problem, "Remove it.", key=("instruction_set",)))
    return errors


def _weight_granularity(scheme: Scheme, weight: WeightSettings) -> WeightGranularity:
    grouped_by_default = weight.group_size is not None or scheme.bits == 4
    granularity = weight.granularity or (WeightGranularity.GROUP if grouped_by_default else WeightGranularity.CHANNEL)
    if weight.group_size is not None and granularity is not WeightGranularity.GROUP:
        raise SettingError(
            f"`group_size` has no meaning with {granularity} weights.",
            "Set `granularity: GROUP`, or remove `group_size`.",
            key=("weight", "group_size"),
        )
    if weight.group_size not in (None, *GROUP_SIZES):
        raise SettingError(
            f"No kernel runs groups of {weight.group_size}.",
            f"Use one of {', '.join(map(str, GROUP_SIZES))}.",
            key=("weight", "group_size"),
        )
    if granularity is WeightGranularity.GROUP and scheme.activations is ActivationMode.STATIC:
        raise SettingError(
            f"No kernel runs GROUP weights with the fixed ranges of {scheme}.",
            "The nearest that runs is `granularity: CHANNEL`; or keep GROUP under `scheme: W8-A8_dynamic`.",
            key=("weight", "granularity" if weight.granularity else "group_size"),
        )
    return granularity


def _activation_granularity(
    scheme: Scheme, activation: ActivationSettings, *, in_blocks: bool
) -> ActivationGranularity | None:
    asked, key = activation.granularity, ("activation", "granularity")
    if scheme.activations is ActivationMode.FLOAT:
        if activation != ActivationSettings():
            fix = f"Remove the `activation` settings, or use `scheme: W{scheme.bits}-A8_dynamic`."
            raise SettingError(f"{scheme} leaves activations in float.", fix, key=("activation",))
        return None
    if asked is ActivationGranularity.TOKEN and scheme.activations is ActivationMode.STATIC:
        raise SettingError(
            f"No kernel runs TOKEN activations under {scheme}: a token's range is known only at run time.",
            "The nearest that runs is `granularity: TENSOR`; or keep TOKEN under `scheme: W8-A8_dynamic`.",
            key=key,
        )
    if asked is ActivationGranularity.TENSOR and in_blocks:
        raise SettingError(
            f"No kernel runs TENSOR activations with {'INT4' if scheme.bits == 4 else 'GROUP'} weights.",
            "The nearest that runs is `granularity: TOKEN`.",
            key=key,
        )
    return asked or (ActivationGranularity.TOKEN if in_blocks else ActivationGranularity.TENSOR)


def _activation_range(scheme: Scheme, activation: ActivationSettings) -> RangeMethod | None:
    asked = _range_method(activation, "activation")
    if scheme.activations is ActivationMode.STATIC:
        return asked
    if asked is not None and asked.method is not CalibrationMethod.MINMAX:
        raise SettingError(
            f"No kernel runs {asked.method} activations under {scheme}: it takes each input's own extremes.",
            f"The nearest that runs is `calibration_method: MINMAX`; or keep {asked.method} under `scheme: W8-A8`.",
            key=("activation", "calibration_method" if activation.calibration_method else "percentile"),
        )
    return None


def _range_method(settings: WeightSettings | ActivationSettings, section: str) -> RangeMethod | None:
    method, percentile, key = settings.calibration_method, settings.percentile, (section, "percentile")
    if percentile is None:
        return None if method is None else RangeMethod(method)
    if method not in (None, CalibrationMethod.PERCENTILE):
        fix = "Set `calibration_method: PERCENTILE`, or remove `percentile`."
        raise SettingError(f"`percentile` has no meaning with {method}.", fix, key=key)
    if not 50 < percentile <= 100:
        fix = "Write a number above 50 and up to 100, such as 99.99."
        raise SettingError(f"A percentile of {percentile:g} would clip most values.", fix, key=key)
    return RangeMethod(CalibrationMethod.PERCENTILE, percentile)


def _merged(settings: QuantizeSettings, override: Override | None) -> tuple[Scheme, WeightSettings, ActivationSettings]:
    if override is None:
        return settings.scheme, settings.weight, settings.activation
    scheme = settings.scheme.with_weights(override.weight.dtype) if override.weight.dtype else settings.scheme
    weight = inherit_weight(override.weight, settings.weight)
    # The step's activation settings were chosen for its own kernel; another kernel starts from its defaults.
    same_kernel = scheme is settings.scheme and is_grouped(weight) == is_grouped(settings.weight)
    inherited = settings.activation if same_kernel else ActivationSettings()
    return scheme, weight, inherit_activation(override.activation, inherited)


def is_grouped(weight: WeightSettings) -> bool:
    return weight.granularity is WeightGranularity.GROUP or weight.group_size is not None


def inherit_weight(own: WeightSettings, base: WeightSettings) -> WeightSettings:
    if own.granularity in (None, base.granularity) and own.group_size is None:
        own = replace(own, granularity=base.granularity, group_size=base.group_size)
    if own.calibration_method in (None, base.calibration_method) and own.percentile is None:
        own = replace(own, calibration_method=base.calibration_method, percentile=base.percentile)
    return own


def inherit_activation(own: ActivationSettings, base: ActivationSettings) -> ActivationSettings:
    if own.calibration_method in (None, base.calibration_method) and own.percentile is None:
        own = replace(own, calibration_method=base.calibration_method, percentile=base.percentile)
    return replace(own, granularity=own.granularity or base.granularity)
