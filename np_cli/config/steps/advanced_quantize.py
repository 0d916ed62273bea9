"""The settings of advanced_quantize."""

from dataclasses import dataclass, field, fields
from functools import partial
from typing import Annotated, Any

from pydantic import Field, create_model

from np_cli.config.declaration import KeepEmpty, OneOf, Settings, spell
from np_cli.config.measures import Limits, requirement_errors
from np_cli.config.steps.kind import CalibrationNeed, Defaults, Form, Resolved, StepKind
from np_cli.config.values import Bytes, SampleCount
from np_cli.errors import SettingError
from np_cli.formats.format import ACTIVATION_GRANULARITIES, Granularity
from np_cli.formats.precision import Precision
from np_cli.formats.presets import KV_CACHE_FORMATS
from np_cli.formats.schemes import GROUP_SIZES, CalibrationMethod, RangeMethod, Scheme, WeightType
from np_cli.measure.metrics import Metric
from np_cli.quantize.llm.precision import Choices, fits_graphs, precision_of, scheme_for, scheme_name
from np_cli.quantize.llm.settings import (
    DEFAULT_SAMPLES,
    DEFAULT_SEQUENCE_LENGTH,
    PARAMETERS,
    Algorithm,
    CheckpointSupport,
    ComponentPrecision,
    LlmSettings,
    NameRule,
)
from np_cli.quantize.names import check_pattern
from np_cli.quantize.settings import ActivationSettings, WeightSettings
from np_cli.targets.table import DEFAULT_TARGET, TARGETS, checkpoint_support

_FLOAT = "FLOAT"
_SCHEMES = {scheme_name(each): each for target in TARGETS for each in checkpoint_support(target).schemes}
_GRANULARITIES = OneOf([Granularity.CHANNEL, Granularity.GROUP], "weight granularity")
_OWNERS = {each.name: algorithm for algorithm, kind in PARAMETERS.items() for each in fields(kind)}
_DEPENDENT_DEFAULTS: dict[str, object] = {
    "alpha": "searched for each input",
    "learning_rate": "1 / iterations",
    "gradients": "true for weights of under 8 bits",
}


class AdvancedChoices(Settings):
    algorithm: Annotated[Algorithm, OneOf(Algorithm, "algorithm")] = Field(
        default=Algorithm.GPTQ, description="How the weights are rounded. All but RTN need calibration text."
    )
    scheme: Annotated[Annotated[str, OneOf(_SCHEMES, "scheme")] | None, KeepEmpty()] = Field(
        default=None,
        description="The bits of weights and activations: W4-A16 unless given, and W8-A8_dynamic under SMOOTHQUANT, "
        "where `null` leaves the smoothed weights in float. The target llamacpp has its own, and IQ4_NL unless given.",
    )
    kv_cache: Annotated[str, OneOf(KV_CACHE_FORMATS, "type of KV cache")] | None = Field(
        default=None, description="Calibrates scales for keys and values, which vLLM then caches in this type."
    )
    max_size: Bytes | None = Field(
        default=None,
        description="In place of a scheme, the best file of at most this size, such as 90 MB. For llamacpp.",
    )
    budget: Limits | None = Field(
        default=None,
        description="In place of a scheme, the smallest file within a limit such as {KLD: 0.05}. For llamacpp.",
    )


class AdvancedWeight(Settings):
    hints = {"dtype": "The scheme in run.yaml sets it. For some layers only, use `mixed_precision`."}  # noqa: RUF012

    granularity: Annotated[Granularity, _GRANULARITIES] | None = Field(
        default=None, description="How many weights share a scale."
    )
    group_size: int | None = Field(default=None, description="Weights in a GROUP.", examples=list(GROUP_SIZES))
    calibration_method: Annotated[CalibrationMethod, OneOf(CalibrationMethod, "calibration method")] | None = Field(
        default=None, description="How a scale is chosen. HISTOGRAM searches for the one with the least error."
    )
    percentile: float | None = Field(default=None, description="The share of weights that PERCENTILE keeps unclipped.")
    signed_scales: bool | None = Field(
        default=None, description="Lets a scale be negative, so that a group's largest weight gets the level -8."
    )


