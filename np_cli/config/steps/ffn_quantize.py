"""The settings of ffn_quantize. Those that are flags of `np ffn quantize` may stand in either file."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from np_cli.config.declaration import OneOf, Refusal, Settings, spell
from np_cli.config.steps.graph_quantize import Parameters
from np_cli.config.steps.kind import CalibrationNeed, Defaults, Resolved, StepKind, merged
from np_cli.errors import SettingError
from np_cli.machine.instruction_set import InstructionSet
from np_cli.quantize.graph.ffn.settings import ExternalData, FfnPrecision, FfnSettings, LayerRule, Residual
from np_cli.quantize.graph.settings import RuleKind


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise Refusal(f"`{pattern}` is not a regular expression: {error}.", "For any text, write `.*`.") from error
    return pattern


Pattern = Annotated[str, AfterValidator(_regular_expression)]
AnyPrecision = Annotated[FfnPrecision, OneOf(FfnPrecision, "precision")]


class FfnChoices(Settings):
    hints = {  # noqa: RUF012
        "model": "A step takes the model from the step before it, or from project.yaml.",
        "output": "`np export` copies the result out.",
        "calibration": "Name the data set in project.yaml.",
    }

    precision: AnyPrecision | None = Field(default=None, description="The FFNs' weights and biases; int8 if unset.")
    layer_filter: Pattern | None = Field(
        default=None, description="Converts only FFNs with this regular expression in a node's or a module's name."
    )
    list_only: bool | None = Field(default=None, description="Lists the FFNs in the summary, and changes nothing.")
    activations: bool | None = Field(
        default=None, description="`false` is weights only. If unset, they are quantized if there is a calibration set."
    )
    residual: Annotated[Residual, OneOf(Residual, "residual setting")] | None = Field(
        default=None, description="The precision that carries the residual stream; auto if unset."
    )
    residual_filter: Pattern | None = Field(
        default=None, description="Applies `residual` only to Adds with this regular expression in a name."
    )
    external_data: Annotated[ExternalData, OneOf(ExternalData, "external data setting")] | None = Field(
        default=None, description="Whether weights go in a file beside the model; auto if unset."
    )


class FfnWeight(Settings):
    dtype: AnyPrecision | None = Field(default=None, description="The same as `precision`, in graph_quantize's form.")


class FfnOverride(Settings):
    shorthand = "precision"

    precision: AnyPrecision | None = Field(default=None, description="These FFNs' precision. It may stand alone.")
    weight: FfnWeight = Field(default_factory=FfnWeight)


class LayerPrecisions(Settings):
    by_name: dict[Pattern, FfnOverride | None] = Field(
        default={}, description="Precisions by regular expression, from the name's start. `null` is fp32."
    )
    by_module: dict[str, FfnOverride | None] = Field(
        default={}, description="Precisions by the id that `np ffn list` shows. They beat `by_name`."
    )


class FfnDetail(FfnChoices):
    instruction_set: Annotated[InstructionSet, OneOf(InstructionSet, "instruction set")] | None = Field(
        default=None,
        description="AVX2 is right on every processor. VNNI and ARM are a little more exact, and wrong on older x86.",
    )
    parameters: Parameters = Field(default_factory=Parameters)
    mixed_precision: LayerPrecisions = Field(default_factory=LayerPrecisions)


def resolve_ffn(choices: FfnChoices, detail: FfnDetail) -> Resolved[FfnSettings]:
    errors: list[SettingError] = []
    values, rules = merged(choices, detail, errors), []
    for kind in (RuleKind.BY_NAME, RuleKind.BY_MODULE):
        for pattern, entry in getattr(detail.mixed_precision, kind.value).items():
            given = {FfnPrecision.FP32} if entry is None else {entry.precision, entry.weight.dtype} - {None}
            if len(given) == 1:
                rules.append(LayerRule(kind, pattern, given.pop()))
            else:
                fix, place = "Write int8, bf16 or fp32.", ("mixed_precision", kind.value, pattern)
                errors.append(SettingError(f"`{pattern}` needs exactly one precision.", fix, key=place))
    settings = FfnSettings(**values, instruction_set=detail.instruction_set, rules=tuple(rules))
    if settings.residual_filter and settings.residual is Residual.KEEP:
        problem, fix = "`keep` changes no residual Add, so there are none to filter.", "Remove the filter."
        errors.append(SettingError(problem, fix, key=("residual_filter",)))
    calibrates = settings.activations is not False and not settings.list_only
    need = CalibrationNeed("activations", "write `activations: false`") if calibrates and settings.activations else None
    samples = detail.parameters.calibration.num_samples
    return Resolved(settings, need, samples, bool(rules), errors, welcomes_calibration=calibrates)


def _defaults(choices: FfnChoices, target: str) -> Defaults:
    unset = {"layer_filter": "all", "residual_filter": "all", "activations": "true with a calibration set"}
    present = {key: getattr(FfnSettings, key) if value is None else value for key, value in choices}
    return {(key,): unset[key] if value is None else spell(value) for key, value in present.items()}


FFN_QUANTIZE = StepKind(
    name="ffn_quantize",
    short_name="ffn",
    about="Quantizes linear layers as Q/DQ or cast pairs, and keeps the residual stream out of INT8 where it must.",
    choices=FfnChoices,
    detail=FfnDetail,
    resolve=lambda choices, detail, target: resolve_ffn(choices, detail),
    defaults=_defaults,
    detail_example="""\
mixed_precision:  # `np ffn list` shows ids and names
  by_name: {"classifier": bf16}
  by_module: {"42": fp32}""",
)
