"""The adapter of graph_prune."""

import json
import shutil
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir
from pydantic import TypeAdapter

from np_cli.data.card import MODEL_FILE, copy_companions, read_card
from np_cli.data.descriptions import ALL_SAMPLES, Task
from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.measure.metrics import Metric
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.onnx.half import has_half_weights, narrow_constants, widen
from np_cli.models.session import Runnable
from np_cli.progress import Progress, silent
from np_cli.prune.costs import Costs
from np_cli.prune.graph import FloatGraph
from np_cli.prune.listing import pruned_layers
from np_cli.prune.objective import Objective
from np_cli.prune.pruner import fit_pruner
from np_cli.prune.settings import PruneSettings
from np_cli.prune.sites import Plan, find_sites
from np_cli.quantize.graph.check import describe_check
from np_cli.quantize.graph.onnx_check import check_onnx
from np_cli.quantize.graph.qdq import modernize
from np_cli.search.graph.budget import UNCONFIRMED, split_samples
from np_cli.search.graph.pruning import Chosen, PruningSearch, plans_keeping, samples_needed, unreachable
from np_cli.search.graph.pruning_trials import Trials
from np_cli.steps.jobs import Context, LadderJob, NoJob, Outcome, RungJob, StepJob
from np_cli.steps.samples import step_samples
from np_cli.summaries.graph_prune import PruneSummary
from np_cli.summaries.graph_quantize import OutputCheck
from np_cli.summaries.stored import as_stored
from np_cli.targets.lookup import graph_support

_FEWEST_SAMPLES = 8
_USUAL_SHARE = 0.65  # near which a budget is taken to end, when the methods' errors are measured
_MOST_HELD_BACK = 32  # with `keep`: an eighth of the samples, for the output check and the curve
_CLASSIFYING = (Task.IMAGE_CLASSIFICATION, Task.TEXT_CLASSIFICATION, Task.TOKEN_CLASSIFICATION, Task.FILL_MASK)
_SUMMARY_FILE, _LEAST_FILE = "summary.json", "least_share.txt"
_CURE = "Raise `keep`, or state a `budget` in its place."


class _Pruning:
    """A fitted model, from which any plan can be tried and written."""

    def __init__(self, job: StepJob[PruneSettings], progress: Progress) -> None:
        self.job, self._progress, self._card = job, progress, read_card(job.input_model)
        self._runtime = graph_support(job.target).runtime
        self.fitting, self.searching, self.confirming = _split(job)
        progress("Reading the model", 0, 0)
        model = modernize(load_graph(job.input_model / MODEL_FILE))
        self._is_widened = has_half_weights(model)
        if self._is_widened:
            widen(model)
        self._runtime.separate_own_operators(model)
        graph, self._objective = FloatGraph(model), Objective(self._card.task in _CLASSIFYING)
        sites = find_sites(graph, job.settings.methods)
        self.pruner = fit_pruner(graph, sites, self._objective, self.fitting, self.searching, job.device, progress)

    def search(self, share: float) -> tuple[PruningSearch, Costs]:
        """With each method's time, and its error near that share."""
        card, job = self._card, self.job
        self._progress("Timing each method", 0, 0)
        decides = card.task in _CLASSIFYING or any("int" in port.dtype for port in card.outputs)
        trials = Trials(self.pruner, self._build, self._deploy, self.fitting)
        original, metrics = (
            self._runtime.open(job.input_model / MODEL_FILE, job.device),
            [Metric.SNR, *[Metric.AGREEMENT] * decides],
        )
        search = PruningSearch(self.pruner, trials, original, self.searching, metrics, card.labels, self._progress)
        return search, search.with_measured_errors(search.timed_costs(), self._objective, share)

    def write(self, chosen: Chosen, folder: Path) -> Callable[..., PruneSummary]:
        """Saves the model. Its summary then lacks only the check."""
        save_graph(self._build(chosen.plan), folder / MODEL_FILE)
        quantizing = self.job.settings.quantizing
        return partial(
            PruneSummary,
            kept=self.pruner.kept_share(chosen.plan),
            multiply_adds=round(sum(work.multiply_adds for work in self.pruner.work)),
            fitted_samples=len(self.fitting),
            curve_samples=len(self.searching),
            scheme=quantizing.settings.scheme if quantizing else None,
            layers=pruned_layers(self.pruner, chosen.plan),
            curve=chosen.curve,
            budget=chosen.budget,
        )

    def _build(self, plan: Plan) -> ir.Model:
        built = self.pruner.build(plan)
        if self._is_widened:
            narrow_constants(built, rounding=True)
        return built

    def _deploy(self, path: Path, calibrating: Samples | None) -> Runnable:
        quantizing, device = self.job.settings.quantizing, self.job.device
        if quantizing is None or calibrating is None:
            return self._runtime.open(path, device)
        copy_companions(self.job.input_model, path.parent)  # a quantizer may read them
        quantizer = self._runtime.open_quantizer(path, replace(quantizing.settings, automatic=None), device)
        return quantizer.calibrated([{}], calibrating, silent).open_lowered({}, silent)