class LayerWeight(AdvancedWeight):
    dtype: Annotated[WeightType, OneOf(WeightType, "weight type")] | None = Field(
        default=None, description="The type of these layers' weights."
    )


class AdvancedActivation(Settings):
    granularity: Annotated[Granularity, OneOf(ACTIVATION_GRANULARITIES, "activation granularity")] | None = Field(
        default=None, description="How many activations share a scale."
    )
    calibration_method: Annotated[str, OneOf([CalibrationMethod.MINMAX], "method for activations")] | None = Field(
        default=None, description="How the range of activations is chosen."
    )


class LayerOverride(Settings):
    scheme: Annotated[str, OneOf(_SCHEMES, "scheme")] | None = Field(
        default=None, description="These layers' scheme, in place of the step's."
    )
    weight: LayerWeight = Field(default_factory=LayerWeight)
    activation: AdvancedActivation = Field(default_factory=AdvancedActivation)


class LayerRules(Settings):
    hints = dict.fromkeys(("by_operator", "by_module"), "This step takes `by_name`; graph_quantize takes all three.")

    by_name: dict[str, LayerOverride | None] = Field(
        default={}, description="Overrides by regular expression, from the name's start. `null` leaves layers in float."
    )


class TextCalibration(Settings):
    num_samples: SampleCount = Field(default=DEFAULT_SAMPLES, description="Windows of text to use; -1 is all.")
    sequence_length: int | None = Field(default=None, ge=2, description="Tokens in a window.")


def _parameter_fields() -> dict[str, Any]:
    declared: dict[str, Any] = {"calibration": (TextCalibration, Field(default_factory=TextCalibration))}
    for algorithm, kind in PARAMETERS.items():
        for each in fields(kind):
            bounds = dict(each.metadata)
            about = f"{bounds.pop('about')} For {algorithm}."
            declared[each.name] = (each.type, Field(default=each.default, description=about, **bounds))
    return declared


AlgorithmParameters = create_model("AlgorithmParameters", __base__=Settings, **_parameter_fields())


class AdvancedComponent(Settings):
    hints = {"parameters": "The algorithm's parameters hold for the whole model. Move them to the step."}  # noqa: RUF012

    scheme: Annotated[Annotated[str, OneOf([*_SCHEMES, _FLOAT], "scheme")] | None, KeepEmpty()] = Field(
        default=None, description="This component's scheme, in place of the step's. FLOAT leaves it as it is."
    )
    weight: AdvancedWeight = Field(default_factory=AdvancedWeight)
    activation: AdvancedActivation = Field(default_factory=AdvancedActivation)
    mixed_precision: LayerRules = Field(default_factory=LayerRules)

    @property
    def says_anything(self) -> bool:
        has_values = any(value is not None for _, value in (*self.weight, *self.activation))
        return has_values or "scheme" in self.model_fields_set or bool(self.mixed_precision.by_name)


class AdvancedDetail(Settings):
    weight: AdvancedWeight = Field(default_factory=AdvancedWeight)
    activation: AdvancedActivation = Field(default_factory=AdvancedActivation)
    parameters: AlgorithmParameters = Field(default_factory=AlgorithmParameters)  # type: ignore[valid-type]
    mixed_precision: LayerRules = Field(default_factory=LayerRules)
    components: dict[str, AdvancedComponent] = Field(
        default={}, description="Settings for one part of an encoder-decoder model, over the step's."
    )


def _choices(scheme: Scheme | Precision | None, section: AdvancedDetail | AdvancedComponent | LayerOverride) -> Choices:
    weight = WeightSettings(**{key: value for key, value in section.weight if key not in ("dtype", "signed_scales")})
    return Choices(scheme, weight, ActivationSettings(**dict(section.activation)), section.weight.signed_scales)


def _scheme(name: str | None, support: CheckpointSupport) -> Scheme | Precision | None:
    """Two targets may use one name, and then each means its own scheme."""
    offered = {scheme_name(each): each for each in support.schemes}
    return None if name is None or name == _FLOAT else (_SCHEMES | offered)[name]


