"""The adapter of graph_prune."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from np_cli.data.card import MODEL_FILE, ModelCard, copy_companions, read_card
from np_cli.data.dataset import DataSet
from np_cli.data.descriptions import ALL_SAMPLES, Task
from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.measure.metrics import Metric
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.onnx.half import has_half_weights, narrow_constants, widen
from np_cli.models.session import Runnable
from np_cli.progress import silent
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
from np_cli.search.graph.pruning import PruningSearch, samples_needed
from np_cli.search.graph.pruning_trials import Trials
from np_cli.steps.jobs import Context, Outcome, StepJob
from np_cli.steps.samples import step_samples
from np_cli.summaries.graph_prune import PruneSummary
from np_cli.summaries.stored import as_stored
from np_cli.targets.lookup import graph_support

_FEWEST_SAMPLES = 8
_USUAL_SHARE = 0.65  # near which a budget is taken to end, when the methods' errors are measured
_MOST_HELD_BACK = 32  # with `keep`: an eighth of the samples, for the output check and the curve
_CLASSIFYING = (Task.IMAGE_CLASSIFICATION, Task.TEXT_CLASSIFICATION, Task.TOKEN_CLASSIFICATION, Task.FILL_MASK)
_CURE = "Raise `keep`, or state a `budget` in its place."


def run(job: StepJob[PruneSettings], context: Context) -> Outcome:
    settings, progress, card = job.settings, context.progress, read_card(job.input_model)
    source, destination = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    runtime = graph_support(job.target).runtime
    samples = step_samples(job, labelled=any(limit.metric.needs_labels for limit in settings.budget))
    assert samples is not None
    fitting, searching, confirming = _split(samples, settings, card)

    progress("Reading the model", 0, 0)
    model = modernize(load_graph(source))
    if is_widened := has_half_weights(model):
        widen(model)
    runtime.separate_own_operators(model)
    graph = FloatGraph(model)
    sites, objective = find_sites(graph, settings.methods), Objective(card.task in _CLASSIFYING)
    pruner = fit_pruner(graph, sites, objective, fitting, searching, job.device, progress)

    def build(plan: Plan) -> ir.Model:
        built = pruner.build(plan)
        if is_widened:
            narrow_constants(built, rounding=True)
        return built

    def deploy(path: Path, calibrating: Samples | None) -> Runnable:
        if settings.quantizing is None or calibrating is None:
            return runtime.open(path, job.device)
        copy_companions(job.input_model, path.parent)  # a quantizer may read them
        quantizer = runtime.open_quantizer(path, replace(settings.quantizing.settings, automatic=None), job.device)
        return quantizer.calibrated([{}], calibrating, silent).open_lowered({}, silent)

    progress("Timing each method", 0, 0)
    metrics = [
        Metric.SNR,
        *[Metric.AGREEMENT] * (card.task in _CLASSIFYING or any("int" in port.dtype for port in card.outputs)),
    ]
    trials, original = Trials(pruner, build, deploy, fitting), runtime.open(source, job.device)
    search = PruningSearch(pruner, trials, original, searching, metrics, card.labels, progress)
    costs = search.with_measured_errors(search.timed_costs(), objective, settings.keep or _USUAL_SHARE)
    if settings.keep is None:
        count = settings.quantizing.num_samples if settings.quantizing else ALL_SAMPLES
        chosen = search.within(
            settings.budget, costs, confirming, step_samples(replace(job, num_samples=count)) or samples
        )
    else:
        chosen = search.keeping(settings.keep, costs)
    del search, trials, original

    save_graph(build(chosen.plan), destination)
    copy_companions(job.input_model, context.output)
    check, findings = check_onnx(source, destination, confirming, job.device, progress, _CURE, count=_MOST_HELD_BACK)
    summary = PruneSummary(
        kept=pruner.kept_share(chosen.plan),
        multiply_adds=round(sum(work.multiply_adds for work in pruner.work)),
        fitted_samples=len(fitting),
        curve_samples=len(searching),
        scheme=settings.quantizing.settings.scheme if settings.quantizing else None,
        layers=pruned_layers(pruner, chosen.plan),
        curve=chosen.curve,
        budget=chosen.budget,
        check=check,
    )
    unmet = ["; ".join(chosen.budget.verdicts)] if chosen.budget and not chosen.budget.met else []
    warnings, ruined = [*findings.warnings, *_warnings(summary)], findings.explained(lambda: _CURE).ruined
    return Outcome(as_stored(summary), warnings, [*_highlights(summary), *describe_check(check)], unmet, ruined)


def _split(samples: DataSet, settings: PruneSettings, card: ModelCard) -> tuple[Samples, Samples, Samples]:
    """The samples to fit to, to search on, and to confirm with."""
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
    speedup = next(point.speedup for point in summary.curve if point.chosen)
    yield f"{speedup:.2f}x as fast as without pruning, in {summary.scheme or 'float'}"
    yield from (f"Budget: {text}" for text in (summary.budget.verdicts if summary.budget else ()))


def _warnings(summary: PruneSummary) -> Iterator[str]:
    if summary.budget and summary.budget.met and not summary.budget.confirmed:
        yield UNCONFIRMED
    if summary.budget and summary.budget.met and summary.kept == 1:
        yield "The budget leaves no room to prune. Loosen it, or add calibration samples, which narrow its margin."
