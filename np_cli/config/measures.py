"""The profile and evaluate entries of run.yaml, and their blocks in run.detail.yaml."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from np_cli.config.declaration import OneOf, Refusal, Section, Settings, distinct_keys
from np_cli.config.values import SampleCount, Variables
from np_cli.errors import SettingError
from np_cli.measure.metrics import NEW_TOKENS, NUM_WINDOWS, PROMPT_TOKENS, SEQUENCE_LENGTH, Metric, Requirement

INPUT_MODEL = "INPUT_MODEL"
OUTPUT_MODEL = "OUTPUT_MODEL"
LANGUAGE_KEYS = ("prompt_tokens", "new_tokens", "sequence_length", "num_samples")
METRICS = OneOf(Metric, "metric")
MetricName = Annotated[Metric, METRICS]


class ProfileEntry(Section):
    shorthand = "model"

    model: str = Field(description="The model to time. Its name alone is a whole entry.")


class ProfileDetail(Settings, validate_default=True):
    num_executions: PositiveInt = Field(default=30, description="Timed runs, after a warm-up.")
    timeout: PositiveFloat = Field(default=60, description="Seconds after which the runs so far are reported.")
    prompt_tokens: PositiveInt | None = Field(
        default=None, description=f"Tokens that a language model reads in one run, by default {PROMPT_TOKENS}."
    )
    new_tokens: int | None = Field(
        default=None, ge=2, description=f"Tokens that it then generates, by default {NEW_TOKENS}."
    )


class Windowing(Settings):
    sequence_length: int | None = Field(
        default=None,
        ge=2,
        description=f"Tokens in each window of a language model's text, by default {SEQUENCE_LENGTH}.",
    )
    num_samples: SampleCount | None = Field(
        default=None, description=f"How many windows, from the text's start, by default {NUM_WINDOWS}; -1 is all."
    )


class TaskSettings(Settings):
    """The keys of LM_EVAL."""

    task: str | None = Field(
        default=None, description="LM_EVAL only, as are the keys below: one of lm-eval's tasks, or a task's .yaml file."
    )
    data: str | None = Field(
        default=None, description="A file of questions, or a folder with `test.*` and `train.*`, in place of the hub's."
    )
    limit: PositiveInt | None = Field(default=None, description="Only the first questions. By default all.")
    num_fewshot: NonNegativeInt | None = Field(
        default=None, description="Solved examples before each question. By default the task's."
    )
    metric: str | None = Field(
        default=None, description="Which of the task's metrics counts. By default its first where higher is better."
    )
    filter: str | None = Field(default=None, description="Which of the task's filters counts. By default its first.")
    max_tokens: PositiveInt | None = Field(default=None, description="An answer's length. By default the task's.")
    apply_chat_template: bool = Field(default=False, description="Ask each question as a chat.")
    chat_template_kwargs: Variables | None = Field(
        default=None, description="Asks as a chat, with these variables for the template, such as `enable_thinking`."
    )


class MetricSettings(TaskSettings):
    shorthand = "task"
    hints = dict.fromkeys(Windowing.model_fields, "It belongs beside `metrics`, since they share the windows.")

    source_model: str | None = Field(default=None, description="The model to compare with. By default the entry's.")
    target_model: str | None = Field(default=None, description="The model to measure. By default the entry's.")


def _single_key(entry: object) -> object:
    if isinstance(entry, str):
        return {entry: None}
    if isinstance(entry, dict) and len(entry) != 1:
        fix = "Start each metric with its own `-`, and indent its settings further than its name."
        raise Refusal("Each item of `metrics` names one metric.", fix)
    return entry


def _listed(metrics: object) -> object:
    if isinstance(metrics, dict):
        raise Refusal("`metrics` is a list, not a mapping.", "Start each metric with `-`.")
    if metrics == []:
        raise Refusal("`metrics` is empty.", "Name a metric, such as SNR, or remove the key.")
    return [metrics] if isinstance(metrics, str) else metrics


_MetricItem = dict[MetricName, MetricSettings]
MetricItem = Annotated[_MetricItem, BeforeValidator(_single_key, json_schema_input_type=MetricName | _MetricItem)]
MetricList = Annotated[list[MetricItem], BeforeValidator(_listed)]


class Limit(Section):
    shorthand = "value"

    value: float | None = Field(
        default=None, description="At least this; at most, for an error. A bare number is the same."
    )
    max_drop: float | None = Field(
        default=None, ge=0, le=1, description="The share of the source's value by which the target may be worse."
    )

    @model_validator(mode="after")
    def _is_set(self) -> Self:
        if self.value is None and self.max_drop is None:
            raise Refusal("The requirement has no limit.", "Write a number, or `{max_drop: 0.01}`.")
        return self

    def on(self, metric: Metric) -> Requirement:
        return Requirement(metric, self.value, self.max_drop)


Limits = Annotated[
    dict[MetricName, Annotated[Limit, BeforeValidator(lambda limit: limit, json_schema_input_type=float | Limit)]],
    BeforeValidator(distinct_keys),
]


def limit_errors(requirement: Requirement, key: tuple[str, ...] = ()) -> list[SettingError]:
    """The errors in one limit of a step's budget, which is measured on single runs of a graph."""
    if (metric := requirement.metric).needs_language_model or metric.needs_generated_text:
        return [SettingError(f"A budget cannot be on {metric}.", "Use KLD or AGREEMENT.", key=key)]
    return requirement_errors(requirement, key)


def requirement_errors(requirement: Requirement, key: tuple[str, ...] = ()) -> list[SettingError]:
    metric, bound = requirement.metric, requirement.bound
    if requirement.max_drop is not None and metric.compares_models:
        problem = f"{metric} compares two models, so the source has no value of its own to drop from."
        return [SettingError(problem, f"Write a plain limit: `{metric}: NUMBER`.", key=key)]
    is_share = metric.needs_labels or metric.ranks_documents or metric.endswith("AGREEMENT")
    if bound is not None and is_share and not 0 <= bound <= 1:
        problem = f"{metric} lies between 0 and 1, so it cannot be {bound:g}."
        return [SettingError(problem, "Write a fraction, such as 0.95 for 95%.", key=key)]
    return []


class EvaluateEntry(Windowing):
    shorthand = "target_model"
    takes_default = False

    target_model: str = Field(
        default=OUTPUT_MODEL, description="The model to measure. Its name alone is a whole entry."
    )
    source_model: str = Field(default=INPUT_MODEL, description="The model to compare it with.")
    metrics: MetricList | None = Field(
        default=None, description=f"By default those that suit the task and the labels. Any of {', '.join(Metric)}."
    )
    require: Limits = Field(
        default={}, description="Limits by metric. If one is not met, `np run` exits with status 3."
    )


class EvaluateDetail(Windowing):
    hints = {"require": "It belongs in run.yaml, in the `evaluate` entry."}  # noqa: RUF012

    metrics: MetricList | None = Field(default=None, description="Replaces the entry's metrics in run.yaml.")