def _default_choices(choices: AdvancedChoices, support: CheckpointSupport) -> Choices:
    """The step's defaults. AWQ starts from min-max ranges, since its own `clip` search narrows them."""
    default = Scheme.W8_A8_DYNAMIC if choices.algorithm is Algorithm.SMOOTHQUANT else Scheme.W4_A16
    scheme: Scheme | Precision | None = default if default in support.schemes else support.schemes[0]
    if "scheme" in choices.model_fields_set:
        scheme = _scheme(choices.scheme, support)
    method = CalibrationMethod.MINMAX if choices.algorithm is Algorithm.AWQ and scheme else None
    return Choices(scheme, WeightSettings(calibration_method=method))


@dataclass(frozen=True)
class _Resolver:
    """Turns sections into precisions, and keeps every error with its key."""

    support: CheckpointSupport
    for_graph: bool
    errors: list[SettingError] = field(default_factory=list)

    def precision(self, key: tuple[str, ...], choices: Choices) -> Precision | None:
        try:
            if choices.scheme and choices.scheme not in self.support.schemes:
                problem = f"The project's target has no scheme {scheme_name(choices.scheme)}."
                fix = f"Choose one of {', '.join(map(scheme_name, self.support.schemes))}."
                raise SettingError(problem, fix, key=("scheme",))
            precision = precision_of(choices, signed_scales=self.support.signed_scales, for_graph=self.for_graph)
            if precision and self.for_graph and not fits_graphs(precision):
                fix = f"Make this the last step, or choose one of {', '.join(Scheme)}."
                raise SettingError(f"No later step can take {precision.name}.", fix, key=("scheme",))
            return precision
        except SettingError as error:
            self.errors.append(SettingError(error.problem, error.fix, key=key + error.key))
            return None

    def rules(self, parent: tuple[str, ...], base: Choices, section: LayerRules) -> tuple[NameRule, ...]:
        rules = []
        for pattern, entry in section.by_name.items():
            key = (*parent, "mixed_precision", "by_name", pattern)
            try:
                check_pattern(pattern, key)
            except SettingError as error:
                self.errors.append(error)
            own = _choices(self._scheme_of(entry, base, key), entry) if entry else Choices(None)
            rules.append(NameRule(pattern, self.precision(key, own.over(base))))
        return tuple(rules)

    def _scheme_of(self, entry: LayerOverride, base: Choices, key: tuple[str, ...]) -> Scheme | Precision | None:
        if entry.scheme and entry.weight.dtype:
            problem = "Both `scheme` and `dtype` say how these layers are quantized."
            self.errors.append(SettingError(problem, "Remove one.", key=(*key, "scheme")))
        if entry.scheme:
            return _scheme(entry.scheme, self.support)
        scheme = scheme_for(entry.weight.dtype, base.scheme)
        if isinstance(scheme, Scheme) and scheme not in self.support.schemes:  # then the target's first of those bits
            own = (each for each in self.support.schemes if isinstance(each, Precision))
            return next((each for each in own if each.weights.bits == scheme.bits), scheme)
        return scheme

    def component(self, name: str, entry: AdvancedComponent, step: Choices, shared: LayerRules) -> ComponentPrecision:
        key, scheme = ("components", name), step.scheme
        if "scheme" in entry.model_fields_set:
            scheme = _scheme(entry.scheme, self.support)
        choices = _choices(scheme, entry).over(step)
        inherited = (
            self.rules((), choices, shared) if scheme else tuple(NameRule(each, None) for each in shared.by_name)
        )
        return ComponentPrecision(
            name, self.precision(key, choices), inherited + self.rules(key, choices, entry.mixed_precision)
        )


