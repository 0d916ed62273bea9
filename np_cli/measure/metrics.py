"""The metrics by name, their results, and the verdict on a requirement. Nothing heavy is imported."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from np_cli.data.descriptions import ENCODER_DECODER_TASKS, Task

PROMPT_TOKENS, NEW_TOKENS, SEQUENCE_LENGTH, NUM_WINDOWS = 128, 32, 512, 16  # where the model reads that many


class Metric(StrEnum):
    SNR = "SNR"
    WORST_CHANNEL_SNR = "WORST_CHANNEL_SNR"
    MSE = "MSE"
    MAE = "MAE"
    KLD = "KLD"
    COSINE = "COSINE"
    AGREEMENT = "AGREEMENT"
    KURTOSIS = "KURTOSIS"
    PCTL_MAX = "PCTL_MAX"
    TOP1_ACCURACY = "TOP1_ACCURACY"
    TOP5_ACCURACY = "TOP5_ACCURACY"
    ACCURACY = "ACCURACY"
    F1 = "F1"
    PERPLEXITY = "PERPLEXITY"
    LM_EVAL = "LM_EVAL"
    TEXT_AGREEMENT = "TEXT_AGREEMENT"
    WORD_AGREEMENT = "WORD_AGREEMENT"

    @property
    def needs_labels(self) -> bool:
        return self in {Metric.TOP1_ACCURACY, Metric.TOP5_ACCURACY, Metric.ACCURACY, Metric.F1}

    @property
    def needs_language_model(self) -> bool:
        return self in {Metric.PERPLEXITY, Metric.LM_EVAL}

    @property
    def needs_generated_text(self) -> bool:
        return self in {Metric.TEXT_AGREEMENT, Metric.WORD_AGREEMENT}

    @property
    def compares_models(self) -> bool:
        """Whether it has no value for one model alone."""
        return not (self.needs_labels or self.needs_language_model)

    @property
    def higher_is_better(self) -> bool:
        """An lm-eval task has its own direction, which its result states."""
        return self not in {Metric.MSE, Metric.MAE, Metric.KLD, Metric.KURTOSIS, Metric.PCTL_MAX, Metric.PERPLEXITY}

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Metric.SNR: "signal to noise ratio in dB, capped at 200",
    Metric.WORST_CHANNEL_SNR: "the lowest SNR of any output channel",
    Metric.MSE: "mean squared error",
    Metric.MAE: "mean absolute error",
    Metric.KLD: "mean KL divergence from the source's class distribution, in nats",
    Metric.COSINE: "mean cosine similarity of each sample or token",
    Metric.AGREEMENT: "share of decisions with the same top class",
    Metric.KURTOSIS: "kurtosis of the error: 3 for Gaussian noise, more for rare large errors",
    Metric.PCTL_MAX: "99.9th percentile of the absolute error",
    Metric.TOP1_ACCURACY: "share of labels that are the top class",
    Metric.TOP5_ACCURACY: "share of labels among the five top classes",
    Metric.ACCURACY: "share of samples or words labelled correctly",
    Metric.F1: "F1 of class 1 for two classes, of entities for B-/I- tags, otherwise macro F1",
    Metric.PERPLEXITY: "a language model's perplexity on windows of the evaluation text",
    Metric.LM_EVAL: "a language model's score on a task of lm-eval",
    Metric.TEXT_AGREEMENT: "share of samples whose generated text is the source's",
    Metric.WORD_AGREEMENT: "1 minus the word error rate of the generated text against the source's",
}


def metrics_for(task: Task | None) -> tuple[Metric, ...]:
    """The metrics that can measure a model of this task."""
    if task is Task.TEXT_GENERATION:
        return tuple(each for each in Metric if not each.needs_generated_text and each is not Metric.F1)
    if task in ENCODER_DECODER_TASKS:
        return tuple(each for each in Metric if each.compares_models)
    return tuple(each for each in Metric if not (each.needs_language_model or each.needs_generated_text))


def default_metrics(task: Task | None, labelled: bool) -> tuple[Metric, ...]:
    if task is Task.TEXT_GENERATION:
        return (Metric.PERPLEXITY, Metric.KLD)
    if task in ENCODER_DECODER_TASKS:
        return (Metric.SNR, Metric.KLD, Metric.AGREEMENT, Metric.TEXT_AGREEMENT, Metric.WORD_AGREEMENT)
    if task is Task.OBJECT_DETECTION:
        return (Metric.SNR, Metric.WORST_CHANNEL_SNR)
    if task is Task.EMBEDDINGS:
        return (Metric.SNR, Metric.COSINE)
    if not labelled:
        return (Metric.SNR, Metric.AGREEMENT) if task else (Metric.SNR, Metric.WORST_CHANNEL_SNR)
    by_task = {Task.TEXT_CLASSIFICATION: Metric.ACCURACY, Task.TOKEN_CLASSIFICATION: Metric.F1}
    return (Metric.SNR, Metric.AGREEMENT, by_task.get(task, Metric.TOP1_ACCURACY) if task else Metric.TOP1_ACCURACY)


@dataclass(frozen=True)
class MetricResult:
    """None stands for a value that does not exist, as when a model gives NaN; `note` then says why."""

    name: Metric
    value: float | None  # of the worst output
    samples: int
    source_value: float | None = None
    difference_interval: tuple[float, float] | None = None  # 95%, of value - source_value
    outputs: dict[str, float | None] = field(default_factory=dict)
    note: str | None = None
    components: dict[str, float | None] = field(default_factory=dict)  # each on its own
    near_chance: str | None = None  # if the source's own score says nothing: why, with the label mapping


@dataclass(frozen=True)
class LanguageResult(MetricResult):
    """Its samples are windows, or a task's questions."""

    value_interval: tuple[float, float] | None = None  # 95%, where the source has no value of its own
    sequence_length: int | None = None
    task: str | None = None
    task_metric: str | None = None  # which of `outputs` the value is
    higher_is_better: bool | None = None  # of the task's metric
    random_inputs: bool = False


