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
    EXACT_MATCH = "EXACT_MATCH"
    WER = "WER"
    MEAN_IOU = "MEAN_IOU"
    BOX_AGREEMENT = "BOX_AGREEMENT"
    RECALL_1 = "RECALL@1"
    RECALL_5 = "RECALL@5"
    RECALL_10 = "RECALL@10"
    RECALL_100 = "RECALL@100"
    NDCG_5 = "NDCG@5"
    NDCG_10 = "NDCG@10"
    NDCG_100 = "NDCG@100"
    MRR = "MRR"
    OVERLAP_1 = "OVERLAP@1"
    OVERLAP_10 = "OVERLAP@10"
    OVERLAP_100 = "OVERLAP@100"
    RANK_CORRELATION = "RANK_CORRELATION"
    PERPLEXITY = "PERPLEXITY"
    LM_EVAL = "LM_EVAL"
    TEXT_AGREEMENT = "TEXT_AGREEMENT"
    WORD_AGREEMENT = "WORD_AGREEMENT"

    @property
    def needs_labels(self) -> bool:
        return self in (*_OF_CLASSES, *_OF_RELEVANCE, Metric.EXACT_MATCH, Metric.WER, Metric.MEAN_IOU)

    @property
    def ranks_documents(self) -> bool:
        return self in (*_OF_RELEVANCE, *_OF_RANKINGS)

    @property
    def counts_decisions(self) -> bool:
        """Whether each changed top class can cost it one answer at most."""
        return self in (Metric.AGREEMENT, Metric.EXACT_MATCH, *_OF_CLASSES)

    @property
    def cutoff(self) -> int | None:
        """The k of a metric of the top k documents."""
        return int(self.partition("@")[2] or 0) or None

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
        return self not in _ERRORS

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


def _named(*starts: str) -> tuple[Metric, ...]:
    return tuple(metric for metric in Metric if metric.startswith(starts))