def _resolve(
    choices: AdvancedChoices, detail: AdvancedDetail, target: str, *, is_last: bool = False
) -> Resolved[LlmSettings]:
    resolver = _Resolver(checkpoint_support(target), for_graph=not is_last)
    usual = _default_choices(choices, resolver.support)
    if usual.scheme is None and resolver.support.is_one_file and not is_last:  # the next step needs a checkpoint
        resolver = _Resolver(checkpoint_support(DEFAULT_TARGET), for_graph=True)
    step = _choices(usual.scheme, detail).over(usual)
    precision = resolver.precision((), step)
    rules: tuple[NameRule, ...] = ()
    components: tuple[ComponentPrecision, ...] = ()
    if not resolver.errors:  # the rest inherits from the step, and would repeat its error
        rules = resolver.rules((), step, detail.mixed_precision)
        components = tuple(
            resolver.component(name, entry, step, detail.mixed_precision)
            for name, entry in detail.components.items()
            if entry.says_anything
        )
    given: Any = detail.parameters
    kind = PARAMETERS[choices.algorithm]
    parameters = kind(**{each.name: getattr(given, each.name) for each in fields(kind)})
    length, limit = given.calibration.sequence_length, (choices.budget or {}).get(Metric.KLD)
    limits = choices.max_size, limit.value if limit else None
    cache = KV_CACHE_FORMATS[choices.kv_cache] if choices.kv_cache else None
    settings = LlmSettings(parameters, precision, rules, components, length, resolver.support, *limits, cache)
    errors = resolver.errors + _foreign_parameters(choices.algorithm, given) + _limit_errors(choices, resolver.support)
    if cache and not (is_last and precision and resolver.support.quantizes_cache):
        problem = "Only a quantized checkpoint for vLLM or transformers holds scales for the KV cache."
        fix = "Remove it, or make this the last step, with a scheme, under `target: vllm`."
        errors.append(SettingError(problem, fix, key=("kv_cache",)))
    if usual.scheme is None:
        errors += _float_errors(choices, settings)
    return Resolved(
        settings,
        _calibration_need(settings),
        given.calibration.num_samples,
        names_modules=True,  # even with no rule, a group size may not fit some layer
        errors=errors,
        welcomes_calibration=True,  # for the step's check of its result
    )


def _foreign_parameters(algorithm: Algorithm, given: Settings) -> list[SettingError]:
    fix = f"Remove it, or run `np experiments detail`, which writes the parameters of {algorithm}."
    return [
        SettingError(f"`{name}` is a parameter of {owner}, not of {algorithm}.", fix, key=("parameters", name))
        for name, owner in _OWNERS.items()
        if name in given.model_fields_set and owner is not algorithm
    ]


def _limit_errors(choices: AdvancedChoices, support: CheckpointSupport) -> list[SettingError]:
    """The errors in `max_size` and `budget`."""
    keys = [key for key in ("max_size", "budget") if getattr(choices, key) not in (None, {})]
    if keys and not support.tensor_types:
        able = " or ".join(f"`target: {name}`" for name in TARGETS if checkpoint_support(name).tensor_types)
        problem = f"`{keys[0]}` chooses a type for each tensor, which the project's target does not allow."
        return [SettingError(problem, f"Write a `scheme`, or set {able} in project.yaml.", key=(keys[0],))]
    if len(keys := keys + ["scheme"] * ("scheme" in choices.model_fields_set)) > 1:
        problem = f"Both `{keys[0]}` and `{keys[1]}` choose the tensors' types."
        return [SettingError(problem, f"Remove `{keys[1]}`.", key=(keys[1],))]
    errors = []
    for metric, limit in (choices.budget or {}).items():
        if metric is not Metric.KLD or (limit.value is not None and limit.value <= 0):
            fix = "Write `budget: {KLD: 0.05}`, and `require` other metrics under `evaluate`."
            errors.append(SettingError("This step's budget is a KLD above 0.", fix, key=("budget", metric)))
        else:
            errors += requirement_errors(limit.on(metric), ("budget", metric))
    return errors