@dataclass(frozen=True)
class Requirement:
    metric: Metric
    bound: float | None = None  # at least; at most for an error metric
    max_drop: float | None = None  # a share of the source's value


@dataclass(frozen=True)
class RequirementCheck:
    met: bool
    threshold: float | None
    message: str


def judge(
    requirement: Requirement,
    value: float | None,
    source_value: float | None = None,
    higher_is_better: bool | None = None,
    *,
    near_chance: str | None = None,
) -> RequirementCheck:
    """Whether a value meets a requirement. With both a bound and a drop, the stricter holds.

    A value that does not exist meets nothing, and neither does a score whose source is near chance.
    """
    metric = requirement.metric
    sign = 1 if (metric.higher_is_better if higher_is_better is None else higher_is_better) else -1
    limits = [] if requirement.bound is None else [(requirement.bound, "")]
    if requirement.max_drop is not None:
        if source_value is None:
            return RequirementCheck(False, None, f"{metric} has no value for the source model, so its drop is unknown")
        reason = f" (within {requirement.max_drop * 100:g}% of the source's {source_value:.6g})"
        limits.append((source_value - sign * requirement.max_drop * abs(source_value), reason))
    threshold, reason = max(limits, key=lambda limit: sign * limit[0])
    wanted = f"must be at {'least' if sign > 0 else 'most'} {threshold:.6g}{reason}"
    if value is None or math.isnan(value):
        return RequirementCheck(False, threshold, f"{metric} has no value, and {wanted}")
    if near_chance:
        return RequirementCheck(False, threshold, f"{metric} is {value:.6g}, which proves nothing. {near_chance}")
    met = sign * value >= sign * threshold or math.isclose(value, threshold, rel_tol=1e-12)
    return RequirementCheck(met, threshold, f"{metric} is {value:.6g}, and {wanted}")
