"""The settings of graph_quantize."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import Field, create_model, field_validator

from np_cli.config.declaration import OneOf, Refusal, Settings
from np_cli.config.steps.kind import Defaults, Resolved, StepKind
from np_cli.config.values import ALL_SAMPLES, SampleCount
from np_cli.engines.graph.quantize.precision import check_settings, describe_defaults, needs_calibration
from np_cli.engines.graph.quantize.settings import (
    ActivationSettings,
    Operator,
    Override,
    QuantizeSettings,
    Rule,
    RuleKind,
    Techniques,
    WeightSettings,
)
from np_cli.numerics.schemes import (
    GROUP_SIZES,
    ActivationGranularity,
    CalibrationMethod,
    Scheme,
    WeightGranularity,
    WeightType,
)
from np_cli.runtimes.instruction_set import InstructionSet

Method = Annotated[CalibrationMethod, OneOf(CalibrationMethod, "calibration method")]
_OPERATORS = OneOf(Operator, "operator")


class QuantizeChoices(Settings):
    later = ("automatic_mixed_precision",)

    scheme: Annotated[Scheme, OneOf(Scheme, "scheme")] = Field(
        default=Scheme.W8_A8, description="The bits of weights and activations. W8-A8 needs calibration data."
    )


class Weight(Settings):
    hints = {"dtype": "The scheme in run.yaml sets it. For some modules only, use `mixed_precision`."}  # noqa: RUF012

    granularity: Annotated[WeightGranularity, OneOf(WeightGranularity, "weight granularity")] | None = Field(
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
    granularity: Annotated[ActivationGranularity, OneOf(ActivationGranularity, "activation granularity")] | None = (
        Field(default=None, description="How many activations share a scale.")
    )
    calibration_method: Method | None = Field(default=None, description="How the range of activations is chosen.")
    percentile: float | None = Field(
        default=None, description="The share of activations that PERCENTILE keeps unclipped."
    )


class ModuleOverride(Settings):
    weight: ModuleWeight = Field(default_factory=ModuleWeight)
    activation: Activation = Field(default_factory=Activation)


class MixedPrecision(Settings):
    by_operator: dict[Annotated[Operator, _OPERATORS], ModuleOverride | None] = Field(
        default={}, description=f"Overrides by kind of module: {', '.join(Operator)}. `null` leaves them in float."
    )
    by_name: dict[str, ModuleOverride | None] = Field(
        default={}, description="Overrides by regular expression, from the name's start. They beat `by_operator`."
    )
    by_module: dict[str, ModuleOverride | None] = Field(
        default={}, description="Overrides by the id that `np modules ls` shows. They beat all others."
    )

    @field_validator("by_operator", mode="before")
    @classmethod
    def _no_operator_twice(cls, rules: object) -> object:
        if isinstance(rules, dict) and len({name.upper() for name in rules}) < len(rules):
            raise Refusal("An operator is repeated in another letter case.", "Keep one of the two.")
        return rules


class Calibration(Settings):
    later = ("sequence_length",)

    num_samples: SampleCount = Field(default=ALL_SAMPLES, description="Calibration samples to use; -1 is all.")


class Parameters(Settings):
    calibration: Calibration = Field(default_factory=Calibration)


_SWITCHES: dict[str, Any] = {
    each.name: (
        bool,
        Field(default=each.default, description=each.metadata.get("about", f"Use {each.name.replace('_', ' ')}.")),
    )
    for each in fields(Techniques)
}
TechniqueSwitches = create_model("TechniqueSwitches", __base__=Settings, **_SWITCHES)


class QuantizeDetail(Settings):
    later = ("automatic_mixed_precision", "components")

    weight: Weight = Field(default_factory=Weight)
    activation: Activation = Field(default_factory=Activation)
    instruction_set: Annotated[InstructionSet, OneOf(InstructionSet, "instruction set")] | None = Field(
        default=None, description="That of the processor that will run the model."
    )
    portable: bool = Field(default=QuantizeSettings.portable, description="Use standard ONNX operators only.")
    techniques: TechniqueSwitches = Field(default_factory=TechniqueSwitches)  # type: ignore[valid-type]
    parameters: Parameters = Field(default_factory=Parameters)
    mixed_precision: MixedPrecision = Field(default_factory=MixedPrecision)


def _override(entry: ModuleOverride | None) -> Override | None:
    if entry is None:
        return None
    return Override(WeightSettings(**dict(entry.weight)), ActivationSettings(**dict(entry.activation)))


def _resolve(choices: QuantizeChoices, detail: QuantizeDetail, target: str) -> Resolved[QuantizeSettings]:
    rules = tuple(
        Rule(kind, str(pattern), _override(entry))
        for kind in RuleKind
        for pattern, entry in getattr(detail.mixed_precision, kind.value).items()
    )
    settings = QuantizeSettings(
        scheme=choices.scheme,
        weight=WeightSettings(**dict(detail.weight)),
        activation=ActivationSettings(**dict(detail.activation)),
        rules=rules,
        instruction_set=detail.instruction_set,
        techniques=Techniques(**dict(detail.techniques)),
        portable=detail.portable,
    )
    samples = detail.parameters.calibration.num_samples
    return Resolved(settings, needs_calibration(settings), samples, bool(rules), check_settings(settings))


def _defaults(choices: QuantizeChoices, target: str) -> Defaults:
    return describe_defaults(choices.scheme)


GRAPH_QUANTIZE = StepKind(
    name="graph_quantize",
    short_name="gq",
    about="Turns weights and activations into integers, for the runtime's integer kernels.",
    choices=QuantizeChoices,
    detail=QuantizeDetail,
    resolve=_resolve,
    defaults=_defaults,
    first_choices=lambda has_data: {"scheme": Scheme.W8_A8 if has_data else Scheme.W8_A8_DYNAMIC},
    detail_example="""\
mixed_precision:  # `np modules ls` shows ids, names and operators; null leaves a module in float
  by_operator: {LINEAR: {weight: {dtype: INT4}}}
  by_name: {"classifier": null}
  by_module: {"42": {weight: {dtype: INT8}}}""",
)
