"""From settings to a full precision, refusing what no kernel runs. Nothing heavy is imported."""

from collections.abc import Iterator
from dataclasses import replace

from np_cli.errors import SettingError
from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import UINT8
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import (
    GROUP_SIZES,
    MINMAX,
    ActivationMode,
    CalibrationMethod,
    RangeMethod,
    Scheme,
    WeightType,
)
from np_cli.machine.instruction_set import DEFAULT_INSTRUCTION_SET
from np_cli.models.operators import Operator
from np_cli.quantize.graph.settings import Candidate, KernelSupport, Override, QuantizeSettings, Rule, RuleKind
from np_cli.quantize.names import check_pattern
from np_cli.quantize.settings import (
    ActivationSettings,
    WeightSettings,
    inherit_activation,
    inherit_weight,
    is_grouped,
    range_method,
    weight_format,
    weight_range,
)

# A transformer's largest activations carry meaning and must not be clipped; a convolution's are a thin tail.
LINEAR_RANGE = MINMAX
CONVOLUTION_RANGE = RangeMethod(CalibrationMethod.HISTOGRAM)

_MORE_FAITHFUL = {
    Scheme.W8_A8: Scheme.W8_A8_DYNAMIC,
    Scheme.W8_A8_DYNAMIC: Scheme.W8_A16,
    Scheme.W4_A8_DYNAMIC: Scheme.W8_A8_DYNAMIC,
    Scheme.W4_A16: Scheme.W8_A16,
    Scheme.W8_A16: None,
}


def static_range(precision: Precision, operator: Operator) -> RangeMethod:
    return precision.activation_range or (LINEAR_RANGE if operator is Operator.LINEAR else CONVOLUTION_RANGE)


def is_blocked(precision: Precision) -> bool:
    """Whether its weights need the runtime's block kernels."""
    return precision.weights.group_size is not None or precision.weights.bits == 4


def is_per_token(precision: Precision) -> bool:
    return precision.activations is not None and precision.activations.granularity is Granularity.TOKEN


def dynamic(precision: Precision, granularity: Granularity) -> Precision:
    """The same weights, with activation ranges that are found at run time."""
    return replace(precision, activations=_activations(granularity), is_static=False, activation_range=None)


def weight_only(precision: Precision) -> Precision:
    return replace(precision, activations=None, is_static=False, activation_range=None)


def precision_name(precision: Precision | None, kernels: KernelSupport) -> str:
    """The scheme, and `by token` where that is a choice."""
    if precision is None:
        return "float"
    was_chosen = is_per_token(precision) and kernels.dynamic_tensor_ranges and not is_blocked(precision)
    return f"{precision.scheme} by token" if was_chosen else precision.scheme.value