def _float_errors(choices: AdvancedChoices, settings: LlmSettings) -> list[SettingError]:
    if choices.algorithm is not Algorithm.SMOOTHQUANT:
        fix = f"Choose one of {', '.join(map(scheme_name, settings.target.schemes))}. Only SMOOTHQUANT takes `null`."
        return [SettingError(f"{choices.algorithm} needs a scheme.", fix, key=("scheme",))]
    problem, fix = "With `scheme: null`, the step quantizes nothing.", "Move this block to the step that quantizes."
    blocks = {"mixed_precision": settings.rules, "components": settings.components}
    return [SettingError(problem, fix, key=(name,)) for name, block in blocks.items() if block]


def _calibration_need(settings: LlmSettings) -> CalibrationNeed | None:
    if not settings.needs_calibration:
        return None
    if settings.chooses_types:
        return CalibrationNeed("budget" if settings.max_bytes is None else "max_size", "write a `scheme`, with RTN")
    if settings.algorithm is Algorithm.RTN and settings.kv_cache:
        return CalibrationNeed("kv_cache", "remove `kv_cache`")
    if settings.algorithm is Algorithm.RTN:
        return CalibrationNeed("scheme", "choose a dynamic or A16 scheme")
    return CalibrationNeed("algorithm", "choose RTN, with a dynamic or A16 scheme")


def _defaults(choices: AdvancedChoices, target: str) -> Defaults:
    """An algorithm's parameters are written as `default`, so that an untouched file suits every algorithm."""
    support = checkpoint_support(target)
    resolve = partial(precision_of, _default_choices(choices, support), signed_scales=support.signed_scales)
    precision = resolve()
    weight, activation = (precision.weights, precision.activations) if precision else (None, None)
    present: dict[tuple[str, ...], object] = {
        ("weight", "granularity"): weight and weight.granularity,
        ("weight", "group_size"): weight and f"{weight.group_size or GROUP_SIZES[0]}, with GROUP",
        ("weight", "calibration_method"): precision and precision.weight_range,
        ("weight", "percentile"): weight and f"{RangeMethod.percentile:g}, with PERCENTILE",
        ("weight", "signed_scales"): weight and weight.signed_scales,
        ("activation", "granularity"): activation and activation.granularity,
        ("activation", "calibration_method"): activation and CalibrationMethod.MINMAX,
        ("parameters", "calibration", "sequence_length"): f"{DEFAULT_SEQUENCE_LENGTH}, or the model's most",
    }
    if precision != resolve(for_graph=False):
        present["weight", "signed_scales"] = "true if a graph step follows"
    for each in fields(PARAMETERS[choices.algorithm]):
        present["parameters", each.name] = _DEPENDENT_DEFAULTS.get(each.name, each.default)
    return {key: "unused" if value is None else spell(value) for key, value in present.items()}


def _first_choices(has_data: bool, target: str) -> dict[str, str]:
    scheme = _default_choices(AdvancedChoices(), checkpoint_support(target)).scheme
    assert scheme is not None
    return {"algorithm": Algorithm.GPTQ if has_data else Algorithm.RTN, "scheme": scheme_name(scheme)}


def _is_chosen(algorithm: Algorithm, choices: AdvancedChoices) -> bool:
    return choices.algorithm is algorithm


ADVANCED_QUANTIZE = StepKind(
    name="advanced_quantize",
    short_name="aq",
    about="Quantizes a language model's linear layers, into a checkpoint for transformers and vLLM, or a GGUF file.",
    choices=AdvancedChoices,
    detail=AdvancedDetail,
    resolve=_resolve,
    resolve_last=partial(_resolve, is_last=True),
    defaults=_defaults,
    takes=Form.CHECKPOINT,
    first_choices=_first_choices,
    offered=lambda target: {"scheme": list(map(scheme_name, checkpoint_support(target).schemes))},
    decoder_choices={"scheme": Scheme.W4_A8_DYNAMIC},
    conditional={("parameters", name): partial(_is_chosen, owner) for name, owner in _OWNERS.items()},
    detail_example="""\
mixed_precision:  # `np modules ls` shows the names; the last match wins, and null leaves a layer in float
  by_name:
    'model\\.layers\\.0\\.': {weight: {dtype: INT8}}
    '.*down_proj': null""",
)
