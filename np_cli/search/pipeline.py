"""The search: the baseline, mixes of whole partitions, and then, if asked, their refinement."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from np_cli.errors import first_names
from np_cli.machine.devices import CPU
from np_cli.progress import Progress, silent
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.calibration import calibrate_weights
from np_cli.search.discovery import check_model
from np_cli.search.emulation.torch_engine import TorchEmulator, open_weights
from np_cli.search.evaluations import NATIVE, Emulator, Evaluator, SavedResults
from np_cli.search.layout import ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.search.plan import SearchPlan, plan_search
from np_cli.search.refine import frontier_of, refine
from np_cli.search.results import MixTrial, SearchResult, SearchStage
from np_cli.search.roofline.caveats import lack_of_room
from np_cli.search.roofline.scorer import Estimate, Roofline
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.samples import SearchData, Texts, load_samples
from np_cli.search.sensitivity import measure_sensitivity
from np_cli.search.settings import EngineOptions, SearchSettings, TextMetric, Walk
from np_cli.search.source import SourceCheckpoint
from np_cli.search.verdicts import DropBudget, MixVerdict, why_coarse, why_unusable
from np_cli.search.walk import AdaptiveOrder, Order, find_anchor, next_adjacent, walk
from np_cli.search.weights import MixWeights
from np_cli.summaries.search import Deployment, stage_label


@dataclass(frozen=True)
class SearchContext:
    saved: Path  # the folder to resume from, which the same model, data and engine must have made
    devices: tuple[str, ...] = (CPU,)  # one for each tensor-parallel rank
    progress: Progress = silent
    trust_code: bool = False
    frees_devices: bool = False  # for an engine that starts afterwards


def search(checkpoint: Path, settings: SearchSettings, texts: Texts, context: SearchContext) -> SearchResult:
    context.progress("Reading the model's layout and the data", 0, 0)
    if backend := settings.engine.backend:
        context = replace(context, devices=import_module(backend).select_devices(context.devices))
    check_model(checkpoint)
    source = SourceCheckpoint(checkpoint, context.trust_code)
    if backend:
        import_module(backend).engine_arguments(settings.engine_arguments)
    samples = load_samples(settings, checkpoint, texts, context.saved, trust_code=context.trust_code)
    plan = _plan(source, settings, samples.calibration is not None)
    settings, usable, layout = plan.settings, plan.usable, source.layout
    roofline = Roofline(layout, usable)
    candidates, native = roofline.rank(plan.mixes), roofline.estimate(NATIVE)
    budget = DropBudget(settings.max_drop, is_relative=settings.metric is not TextMetric.KLD)
    # These two come first, while the engine does not yet hold the GPUs.
    weights = _weights(source, plan, samples, context)
    errors = _sensitivities(weights, plan, samples, context) if settings.refine else {}
    rounds_queries = usable.server.rule(PRECISIONS[Mode.FP8], layout.cache_kind).rounds_queries
    with ExitStack() as stack:
        start = partial(_start_engine, stack, weights, settings, samples.max_length, context)
        evaluator = Evaluator(layout, samples, start, SavedResults(context.saved), context.progress)
        trials = _Trials(evaluator, roofline, budget, rounds_queries)
        baseline, best = evaluator.baseline(samples.chosen_on), None
        judged = [part for part in (samples.chosen_on, samples.held_back) if part and budget.is_relative]
        unusable = next(filter(None, (why_unusable(evaluator.baseline(part)) for part in judged)), None)
        if not unusable:
            best = trials.walk(candidates, _order(candidates, roofline, settings, samples), settings)
        if not unusable and settings.refine:
            frontier = frontier_of(layout, roofline, errors, usable.server.format)
            best = refine(layout, roofline, frontier, best, budget, trials.make)
        mix = evaluator.calibrated(best.estimate.mix) if best else None
    mix = weights.claimed_by(mix) if mix and plan.algorithm is Algorithm.GPTQ else mix
    warnings = [*plan.warnings, *filter(None, [samples.shortfall, None if unusable else why_coarse(baseline, budget)])]
    warnings += _warnings_about(best.estimate, native, layout, usable) if best else ()
    warnings += _warnings_about_rounding(weights, mix) if mix else ()
    unmet = unusable or (None if best else _why_none(trials.made, len(candidates), budget))
    found = baseline, native, tuple(candidates), tuple(trials.made), best, mix, tuple(warnings), unmet, plan.algorithm
    deployment = _deployment(settings, layout, best.estimate if best else native, context.trust_code)
    return SearchResult(settings, budget, *found, deployment, weights)


def check_exportable(checkpoint: Path, settings: SearchSettings, trust_code: bool) -> None:
    """Raises before the search starts if none of its candidates could be exported."""
    check_model(checkpoint)
    _plan(SourceCheckpoint(checkpoint, trust_code), replace(settings, export_best_model=True), True)


class _Trials:
    def __init__(self, evaluator: Evaluator, roofline: Roofline, budget: DropBudget, rounds_queries: bool) -> None:
        self._evaluator, self._roofline, self._budget = evaluator, roofline, budget
        self._rounds_queries = rounds_queries
        self.made: list[MixTrial] = []

    def make(self, stage: SearchStage, mix: Mix) -> MixTrial:
        evaluator, mix = self._evaluator, replace(mix, rounds_queries=self._rounds_queries and mix.kv_cache is Mode.FP8)
        indices = evaluator.samples.held_back if stage is SearchStage.CONFIRM else evaluator.samples.chosen_on
        title = f"Evaluation {len(self.made) + 1} ({stage_label(stage)}), {mix.label}"
        verdict = evaluator.verdict(mix, indices, self._budget, title)
        if stage is SearchStage.CONFIRM and verdict.passed:
            verdict = evaluator.settled(mix, indices, self._budget, title)
        self.made.append(MixTrial(stage, self._roofline.estimate(mix), verdict, verdict.samples < len(indices)))
        return self.made[-1]

    def walk(self, candidates: Sequence[Estimate], order: Order, settings: SearchSettings) -> MixTrial | None:
        places: dict[int, int] = {}

        def evaluate(index: int) -> MixVerdict:
            places[index] = len(self.made)
            return self.make(SearchStage.PARTITIONS, candidates[index].mix).verdict

        def settle(index: int) -> MixVerdict:
            trial, evaluator = self.made[places[index]], self._evaluator
            title = f"Evaluation {places[index] + 1} (more samples), {trial.estimate.mix.label}"
            verdict = evaluator.settled(trial.estimate.mix, evaluator.samples.chosen_on, self._budget, title)
            self.made[places[index]] = replace(trial, verdict=verdict)
            return verdict

        # Refining confirms the winner on other samples.
        best = walk(order, evaluate, None if settings.refine else settle, settings.max_configs)
        return None if best is None else self.made[places[best]]


def _plan(source: SourceCheckpoint, settings: SearchSettings, has_calibration: bool) -> SearchPlan:
    plan = plan_search(source.layout, settings, has_calibration)
    if settings.export_best_model or settings.engine.backend:
        for group in plan.choices:
            source.fused_layers(group)  # refuses tensors that np cannot quantize as they are stored
    return plan


def _weights(source: SourceCheckpoint, plan: SearchPlan, samples: SearchData, context: SearchContext) -> MixWeights:
    def progress(activity: str, done: int, total: int) -> None:
        context.progress(f"GPTQ for each format: {activity[0].lower()}{activity[1:]}", done, total)

    if plan.algorithm is Algorithm.RTN or samples.calibration is None:
        return MixWeights(source)
    choices = {group: modes for group, modes in plan.choices.items() if modes and source.has_layers(group)}
    work = source, choices, samples.calibration, context.saved / "gptq"
    return calibrate_weights(*work, context.devices, context.trust_code, progress) if choices else MixWeights(source)


def _sensitivities(
    weights: MixWeights, plan: SearchPlan, samples: SearchData, context: SearchContext
) -> dict[str, dict[str, float]]:
    def measure() -> dict[str, dict[str, float]]:
        assert samples.calibration is not None
        loader = open_weights(weights.source.folder, context.devices[0], context.trust_code)
        return measure_sensitivity(loader, weights, plan.choices, samples.calibration, context.progress)

    return SavedResults(context.saved).cached("sensitivity", measure)


def _order(candidates: Sequence[Estimate], roofline: Roofline, settings: SearchSettings, samples: SearchData) -> Order:
    anchor = find_anchor(candidates, roofline, settings.roofline.hardware.default_modes)
    if settings.exhaustive or settings.walk is Walk.ADJACENT:
        return lambda passed, _: next_adjacent(passed, len(candidates), anchor, exhaustive=settings.exhaustive)
    most_samples = len(samples.chosen_on) + len(samples.reserve)
    native, most = roofline.estimate(NATIVE), settings.most_evaluations(len(candidates))
    return AdaptiveOrder(candidates, native, anchor, settings.max_drop, most_samples, most)


def _start_engine(
    stack: ExitStack, weights: MixWeights, settings: SearchSettings, max_length: int, context: SearchContext
) -> Emulator:
    context.progress(f"Loading the model in {settings.engine.name}", 0, 0)
    devices, trust_code = context.devices, context.trust_code
    if not settings.engine.backend:
        return TorchEmulator(weights, devices[0], trust_code, taps_cache=settings.roofline.kv_cache_quant)
    memory, arguments = settings.roofline.gpu_memory_utilization, settings.engine_arguments
    options = EngineOptions(devices, max_length, memory, trust_code, arguments, context.frees_devices)
    return stack.enter_context(import_module(settings.engine.backend).start_emulator(weights, options, context.saved))


def _deployment(settings: SearchSettings, layout: ModelLayout, served: Estimate, trust_code: bool) -> Deployment:
    roofline = settings.roofline
    return Deployment(
        roofline.hardware.architecture,
        roofline.serving().vllm_version,
        roofline.tensor_parallel_size,
        served.batch or roofline.batch,
        settings.gpu_memory_utilization,
        served.largest_batch * (roofline.isl + roofline.osl) < layout.positions,
        trust_code,
        settings.engine_arguments,
    )


def _warnings_about(best: Estimate, native: Estimate, layout: ModelLayout, usable: RooflineSettings) -> Iterator[str]:
    if best.decode_tokens_per_second <= native.decode_tokens_per_second and bool(best.batch) == bool(native.batch):
        yield "By the estimate, the best mix decodes no faster than the original model."
    if not best.fits:
        yield f"The best mix does not fit {lack_of_room(layout, usable, best)}"


def _warnings_about_rounding(weights: MixWeights, mix: Mix) -> Iterator[str]:
    groups = [each for each in weights.source.layout.groups if mix.mode_of(each) is not Mode.NATIVE]
    if missed := [each.name for each in groups if mix.algorithm is Algorithm.GPTQ and not weights.has_all(each, mix)]:
        yield f"GPTQ did not reach all of {first_names(missed)}, so the rest is rounded to nearest."


def _why_none(trials: Sequence[MixTrial], candidates: int, budget: DropBudget) -> str:
    limit = budget.show(budget.max_drop)
    confirming = [trial for trial in trials if trial.stage is SearchStage.CONFIRM]
    finalists = confirming or [trial for trial in trials if trial.stage is SearchStage.PARTITIONS]
    if uncertain := [trial for trial in finalists if trial.verdict.passed]:
        return _why_uncertain(min(uncertain, key=lambda trial: trial.verdict.drop_interval[1]), budget)
    if confirming:
        least = budget.show(min(trial.verdict.drop for trial in confirming))
        return f"No candidate passes on the held-back samples: the least drop is {least}, and {limit} is allowed."
    nearest = min(trials, key=lambda trial: trial.verdict.drop)
    return (
        f"No candidate passes, of the {len(finalists)} evaluated among {candidates}. "
        f"The nearest, {nearest.estimate.mix.label}, drops {budget.show(nearest.verdict.drop)}, and {limit} is allowed."
    )


def _why_uncertain(nearest: MixTrial, budget: DropBudget) -> str:
    verdict, show = nearest.verdict, budget.show
    found = f"No candidate is certain to be within {show(budget.max_drop)}. {nearest.estimate.mix.label} drops "
    if verdict.samples == 1:
        return f"{found}{show(verdict.drop)} on a single sample, which gives no interval. Give more data."
    return (
        f"{found}{show(verdict.drop)} on {verdict.samples} samples, but the drop may be as large as "
        f"{show(verdict.drop_interval[1])}. Give more data, or raise `max_drop`."
    )
