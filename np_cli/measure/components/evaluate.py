"""Comparing two models of several graphs: the whole pipeline, and each component with the source's others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from np_cli.data.samples import Batch, Samples, Tensors
from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError
from np_cli.machine.devices import CPU
from np_cli.measure.components.texts import TextAgreement
from np_cli.measure.evaluate import Meter, ModelPair, PairResult, pair_result
from np_cli.measure.metrics import Metric, MetricResult
from np_cli.measure.ruin import Findings, find_ruin
from np_cli.models.components.describe import port_names
from np_cli.models.components.generator import LOGITS
from np_cli.models.components.loading import component_file, open_pipeline, pipeline_placement
from np_cli.models.components.pipeline import Pipeline, Run
from np_cli.models.quality import RUINED_BELOW_AGREEMENT
from np_cli.models.session import ModelFile
from np_cli.progress import Progress, silent

_TOKENS_AT_ONCE = 32  # a row of scores has the vocabulary's length, and is compared in float64


def evaluate_pipelines(
    comparisons: Sequence[ModelPair[ModelFile]],
    samples: Samples,
    *,
    device: str = CPU,
    seed: int = 0,
    by_component: bool = True,
    progress: Progress = silent,
) -> list[PairResult]:
    """Each comparison names two model folders. A source runs once for all that it is compared with."""
    folders = (folder for each in comparisons for folder in (each.source, each.target))
    pipelines = {folder: open_pipeline(folder.path, device, runtime=folder.runtime) for folder in folders}
    first = next(samples.batches())
    meters = [_PipelineMeter(each, pipelines, by_component) for each in comparisons]
    devices = {
        folder: pipeline_placement(folder.path, each, first, device).device for folder, each in pipelines.items()
    }
    done = 0
    for batch in samples.batches():
        runs = {folder: pipelines[folder].run(batch) for folder in dict.fromkeys(each.source for each in comparisons)}
        for comparison, meter in zip(comparisons, meters, strict=True):
            meter.update(runs[comparison.source], batch)
        progress("Evaluating", done := done + batch.size, len(samples))
    evaluations = []
    for each, meter in zip(comparisons, meters, strict=True):
        placed = devices[each.source], devices[each.target]
        evaluations.append(pair_result(meter.results(len(samples), seed), meter.findings(samples), samples, placed))
    return evaluations


class _PipelineMeter:
    """A generating model is teacher-forced with the source's tokens, so that one different token counts once.
    A component's accuracy, agreement and KLD are read at the pipeline's end, and its other metrics at its outputs."""

    def __init__(
        self, comparison: ModelPair[ModelFile], pipelines: Mapping[ModelFile, Pipeline], by_component: bool
    ) -> None:
        self._source, self._target = pipelines[comparison.source], pipelines[comparison.target]
        card, self._metrics = self._source.card, comparison.metrics
        folder, self._runtime = comparison.source.path, comparison.source.runtime
        self._graphs = [component_file(folder, each, self._runtime) for each in card.components]
        if port_names(self._source.card.components) != port_names(self._target.card.components):
            problem = "The two models differ in their components, or in those components' inputs and outputs."
            raise InputError(problem, "Compare a model with one that was made from it.", str(comparison.target.path))
        on_texts = [each for each in self._metrics if each.needs_generated_text or each is Metric.WER]
        self._on_texts = on_texts
        if on_texts and not card.generation:
            raise InputError(f"{on_texts[0]} needs a model that generates text.", "Use AGREEMENT or SNR.")
        on_tensors = [metric for metric in self._metrics if metric not in on_texts]
        self._texts = TextAgreement(TextTokenizer(folder)) if on_texts else None
        self._whole = Meter(on_tensors, card.labels)
        names = [component.name for component in card.components] if by_component and on_tensors else []
        decisions = (Metric.AGREEMENT, Metric.KLD)
        at_end = [each for each in on_tensors if each.needs_labels or each in decisions]
        at_own = [each for each in on_tensors if each not in at_end]
        self._at_pipeline_end = {name: Meter(at_end, card.labels) for name in names}
        self._at_own_outputs = {name: Meter(at_own, ()) for name in names}

    def update(self, expected: Run, batch: Batch) -> None:
        found = self._target.run(batch, expected)
        self._count(self._whole, expected.outputs, found.outputs, batch)
        earlier: dict[str, Tensors] = {}
        for name in self._at_pipeline_end:
            mixed = self._source.with_component(name, self._target.sessions[name])
            alone = mixed.run(batch, expected, earlier or {name: found.by_component[name]})
            self._count(self._at_pipeline_end[name], expected.outputs, alone.outputs, batch)
            self._count(self._at_own_outputs[name], expected.by_component[name], alone.by_component[name], batch)
            earlier[name] = expected.by_component[name]
        if self._texts:
            # If it chose each of the source's tokens under teacher forcing, it generates the same tokens freely.
            agrees = (expected.outputs[LOGITS].argmax(-1) == found.outputs[LOGITS].argmax(-1)).all()
            free = expected if agrees else self._target.run(batch, known=found.by_component)
            references = batch.references or (None,) * len(expected.tokens)
            for source, target, reference in zip(expected.tokens, free.tokens, references, strict=True):
                self._texts.update(source, target, reference)

    def results(self, samples: int, seed: int) -> tuple[MetricResult, ...]:
        alone = {}  # by component and metric, with the source's other components around it
        for name, at_end in self._at_pipeline_end.items():
            found = (*at_end.results(samples, seed), *self._at_own_outputs[name].results(samples, seed))
            alone[name] = {result.name: result.value for result in found}
        whole = {
            result.name: replace(result, components={name: values[result.name] for name, values in alone.items()})
            for result in self._whole.results(samples, seed)
        }
        if self._texts:
            whole |= {each: self._texts.result(each) for each in self._on_texts}
        return tuple(whole[metric] for metric in self._metrics)

    def findings(self, samples: Samples) -> Findings:
        def source(batch: Batch) -> Tensors:
            return self._source.run(batch).outputs

        def target(batch: Batch) -> Tensors:
            return self._target.run(batch, self._source.run(batch)).outputs

        findings = find_ruin(
            self._whole.fidelity, source, target, samples, lambda: self._runtime.ranked_outputs(*self._graphs)
        )
        agreement = self._whole.fidelity.results()[LOGITS].agreement if self._source.card.generation else 1.0
        if agreement >= RUINED_BELOW_AGREEMENT:
            return findings
        fault = f"it chooses only {agreement:.0%} of its source's tokens."
        if samples.is_random:
            return findings + Findings(warnings=[f"The model is ruined on random inputs: {fault}"])
        return findings + Findings([f"The model is ruined: {fault}"])

    def _count(self, meter: Meter, expected: Tensors, found: Tensors, batch: Batch) -> None:
        if not self._source.card.generation or LOGITS not in expected:
            meter.update(expected, found, batch)
            return
        for start in range(0, len(expected[LOGITS]), _TOKENS_AT_ONCE):
            source, target = ({LOGITS: each[LOGITS][start : start + _TOKENS_AT_ONCE]} for each in (expected, found))
            meter.update(source, target, Batch({}, len(source[LOGITS])))
