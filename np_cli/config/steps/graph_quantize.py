"""The settings of graph_quantize."""

from dataclasses import fields, replace
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt, create_model

from np_cli.config.declaration import OneOf, Settings, distinct_keys
from np_cli.config.measures import Limits, limit_errors
from np_cli.config.steps.kind import Budget, CalibrationNeed, Defaults, Resolved, StepKind
from np_cli.config.values import SampleCount
from np_cli.data.descriptions import ALL_SAMPLES
from np_cli.errors import SettingError
from np_cli.formats.format import ACTIVATION_GRANULARITIES, WEIGHT_GRANULARITIES, Granularity
from np_cli.formats.schemes import GROUP_SIZES, ActivationMode, CalibrationMethod, Scheme, WeightType
from np_cli.machine.instruction_set import InstructionSet
from np_cli.models.operators import Operator
from np_cli.quantize.graph.precision import check_settings, describe_defaults
from np_cli.quantize.graph.settings import (
    AutomaticSettings,
    Candidate,
    ComponentSettings,
    ErrorMetric,
    FloatType,
    Override,
    QuantizeSettings,
    Rule,
    RuleKind,
    Techniques,
)
from np_cli.quantize.settings import ActivationSettings, WeightSettings, inherit_activation, inherit_weight, is_grouped
from np_cli.targets.lookup import graph_support

Method = Annotated[CalibrationMethod, OneOf(CalibrationMethod, "calibration method")]
_OPERATORS = OneOf(Operator, "operator")
_FLOAT = "FLOAT"
_AUTOMATIC = "automatic_mixed_precision"

Block = TypeVar("Block", bound=Settings)


class QuantizeChoices(Settings):
    scheme: Annotated[Scheme, OneOf(Scheme, "scheme")] = Field(
        default=Scheme.W8_A8, description="The bits of weights and activations. W8-A8 needs calibration data."
    )
    automatic_mixed_precision: Annotated[str, OneOf(["GREEDY"], "search")] | None = Field(
        default=None, description="Gives the most sensitive modules a more faithful scheme. It needs calibration data."
    )


class Weight(Settings):
    hints = {"dtype": "The scheme in run.yaml sets it. For some modules only, use `mixed_precision`."}  # noqa: RUF012

    granularity: Annotated[Granularity, OneOf(WEIGHT_GRANULARITIES, "weight granularity")] | None = Field(
        default=None, description="How many weights share a scale."
    )
    group_size: int | None = Field(default=None, description="Weights in a GROUP.", examples=list(GROUP_SIZES))
    calibration_method: Method | None = Field(default=None, description="How the range of weights is chosen.")
    percentile: float | None = Field(default=None, description="The share of weights that PERCENTILE keeps unclipped.")


class ModuleWeight(Weight):
    dtype: Annotated[WeightType, OneOf(WeightType, "weight type")] | None = Field(
        default=None, description="The type of these modules' weights."
    )


class Activation(Settings):
    granularity: Annotated[Granularity, OneOf(ACTIVATION_GRANULARITIES, "activation granularity")] | None = Field(
        default=None, description="How many activations share a scale."
    )
    calibration_method: Method | None = Field(default=None, description="How the range of activations is chosen.")
    percentile: float | None = Field(
        default=None, description="The share of activations that PERCENTILE keeps unclipped."
    )


class ModuleOverride(Settings):
    weight: ModuleWeight = Field(default_factory=ModuleWeight)
    activation: Activation = Field(default_factory=Activation)


class MixedPrecision(Settings):
    by_operator: Annotated[
        dict[Annotated[Operator, _OPERATORS], ModuleOverride | None], BeforeValidator(distinct_keys)
    ] = Field(
        default={}, description=f"Overrides by kind of module: {', '.join(Operator)}. `null` leaves them in float."
    )
    by_name: dict[str, ModuleOverride | None] = Field(
        default={}, description="Overrides by regular expression, from the name's start. They beat `by_operator`."
    )
    by_module: dict[str, ModuleOverride | None] = Field(
        default={}, description="Overrides by the id that `np modules ls` shows. They beat all others."
    )


class CandidateEntry(Settings):
    shorthand = "scheme"

    scheme: Annotated[str, OneOf([*Scheme, _FLOAT], "scheme")] = Field(description="The candidate's precision.")
    ratio: float | None = Field(default=None, description="Its share of the modules. The ratios sum to 1.")


class Automatic(Settings):
    metric: Annotated[ErrorMetric, OneOf(ErrorMetric, "error metric")] = Field(
        default=AutomaticSettings.metric, description="How the error from quantizing a module is measured."
    )
    level: Annotated[str, OneOf(["module_wise"], "level")] = Field(
        default="module_wise", description="What gets a precision of its own."
    )
    search_algorithm: Annotated[str, OneOf(["greedy"], "search algorithm")] = Field(
        default="greedy", description="How the mix is searched for."
    )
    candidates: list[CandidateEntry] | None = Field(
        default=None, min_length=1, description="A list of {scheme, ratio}. Under a budget, the schemes alone."
    )
    budget: Limits | None = Field(
        default=None, description="In place of ratios, the fastest mix within limits such as {AGREEMENT: 0.99}."
    )
    num_samples: PositiveInt = Field(
        default=AutomaticSettings.num_samples, description="Samples on which each module's sensitivity is measured."
    )