def run(job: StepJob[PruneSettings], context: Context) -> Outcome:
    settings, pruning = job.settings, _Pruning(job, context.progress)
    search, costs = pruning.search(settings.keep or _USUAL_SHARE)
    if settings.keep is None:
        count = settings.quantizing.num_samples if settings.quantizing else ALL_SAMPLES
        calibrating = step_samples(replace(job, num_samples=count))
        assert calibrating is not None
        chosen = search.within(settings.budget, costs, pruning.confirming, calibrating)
    else:
        chosen = search.keeping(settings.keep, costs)
    del search
    return _checked(job, pruning.write(chosen, context.output), pruning.confirming, context)


def ladder(job: LadderJob, context: Context) -> Outcome:
    """A folder for each share that can be reached. No curve is measured, since the sweep's trials are one."""
    pruning = _Pruning(job.step, context.progress)
    _, costs = pruning.search(statistics.median(job.shares))
    plans, least = plans_keeping(job.shares, costs)
    for done, (share, plan) in enumerate(zip(job.shares, plans, strict=False)):
        context.progress("Pruning", done, len(plans))
        (folder := context.output / str(share)).mkdir()
        summary = pruning.write(Chosen(plan, []), folder)(check=OutputCheck(0, False, {}))
        (folder / _SUMMARY_FILE).write_text(json.dumps(as_stored(summary)))
    (context.output / _LEAST_FILE).write_text(str(least))
    return Outcome()


def rung(job: RungJob, context: Context) -> Outcome:
    if not (folder := job.ladder / str(job.share)).is_dir():
        raise unreachable(float((job.ladder / _LEAST_FILE).read_text()))
    for file in folder.glob(f"{MODEL_FILE}*"):
        shutil.copyfile(file, context.output / file.name)
    summary = TypeAdapter(PruneSummary).validate_json((folder / _SUMMARY_FILE).read_bytes())
    return _checked(job.step, partial(replace, summary), _split(job.step)[2], context)


def keep_all(job: NoJob, context: Context) -> Outcome:
    return Outcome(highlights=["Kept every layer"])


def _checked(
    job: StepJob[PruneSettings], summarize: Callable[..., PruneSummary], samples: Samples, context: Context
) -> Outcome:
    copy_companions(job.input_model, context.output)
    source, result = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    check, findings = check_onnx(source, result, samples, job.device, context.progress, _CURE, count=_MOST_HELD_BACK)
    summary = summarize(check=check)
    unmet = ["; ".join(summary.budget.verdicts)] if summary.budget and not summary.budget.met else []
    warnings, ruined = [*findings.warnings, *_warnings(summary)], findings.explained(lambda: _CURE).ruined
    return Outcome(as_stored(summary), warnings, [*_highlights(summary), *describe_check(check)], unmet, ruined)


def _split(job: StepJob[PruneSettings]) -> tuple[Samples, Samples, Samples]:
    """The samples to fit to, to search on, and to confirm with."""
    settings, card = job.settings, read_card(job.input_model)
    samples = step_samples(job, labelled=any(limit.metric.needs_labels for limit in settings.budget))
    assert samples is not None
    if settings.budget:
        by_token = card.task in (Task.TOKEN_CLASSIFICATION, Task.FILL_MASK)
        masks = [batch.token_mask for batch in samples.take(_MOST_HELD_BACK).batches()] if by_token else []
        tokens = [int(row.sum()) for mask in masks if mask is not None for row in mask if row.any()]
        each = samples_needed(settings.budget, sum(tokens) / len(tokens) if tokens else 1)
        return split_samples(samples, settings.budget, ("budget",), max(each, _FEWEST_SAMPLES))
    if len(samples) < _FEWEST_SAMPLES:
        problem = f"Pruning needs at least {_FEWEST_SAMPLES} calibration samples, and has {len(samples)}."
        raise SettingError(problem, "Add samples. A hundred or more give a much better result.", key=("keep",))
    fitting, held_back = samples.holding_back(min(max(len(samples) // 8, 2), _MOST_HELD_BACK))
    return fitting, held_back, held_back


def _highlights(summary: PruneSummary) -> Iterator[str]:
    before, after = Counter[str](), Counter[str]()
    for layer in summary.layers:
        before[layer.method], after[layer.method] = (
            before[layer.method] + layer.before,
            after[layer.method] + layer.after,
        )
    parts = [f"{after[each]:,} of {before[each]:,} {each}" for each in ("neurons", "heads", "channels") if before[each]]
    if merged := [layer for layer in summary.layers if layer.method == "tokens"]:
        parts.append(f"{merged[-1].after} of {merged[0].before} tokens at the end")
    if factored := sum(layer.method == "low_rank" and layer.after < layer.before for layer in summary.layers):
        parts.append(f"{factored} layers at a lower rank")
    yield f"Kept {summary.kept:.1%} of the multiply-adds: {', '.join(parts) or 'every layer'}"
    for point in (point for point in summary.curve if point.chosen):
        yield f"{point.speedup:.2f}x as fast as without pruning, in {summary.scheme or 'float'}"
    yield from (f"Budget: {text}" for text in (summary.budget.verdicts if summary.budget else ()))


def _warnings(summary: PruneSummary) -> Iterator[str]:
    if summary.budget and summary.budget.met and not summary.budget.confirmed:
        yield UNCONFIRMED
    if summary.budget and summary.budget.met and summary.kept == 1:
        yield "The budget leaves no room to prune. Loosen it, or add calibration samples, which narrow its margin."