def resolve_precision(settings: QuantizeSettings, override: Override | None = None) -> Precision:
    """The precision of the modules that an override reaches, or of all the others."""
    scheme, weight, activation = _merged(settings, override)
    _require_kernel(settings.kernels, scheme, weight, activation)
    weights = weight_format(scheme.bits, weight)
    per_token = weights.group_size is not None or scheme.bits == 4 or not settings.kernels.dynamic_tensor_ranges
    precision = Precision(
        weights,
        _activation_format(scheme, activation, per_token=per_token and scheme.activations is ActivationMode.DYNAMIC),
        scheme.activations is ActivationMode.STATIC,
        weight_range(scheme.bits, weight),
        _activation_range(scheme, activation),
    )
    if settings.portable and is_blocked(precision) and precision.activation_mode is ActivationMode.DYNAMIC:
        raise SettingError(
            f"Standard ONNX has no kernel for {precision.scheme} with {weights.granularity} weights.",
            f"The nearest portable scheme is W{precision.weights.bits}-A16; or set `portable: false`.",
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


def possible_precisions(settings: QuantizeSettings) -> Iterator[Precision | None]:
    """Every precision that these settings may give a layer."""
    if settings.automatic is None:
        yield resolve_precision(settings)
    else:
        yield from (candidate_precision(settings, each.scheme) for each in candidates(settings))
    yield from (rule_precision(settings, rule) for rule in settings.rules)
    for component in settings.components:
        if component.settings:
            yield from possible_precisions(component.settings)


def rule_key(rule: Rule) -> tuple[str, ...]:
    return ("mixed_precision", rule.kind.value, rule.pattern)


def check_settings(settings: QuantizeSettings) -> list[SettingError]:
    """Everything wrong with the settings that can be known without the model."""
    try:
        resolve_precision(settings)
    except SettingError as error:
        return [error]  # the rules inherit from these, and would repeat the error
    errors = _check_automatic(settings)
    errors += [
        SettingError(why, "Remove it.", key=(key,))
        for key, why in settings.kernels.meaningless
        if getattr(settings, key)
    ]
    for rule in settings.rules:
        try:
            if rule.kind is RuleKind.BY_NAME:
                check_pattern(rule.pattern, ())
            rule_precision(settings, rule)
        except SettingError as error:
            errors.append(SettingError(error.problem, error.fix, key=rule_key(rule) + error.key))
    return errors


def needs_calibration(settings: QuantizeSettings) -> bool:
    return settings.scheme.activations is ActivationMode.STATIC or settings.automatic is not None


def candidates(settings: QuantizeSettings) -> tuple[Candidate, ...]:
    """The search's candidates. By default, a tenth of the modules get the next more faithful scheme."""
    assert settings.automatic is not None
    if settings.automatic.candidates:
        return settings.automatic.candidates
    if settings.automatic.budget:
        return Candidate(settings.scheme), Candidate(_more_faithful(settings.scheme, settings.kernels))
    return Candidate(settings.scheme, 0.9), Candidate(_more_faithful(settings.scheme, settings.kernels), 0.1)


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


def describe_defaults(scheme: Scheme, kernels: KernelSupport) -> dict[tuple[str, ...], str]:
    """What `default` means for each setting under a scheme."""
    precision = resolve_precision(QuantizeSettings(scheme))
    activation_method = {
        ActivationMode.STATIC: f"{LINEAR_RANGE} for linear layers, {CONVOLUTION_RANGE} for convolutions",
        ActivationMode.DYNAMIC: "MINMAX, at run time",
        ActivationMode.FLOAT: "unused",
    }[scheme.activations]
    per_token = scheme.activations is ActivationMode.DYNAMIC and not kernels.dynamic_tensor_ranges
    activations = _activations(Granularity.TOKEN) if per_token else precision.activations
    granularity = str(activations.granularity) if activations else "unused"
    if scheme is Scheme.W8_A8_DYNAMIC and not per_token:
        granularity += ", or TOKEN for a language model"
    percentile = f"{RangeMethod.percentile:g}, with PERCENTILE"
    return {
        ("weight", "granularity"): precision.weights.granularity.value,
        ("weight", "group_size"): f"{GROUP_SIZES[0]}, with GROUP",
        ("weight", "calibration_method"): str(precision.weight_range),
        ("weight", "percentile"): percentile,
        ("activation", "granularity"): granularity,
        ("activation", "calibration_method"): activation_method,
        ("activation", "percentile"): percentile,
        ("automatic_mixed_precision", "candidates"): f"{scheme} 0.9, {_more_faithful(scheme, kernels) or 'FLOAT'} 0.1",
        ("instruction_set",): f"{DEFAULT_INSTRUCTION_SET}, which is right on every processor",
        **(
            {}
            if "float_type" in dict(kernels.meaningless)
            else {("float_type",): "BF16 if it is faster and loses little"}
        ),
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


def _more_faithful(scheme: Scheme, kernels: KernelSupport) -> Scheme | None:
    return better if (better := _MORE_FAITHFUL[scheme]) in kernels.schemes else None


def _require_kernel(
    kernels: KernelSupport, scheme: Scheme, weight: WeightSettings, activation: ActivationSettings
) -> None:
    group_key = ("weight", "granularity" if weight.granularity else "group_size")
    if scheme not in kernels.schemes:
        nearest = next(each for each in reversed(kernels.schemes) if each.bits == scheme.bits)
        fix = f"The nearest that runs is {nearest}; or choose another `target`."
        raise SettingError(f"{kernels.runtime} has no kernel for {scheme}.", fix, key=("scheme",))
    is_in_groups = weight_format(scheme.bits, weight).granularity is Granularity.GROUP
    if is_in_groups and scheme.bits == 8 and not kernels.int8_groups:
        fix = "The nearest that runs is `granularity: CHANNEL`; or keep GROUP under a scheme of 4 bits."
        raise SettingError(f"{kernels.runtime} has no kernel for GROUP weights of 8 bits.", fix, key=group_key)
    if is_in_groups and scheme.activations is ActivationMode.STATIC:
        fix = "The nearest that runs is `granularity: CHANNEL`; or keep GROUP under `scheme: W8-A8_dynamic`."
        raise SettingError(f"No kernel runs GROUP weights with the fixed ranges of {scheme}.", fix, key=group_key)
    is_per_tensor = scheme.activations is ActivationMode.DYNAMIC and activation.granularity is Granularity.TENSOR
    if is_per_tensor and not kernels.dynamic_tensor_ranges:
        raise SettingError(
            f"{kernels.runtime} has no kernel for TENSOR activations under {scheme}: it finds a range for each token.",
            "The nearest that runs is `granularity: TOKEN`.",
            key=("activation", "granularity"),
        )


def _activations(granularity: Granularity) -> Format:
    return Format(UINT8, granularity, has_zero_point=True)


def _activation_format(scheme: Scheme, activation: ActivationSettings, *, per_token: bool) -> Format | None:
    asked, key = activation.granularity, ("activation", "granularity")
    if scheme.activations is ActivationMode.FLOAT:
        if activation != ActivationSettings():
            fix = f"Remove the `activation` settings, or use `scheme: W{scheme.bits}-A8_dynamic`."
            raise SettingError(f"{scheme} leaves activations in float.", fix, key=("activation",))
        return None
    if asked is Granularity.TOKEN and scheme.activations is ActivationMode.STATIC:
        raise SettingError(
            f"No kernel runs TOKEN activations under {scheme}: a token's range is known only at run time.",
            "The nearest that runs is `granularity: TENSOR`; or keep TOKEN under `scheme: W8-A8_dynamic`.",
            key=key,
        )
    if asked is Granularity.TENSOR and per_token:
        raise SettingError(
            f"No kernel runs TENSOR activations with {'INT4' if scheme.bits == 4 else 'GROUP'} weights.",
            "The nearest that runs is `granularity: TOKEN`.",
            key=key,
        )
    return _activations(asked or (Granularity.TOKEN if per_token else Granularity.TENSOR))


def _activation_range(scheme: Scheme, activation: ActivationSettings) -> RangeMethod | None:
    asked = range_method(activation, "activation")
    if scheme.activations is ActivationMode.STATIC:
        return asked
    if asked is not None and asked.method is not CalibrationMethod.MINMAX:
        raise SettingError(
            f"No kernel runs {asked.method} activations under {scheme}: it takes each input's own extremes.",
            f"The nearest that runs is `calibration_method: MINMAX`; or keep {asked.method} under `scheme: W8-A8`.",
            key=("activation", "calibration_method" if activation.calibration_method else "percentile"),
        )
    return None


def _merged(settings: QuantizeSettings, override: Override | None) -> tuple[Scheme, WeightSettings, ActivationSettings]:
    if override is None:
        return settings.scheme, settings.weight, settings.activation
    scheme = settings.scheme.with_weights(override.weight.dtype) if override.weight.dtype else settings.scheme
    weight = inherit_weight(override.weight, settings.weight)
    # The step's activation settings were chosen for its own kernel; another kernel starts from its defaults.
    same_kernel = scheme is settings.scheme and is_grouped(weight) == is_grouped(settings.weight)
    inherited = settings.activation if same_kernel else ActivationSettings()
    return scheme, weight, inherit_activation(override.activation, inherited)