class GraphCalibration(Settings):
    num_samples: SampleCount = Field(
        default=ALL_SAMPLES,
        description="Calibration samples to use; -1 is all, or at most 64 windows for a language model.",
    )
    sequence_length: PositiveInt | None = Field(
        default=None, description="Tokens in a window of a language model's text."
    )


class Parameters(Settings):
    calibration: GraphCalibration = Field(default_factory=GraphCalibration)


_SWITCHES: dict[str, Any] = {
    each.name: (bool, Field(default=each.default, description=each.metadata["about"])) for each in fields(Techniques)
}
TechniqueSwitches = create_model("TechniqueSwitches", __base__=Settings, **_SWITCHES)


class GraphDetail(Settings):
    weight: Weight = Field(default_factory=Weight)
    activation: Activation = Field(default_factory=Activation)
    instruction_set: Annotated[InstructionSet, OneOf(InstructionSet, "instruction set")] | None = Field(
        default=None,
        description="AVX2 is right on every processor. VNNI and ARM are a little more exact, and wrong on older x86.",
    )
    float_type: Annotated[FloatType, OneOf(FloatType, "float type")] | None = Field(
        default=None, description="What OpenVINO computes the float parts in."
    )
    portable: bool = Field(default=QuantizeSettings.portable, description="Use standard ONNX operators only.")
    techniques: TechniqueSwitches = Field(default_factory=TechniqueSwitches)  # type: ignore[valid-type]
    parameters: Parameters = Field(default_factory=Parameters)
    automatic_mixed_precision: Automatic | None = None
    mixed_precision: MixedPrecision = Field(default_factory=MixedPrecision)


class ComponentDetail(GraphDetail):
    scheme: Annotated[str, OneOf([*Scheme, _FLOAT], "scheme")] | None = Field(
        default=None, description="This component's scheme, in place of the step's. FLOAT leaves it as it is."
    )


class QuantizeDetail(GraphDetail):
    components: dict[str, ComponentDetail] = Field(
        default={}, description="For a model of several graphs: each takes the keys above, which beat the step's."
    )


def _override(entry: ModuleOverride | None) -> Override | None:
    if entry is None:
        return None
    return Override(WeightSettings(**dict(entry.weight)), ActivationSettings(**dict(entry.activation)))


def _automatic(entry: Automatic) -> AutomaticSettings:
    candidates = [Candidate(None if c.scheme == _FLOAT else Scheme(c.scheme), c.ratio) for c in entry.candidates or ()]
    budget = [limit.on(metric) for metric, limit in (entry.budget or {}).items()]
    return AutomaticSettings(entry.metric, tuple(candidates), tuple(budget), entry.num_samples)


def _resolve(choices: QuantizeChoices, detail: QuantizeDetail, target: str) -> Resolved[QuantizeSettings]:
    step = _resolve_graph(choices, detail, target)
    if step.errors:  # the components inherit from these, and would repeat the errors
        return step
    components, errors, need, budget = [], [], step.needs_calibration, step.budget
    for name, block in sorted(detail.components.items()):
        try:
            own = _resolve_component(choices, detail, block, target)
        except SettingError as error:
            own = replace(step, errors=[error])
        if own is None:
            components.append(ComponentSettings(name, None, ALL_SAMPLES))
            continue
        errors += [SettingError(each.problem, each.fix, key=("components", name, *each.key)) for each in own.errors]
        if (own.settings, own.num_samples) != (replace(step.settings, rules=()), step.num_samples):
            components.append(ComponentSettings(name, own.settings, own.num_samples))
        if own.needs_calibration and not need:
            need = CalibrationNeed("components", f"under `components.{name}`, {own.needs_calibration.otherwise}")
        if own.budget and not (budget and budget.needs_labels >= own.budget.needs_labels):
            budget = replace(own.budget, key=("components", name, *own.budget.key))
    settings = replace(step.settings, components=tuple(components))
    return Resolved(settings, need, step.num_samples, step.names_modules or bool(components), errors, budget)


def _resolve_component(
    choices: QuantizeChoices, step: GraphDetail, own: ComponentDetail, target: str
) -> Resolved[QuantizeSettings] | None:
    """A component's settings over the step's, with its own rules alone. None leaves it in float."""
    if own.scheme == _FLOAT:
        if own.model_dump() != ComponentDetail(scheme=_FLOAT).model_dump():
            raise SettingError("A component left in float has no other settings.", "Keep `scheme` alone.")
        return None
    own_weight, step_weight = WeightSettings(**dict(own.weight)), WeightSettings(**dict(step.weight))
    scheme = Scheme(own.scheme or choices.scheme)
    if scheme is Scheme.W8_A8 and not own.scheme and is_grouped(own_weight):
        scheme = Scheme.W8_A8_DYNAMIC  # as with INT4 weights, there is no static kernel
    weight = inherit_weight(own_weight, step_weight)
    if scheme is choices.scheme and is_grouped(weight) == is_grouped(step_weight):
        activation = inherit_activation(*(ActivationSettings(**dict(each.activation)) for each in (own, step)))
    else:  # the step's were chosen for another kernel
        activation = ActivationSettings(**dict(own.activation))
        weight = weight if scheme is choices.scheme else own_weight
    merged = _laid_over(own, step).model_copy(
        update={
            "weight": Weight(**{name: getattr(weight, name) for name in Weight.model_fields}),
            "activation": Activation(**vars(activation)),
            "mixed_precision": own.mixed_precision,
        }
    )
    return _resolve_graph(choices.model_copy(update={"scheme": scheme}), merged, target)