_ERRORS = _named("MSE", "MAE", "KLD", "KURTOSIS", "PCTL_MAX", "PERPLEXITY", "WER")
_OF_VALUES = _named("SNR", "WORST_CHANNEL_SNR", "MSE", "MAE", "COSINE", "KURTOSIS", "PCTL_MAX")
_OF_CLASSES = _named("TOP", "ACCURACY", "F1")
_OF_RELEVANCE = _named("RECALL", "NDCG", "MRR")
_OF_RANKINGS = _named("OVERLAP", "RANK_CORRELATION")
_OF_SCORES = _named("KLD", "AGREEMENT")
_OF_TEXTS = _named("TEXT_AGREEMENT", "WORD_AGREEMENT")
# What suits each task besides the metrics of values. A model of no known task may be a classifier.
_BY_TASK = {
    None: (*_OF_SCORES, *_OF_CLASSES),
    Task.IMAGE_CLASSIFICATION: (*_OF_SCORES, *_OF_CLASSES),
    Task.TEXT_CLASSIFICATION: (*_OF_SCORES, *_OF_CLASSES),
    Task.TOKEN_CLASSIFICATION: (*_OF_SCORES, Metric.ACCURACY, Metric.F1),
    Task.QUESTION_ANSWERING: (*_OF_SCORES, Metric.EXACT_MATCH, Metric.F1),
    Task.FILL_MASK: (*_OF_SCORES, Metric.ACCURACY, Metric.TOP5_ACCURACY),
    Task.EMBEDDINGS: (*_OF_RELEVANCE, *_OF_RANKINGS),
    Task.OBJECT_DETECTION: (Metric.BOX_AGREEMENT,),
    Task.SEMANTIC_SEGMENTATION: (*_OF_SCORES, Metric.MEAN_IOU),
    Task.SPEECH_CTC: (*_OF_SCORES, Metric.WER),
    Task.TEXT_GENERATION: (*_OF_SCORES, *_named("TOP", "ACCURACY", "PERPLEXITY", "LM_EVAL")),
    Task.TEXT_TO_TEXT: (*_OF_SCORES, *_OF_TEXTS),
    Task.IMAGE_TO_TEXT: (*_OF_SCORES, *_OF_TEXTS),
    Task.SPEECH_TO_TEXT: (*_OF_SCORES, *_OF_TEXTS, Metric.WER),
}
_DEFAULT_OF_LABELS = {
    None: (Metric.TOP1_ACCURACY,),
    Task.IMAGE_CLASSIFICATION: (Metric.TOP1_ACCURACY,),
    Task.TEXT_CLASSIFICATION: (Metric.ACCURACY,),
    Task.TOKEN_CLASSIFICATION: (Metric.F1,),
    Task.QUESTION_ANSWERING: (Metric.EXACT_MATCH, Metric.F1),
    Task.FILL_MASK: (Metric.ACCURACY,),
    Task.EMBEDDINGS: (Metric.NDCG_10, Metric.RECALL_10),
    Task.SEMANTIC_SEGMENTATION: (Metric.MEAN_IOU,),
    Task.SPEECH_CTC: (Metric.WER,),
    Task.SPEECH_TO_TEXT: (Metric.WER,),
}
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
    Metric.F1: "F1 of class 1 for two classes, of entities for B-/I- tags, of an answer's words, otherwise macro F1",
    Metric.EXACT_MATCH: "share of questions answered with just the words of a right answer",
    Metric.WER: "word error rate against the transcripts",
    Metric.MEAN_IOU: "intersection over union of each class's pixels, averaged over the classes",
    Metric.BOX_AGREEMENT: "share of two detectors' confident boxes that the other has too",
    **{each: f"share of a query's relevant documents among its top {each.cutoff}" for each in _named("RECALL")},
    **{each: f"normalized discounted cumulative gain of a query's top {each.cutoff}" for each in _named("NDCG")},
    Metric.MRR: "mean reciprocal rank of a query's first relevant document",
    **{each: f"share of the source's top {each.cutoff} documents that stay there" for each in _named("OVERLAP")},
    Metric.RANK_CORRELATION: "Spearman's correlation with the source's ranking of the documents",
    Metric.PERPLEXITY: "a language model's perplexity on windows of the evaluation text",
    Metric.LM_EVAL: "a language model's score on a task of lm-eval",
    Metric.TEXT_AGREEMENT: "share of samples whose generated text is the source's",
    Metric.WORD_AGREEMENT: "1 minus the word error rate of the generated text against the source's",
}


def suitable_metrics(task: Task | None) -> tuple[Metric, ...]:
    """The metrics to offer for a model of this task."""
    return tuple(each for each in Metric if each in (*_OF_VALUES, *_BY_TASK[task]))


def metrics_for(task: Task | None) -> tuple[Metric, ...]:
    """The metrics that can measure a model of this task, though some say little of it."""
    possible = [*suitable_metrics(task), *_OF_SCORES]
    if task is None:
        possible += *_BY_TASK[Task.EMBEDDINGS], Metric.BOX_AGREEMENT
    elif task in (Task.TOKEN_CLASSIFICATION, Task.FILL_MASK):
        possible += _OF_CLASSES
    return tuple(each for each in Metric if each in possible)


def default_metrics(task: Task | None, labelled: bool) -> tuple[Metric, ...]:
    of_labels = _DEFAULT_OF_LABELS.get(task, ()) if labelled else ()
    if task is Task.TEXT_GENERATION:
        return (Metric.PERPLEXITY, Metric.KLD)
    if task in ENCODER_DECODER_TASKS:
        return (Metric.SNR, *_OF_SCORES, *_OF_TEXTS, *of_labels)
    if task is Task.EMBEDDINGS:
        return (Metric.SNR, Metric.COSINE, *of_labels)
    if task is Task.OBJECT_DETECTION or not (task or labelled):
        return (Metric.SNR, Metric.WORST_CHANNEL_SNR)
    return (Metric.SNR, Metric.AGREEMENT, *of_labels)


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
    estimate: float | None = None  # of an agreement on other samples, from how far the scores have moved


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
