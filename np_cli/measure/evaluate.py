"""Comparing pairs of models on a data set, in one pass that runs each model once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from np_cli.data.references import Answers
from np_cli.data.samples import Batch, Samples
from np_cli.errors import InputError
from np_cli.machine.devices import CPU
from np_cli.measure.accuracy import Accuracy
from np_cli.measure.detections import BoxAgreement
from np_cli.measure.flips import Flips
from np_cli.measure.metrics import Metric, MetricResult
from np_cli.measure.rankings import Rankings
from np_cli.measure.ruin import Findings, final_outputs, find_ruin
from np_cli.measure.task_scores import AnswerScore, MeanIou, WordErrorRate
from np_cli.models.fidelity import Fidelity, OutputFidelity
from np_cli.models.session import ModelFile
from np_cli.progress import Progress, silent

Model = TypeVar("Model")
_Score = Accuracy | AnswerScore | WordErrorRate | MeanIou | BoxAgreement


@dataclass(frozen=True)
class ModelPair(Generic[Model]):
    source: Model
    target: Model
    metrics: tuple[Metric, ...]


@dataclass(frozen=True)
class PairResult:
    metrics: tuple[MetricResult, ...]
    source_device: str  # where each really ran
    target_device: str
    random_inputs: bool
    ruined: Sequence[str] = ()  # how the target misses the default requirement
    warnings: Sequence[str] = ()


def evaluate(
    comparisons: Sequence[ModelPair[ModelFile]],
    samples: Samples,
    *,
    device: str = CPU,
    label_names: Sequence[str] = (),
    seed: int = 0,
    progress: Progress = silent,
) -> list[PairResult]:
    """A result for each pair. `label_names` tell F1 whether token labels are entity tags."""
    files = {
        file: replace(file, path=file.path.resolve()) for each in comparisons for file in (each.source, each.target)
    }
    first = next(samples.batches())
    devices = {
        file: file.runtime.placement(file.path, first.inputs, device).device for file in dict.fromkeys(files.values())
    }
    sessions = {file: file.runtime.open(file.path, device) for file in devices}
    for file, session in sessions.items():
        if (names := {spec.name for spec in session.inputs}) != first.inputs.keys():
            problem = f"The model takes {', '.join(sorted(names))}, and the samples hold {', '.join(first.inputs)}."
            raise InputError(problem, "Compare models with the same inputs.", str(file.path))

    meters = [Meter(comparison.metrics, label_names) for comparison in comparisons]
    done = 0
    for batch in samples.batches():
        outputs = {file: session.run(batch.inputs) for file, session in sessions.items()}
        for comparison, meter in zip(comparisons, meters, strict=True):
            meter.update(outputs[files[comparison.source]], outputs[files[comparison.target]], batch)
        done += batch.size
        progress("Evaluating", min(done, len(samples)), len(samples))

    def evaluation(comparison: ModelPair[ModelFile], meter: Meter) -> PairResult:
        source, target = files[comparison.source], files[comparison.target]
        runs = final_outputs(sessions[source]), final_outputs(sessions[target])
        findings = find_ruin(meter.fidelity, *runs, samples, lambda: source.runtime.ranked_outputs(source.path))
        return pair_result(meter.results(len(samples), seed), findings, samples, (devices[source], devices[target]))

    return list(map(evaluation, comparisons, meters))


def pair_result(
    results: Sequence[MetricResult], findings: Findings, samples: Samples, devices: tuple[str, str]
) -> PairResult:
    """An SNR that says little about its output, such as that of ids, gets a note. The report then gives no grade."""

    def noted(result: MetricResult) -> MetricResult:
        worst = next((name for name, value in result.outputs.items() if value == result.value), "")
        if result.name is not Metric.SNR or result.note or worst not in findings.ungraded:
            return result
        return replace(result, note=f"The SNR of '{worst}' means little: {findings.ungraded[worst]}.")

    return PairResult(tuple(map(noted, results)), *devices, samples.is_random, findings.ruined, findings.warnings)


class Meter:
    """Accumulates all the metrics of one pair of models."""

    def __init__(self, metrics: Sequence[Metric], label_names: Sequence[str]) -> None:
        self._metrics, self._label_names = metrics, label_names
        self._scores: dict[Metric, _Score] = {}
        on_rankings = [metric for metric in metrics if metric.ranks_documents]
        self._rankings = Rankings(on_rankings) if on_rankings else None
        self.fidelity, self.flips = Fidelity(), Flips()

    def update(self, source: Mapping[str, np.ndarray], target: Mapping[str, np.ndarray], batch: Batch) -> None:
        self.fidelity.update(source, target, batch)
        if any(metric.counts_decisions for metric in self._metrics):
            self.flips.update(source, target, batch)
        if self._rankings:
            self._rankings.update(source, target, batch)
        for metric in dict.fromkeys(self._metrics):
            if (metric.needs_labels and not metric.ranks_documents) or metric is Metric.BOX_AGREEMENT:
                if metric not in self._scores:
                    self._scores[metric] = self._new_score(metric, batch)
                self._scores[metric].update(source, target, batch)

    def results(self, samples: int, seed: int) -> tuple[MetricResult, ...]:
        found = {metric: score.result(seed) for metric, score in self._scores.items()}
        found |= self._rankings.results(seed) if self._rankings else {}
        outputs = self.fidelity.results()
        if Metric.AGREEMENT in self._metrics:
            agreement = worst_output(Metric.AGREEMENT, outputs, samples)
            estimate = agreement.value and min(agreement.value, 1 - self.flips.share())
            found[Metric.AGREEMENT] = replace(agreement, estimate=estimate)
        return tuple(found.get(metric) or worst_output(metric, outputs, samples) for metric in self._metrics)

    def _new_score(self, metric: Metric, batch: Batch) -> _Score:
        has_answers = any(isinstance(each, Answers) for each in batch.references)
        if metric is Metric.EXACT_MATCH or (metric is Metric.F1 and has_answers):
            return AnswerScore(metric)
        if metric is Metric.BOX_AGREEMENT:
            return BoxAgreement()
        if metric is Metric.WER:
            return WordErrorRate(self._label_names)
        return MeanIou() if metric is Metric.MEAN_IOU else Accuracy(metric, self._label_names)


def worst_output(metric: Metric, outputs: Mapping[str, OutputFidelity], samples: int) -> MetricResult:
    """A metric between two models, for each output and for the worst of them."""
    measured = {name: getattr(output, metric.lower()) for name, output in outputs.items() if not output.problem}
    values = {name: measured[name] if math.isfinite(measured.get(name, math.nan)) else None for name in outputs}
    problems = [f"{name}: {outputs[name].problem or 'it overflows'}" for name, value in values.items() if value is None]
    if problems or not values:
        note = "; ".join(problems) or "The model has no numeric output."
        return MetricResult(metric, None, samples, outputs=values, note=note)
    return MetricResult(metric, (min if metric.higher_is_better else max)(measured.values()), samples, outputs=values)