def _laid_over(own: Settings, base: Block) -> Block:
    """A copy of `base` in which every value that `own` states replaces its own."""
    stated = {name: getattr(own, name) for name in own.model_fields_set & type(base).model_fields.keys()}
    for name, value in stated.items():
        if isinstance(value, Settings) and (below := getattr(base, name)) is not None:
            stated[name] = _laid_over(value, below)
    if isinstance(own, Automatic) and own.budget and not own.candidates:
        stated["candidates"] = None  # the step's have ratios, or were chosen for its own budget
    elif isinstance(own, Automatic) and not own.budget and any(each.ratio for each in own.candidates or ()):
        stated["budget"] = None
    return base.model_copy(update=stated)


def _resolve_graph(choices: QuantizeChoices, detail: GraphDetail, target: str) -> Resolved[QuantizeSettings]:
    rules = tuple(
        Rule(kind, str(pattern), _override(entry))
        for kind in RuleKind
        for pattern, entry in getattr(detail.mixed_precision, kind.value).items()
    )
    automatic = _automatic(detail.automatic_mixed_precision or Automatic())
    settings = QuantizeSettings(
        scheme=choices.scheme,
        weight=WeightSettings(**dict(detail.weight)),
        activation=ActivationSettings(**dict(detail.activation)),
        rules=rules,
        instruction_set=detail.instruction_set,
        techniques=Techniques(**dict(detail.techniques)),
        float_type=detail.float_type,
        portable=detail.portable,
        kernels=graph_support(target).kernels,
        sequence_length=detail.parameters.calibration.sequence_length,
        automatic=automatic if choices.automatic_mixed_precision else None,
    )
    errors, budget = check_settings(settings), None
    if detail.automatic_mixed_precision and not settings.automatic:
        fix = f"Add `{_AUTOMATIC}: GREEDY` to the step in run.yaml, or remove this block."
        errors.append(SettingError("Automatic mixed precision is not switched on.", fix, key=(_AUTOMATIC,)))
    if limits := settings.automatic and settings.automatic.budget:
        budget = Budget((_AUTOMATIC, "budget"), any(limit.metric.needs_labels for limit in limits))
        errors += [error for limit in limits for error in limit_errors(limit, (*budget.key, limit.metric))]
    samples = detail.parameters.calibration.num_samples
    return Resolved(settings, _calibration_need(settings), samples, bool(rules), errors, budget)


def _calibration_need(settings: QuantizeSettings) -> CalibrationNeed | None:
    alternatives = {}
    if settings.scheme.activations is ActivationMode.STATIC:
        alternatives["scheme"] = "choose a dynamic or A16 scheme"
    if settings.automatic:
        alternatives[_AUTOMATIC] = f"write `{_AUTOMATIC}: null`"
    return CalibrationNeed(next(iter(alternatives)), " and ".join(alternatives.values())) if alternatives else None


def _defaults(choices: QuantizeChoices, target: str) -> Defaults:
    return {(_AUTOMATIC, "budget"): "none", **describe_defaults(choices.scheme, graph_support(target).kernels)}


def _foreign(target: str) -> list[tuple[str, ...]]:
    kernels = graph_support(target).kernels
    return [*((key,) for key, _ in kernels.meaningless), *(("techniques", name) for name in kernels.unused_techniques)]


GRAPH_QUANTIZE = StepKind(
    name="graph_quantize",
    short_name="gq",
    about="Turns weights and activations into integers, for the runtime's integer kernels.",
    choices=QuantizeChoices,
    detail=QuantizeDetail,
    resolve=_resolve,
    defaults=_defaults,
    depends_on_target=True,
    first_choices=lambda has_data, target: {
        "scheme": Scheme.W8_A8 if has_data else Scheme.W8_A8_DYNAMIC,
        _AUTOMATIC: "null",
    },
    decoder_choices={"scheme": Scheme.W8_A8_DYNAMIC},
    conditional={(_AUTOMATIC,): lambda choices: bool(choices.automatic_mixed_precision)},
    foreign=_foreign,
    detail_example="""\
mixed_precision:  # `np modules ls` shows ids, names and operators; null leaves a module in float
  by_operator: {LINEAR: {weight: {dtype: INT4}}}
  by_name: {"classifier": null}
  by_module: {"42": {weight: {dtype: INT8}}}""",
)
