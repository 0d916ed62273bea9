"""The search: the baseline, mixes of whole partitions, and then, if asked, their refinement."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from np_cli.errors import SettingError
from np_cli.machine.devices import CPU
from np_cli.progress import Progress, silent
from np_cli.search.candidates import best_candidate, list_candidates, next_candidate
from np_cli.search.discovery import check_model
from np_cli.search.emulation.torch_engine import TorchEmulator, open_weights
from np_cli.search.evaluations import NATIVE, Emulator, Evaluator, SavedResults
from np_cli.search.export_formats import first_conv1d, refusal
from np_cli.search.layout import ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import FP6_WARNING, Mode, Partition
from np_cli.search.refine import frontier_of, refine
from np_cli.search.results import MixTrial, SearchResult, SearchStage
from np_cli.search.roofline.scorer import Estimate, Roofline
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.samples import SearchData, Texts, load_samples
from np_cli.search.sensitivity import measure_sensitivity
from np_cli.search.settings import EngineOptions, SearchSettings, TextMetric
from np_cli.search.source import SourceCheckpoint
from np_cli.search.verdicts import DropBudget, why_coarse, why_unusable
from np_cli.summaries.search import stage_label


@dataclass(frozen=True)
class SearchContext:
    saved: Path  # the folder to resume from, which the same model, data and engine must have made
    devices: tuple[str, ...] = (CPU,)  # one for each tensor-parallel rank
    progress: Progress = silent
    trust_code: bool = False


def search(checkpoint: Path, settings: SearchSettings, texts: Texts, context: SearchContext) -> SearchResult:
    context.progress("Reading the model's layout and the data", 0, 0)
    if backend := settings.engine.backend:
        context = replace(context, devices=import_module(backend).select_devices(context.devices))
    source = _source(checkpoint, settings, context.trust_code)
    samples = load_samples(settings, checkpoint, texts, context.saved, trust_code=context.trust_code)
    usable, warnings = settings.narrowed(has_calibration=samples.calibration is not None)
    layout, roofline = source.layout, Roofline(source.layout, usable)
    candidates = roofline.rank(_candidates(layout, settings, usable, warnings))
    budget = DropBudget(settings.max_drop, is_relative=settings.metric is not TextMetric.KLD)
    # First, while the engine does not yet hold the GPU.
    errors = _sensitivities(source, samples, usable, context) if settings.refine else {}
    trials: list[MixTrial] = []
    with ExitStack() as stack:
        start = partial(_start_engine, stack, source, settings, samples.max_length, context)
        evaluator = Evaluator(layout, samples, start, SavedResults(context.saved), context.progress)

        def try_mix(stage: SearchStage, mix: Mix) -> MixTrial:
            indices = samples.held_back if stage is SearchStage.CONFIRM else samples.chosen_on
            title = f"Evaluation {len(trials) + 1} ({stage_label(stage)}), {mix.label}"
            verdict = evaluator.verdict(mix, indices, budget, title)
            if stage is SearchStage.CONFIRM and verdict.passed:
                verdict = evaluator.settled(mix, indices, budget, title)
            stopped_early = verdict.samples < len(indices)
            trials.append(MixTrial(stage, roofline.estimate(mix), verdict, stopped_early))
            return trials[-1]

        def settle(winner: MixTrial) -> MixTrial:
            position, mix = trials.index(winner), winner.estimate.mix
            title = f"Evaluation {position + 1} (more samples), {mix.label}"
            trials[position] = replace(winner, verdict=evaluator.settled(mix, samples.chosen_on, budget, title))
            return trials[position]

        baseline, best = evaluator.baseline(samples.chosen_on), None
        judged = [part for part in (samples.chosen_on, samples.held_back) if part and budget.is_relative]
        unusable = next(filter(None, (why_unusable(evaluator.baseline(part)) for part in judged)), None)
        if not unusable:
            best = _try_partitions(candidates, _anchor(candidates, roofline, usable), settings, try_mix, settle)
        if not unusable and settings.refine:
            frontier = frontier_of(layout, roofline, errors, settings.export_format)
            best = refine(layout, roofline, frontier, best, budget, try_mix)
        mix = evaluator.calibrated(best.estimate.mix) if best else None
    warnings += filter(None, [samples.shortfall, None if unusable else why_coarse(baseline, budget)])
    native = roofline.estimate(NATIVE)
    warnings += _warnings_about(best, native, usable) if best else ()
    unmet = unusable or (None if best else _why_none(trials, len(candidates), budget))
    return SearchResult(
        settings, budget, baseline, native, tuple(candidates), tuple(trials), best, mix, tuple(warnings), unmet
    )


def check_exportable(checkpoint: Path, settings: SearchSettings, trust_code: bool) -> None:
    """Raises before the search starts if none of its candidates could be exported."""
    settings = replace(settings, export_best_model=True)
    _candidates(_source(checkpoint, settings, trust_code).layout, settings, *settings.narrowed())


def _source(checkpoint: Path, settings: SearchSettings, trust_code: bool) -> SourceCheckpoint:
    check_model(checkpoint)
    source = SourceCheckpoint(checkpoint, trust_code)
    if settings.export_best_model or settings.engine.backend:
        for group in source.layout.groups:
            source.fused_layers(group)  # refuses tensors that np cannot quantize as they are stored
    return source


def _sensitivities(
    source: SourceCheckpoint, samples: SearchData, usable: RooflineSettings, context: SearchContext
) -> dict[str, dict[str, float]]:
    if (windows := samples.calibration) is None:
        problem = "Refining measures sensitivity on calibration text, and the data has none to spare."
        raise SettingError(problem, "Name a text as `calibration`.", key=("refine",))

    def measure() -> dict[str, dict[str, float]]:
        weights = open_weights(source.folder, context.devices[0], context.trust_code)
        return measure_sensitivity(weights, source.layout, windows, usable, context.progress)

    return SavedResults(context.saved).cached("sensitivity", measure)


def _candidates(
    layout: ModelLayout, settings: SearchSettings, usable: RooflineSettings, warnings: list[str]
) -> list[Mix]:
    listed, left_out = list_candidates(layout, usable.modes, usable.tensor_parallel_size, usable.kv_cache_quant)
    warnings += left_out
    reasons = [(mix, refusal(settings.export_format, layout, mix)) for mix in listed if mix.used_modes]
    mixes = [mix for mix, why in reasons if not why]
    reason = next((why for _, why in reasons if why), None)
    if reason and not mixes and not settings.export_best_model:
        warnings.append(f"No candidate could be exported: {reason}.")
        mixes = [mix for mix, _ in reasons]
    elif reason:
        warnings.append(f"{len(reasons) - len(mixes)} candidates are removed: {reason}.")
    if settings.refine and settings.export_best_model and (conv1d := first_conv1d(layout.groups)):
        problem = f"Refining may quantize {conv1d}, a Conv1D, which neither format describes."
        raise SettingError(problem, "Leave it out, to search without an export.", key=("export_best_model",))
    if not mixes:
        problem = " ".join(("No candidate is left to evaluate.", *warnings))
        if reason:
            raise SettingError(problem, "Leave it out, to search without an export.", key=("export_best_model",))
        raise SettingError(problem, "Allow another mode, such as ptpc_fp8.", key=("modes",))
    return mixes


def _anchor(candidates: Sequence[Estimate], roofline: Roofline, usable: RooflineSettings) -> int:
    """The candidate to try first: the GPU's usual mix, or else the one that is nearest to it in speed."""
    mode = Mode.MXFP4 if Mode.MXFP4 in usable.hardware.modes else Mode.PTPC_FP8
    usual = roofline.estimate(Mix({Partition.MLP: mode}))

    def distance(index: int) -> tuple[float, bool]:
        each = candidates[index]
        quantized = {partition: mode for partition, mode in each.mix.modes.items() if mode is not Mode.NATIVE}
        return abs(each.decode_tokens_per_second - usual.decode_tokens_per_second), quantized != usual.mix.modes

    return min(range(len(candidates)), key=distance)


def _try_partitions(
    candidates: Sequence[Estimate],
    anchor: int,
    settings: SearchSettings,
    try_mix: Callable[[SearchStage, Mix], MixTrial],
    settle: Callable[[MixTrial], MixTrial],
) -> MixTrial | None:
    """The fastest mix that certainly passes. One that more samples leave uncertain fails, and the search goes on."""
    trials: dict[int, MixTrial] = {}
    passed: dict[int, bool] = {}
    while True:
        index = next_candidate(passed, len(candidates), anchor, exhaustive=settings.exhaustive)
        if index is not None and len(trials) != settings.max_configs:
            trials[index] = try_mix(SearchStage.PARTITIONS, candidates[index].mix)
            passed[index] = trials[index].verdict.passed
        elif (best := best_candidate(passed)) is None:
            return None
        elif settings.refine or trials[best].verdict.is_certain_pass:  # refining confirms it on other samples
            return trials[best]
        else:
            trials[best] = settle(trials[best])
            passed[best] = trials[best].verdict.is_certain_pass


def _start_engine(
    stack: ExitStack, source: SourceCheckpoint, settings: SearchSettings, max_length: int, context: SearchContext
) -> Emulator:
    context.progress(f"Loading the model in {settings.engine.name}", 0, 0)
    devices, trust_code = context.devices, context.trust_code
    if not settings.engine.backend:
        return TorchEmulator(source, devices[0], trust_code, taps_cache=settings.roofline.kv_cache_quant)
    options = EngineOptions(devices, max_length, settings.gpu_memory_utilization, trust_code)
    return stack.enter_context(import_module(settings.engine.backend).start_emulator(source, options))


def _warnings_about(best: MixTrial, native: Estimate, usable: RooflineSettings) -> Iterator[str]:
    mix = best.estimate.mix
    if best.estimate.decode_tokens_per_second <= native.decode_tokens_per_second:
        yield "By the estimate, the best mix decodes no faster than the original model."
    if Mode.MXFP6_E2M3 in mix.used_modes:
        yield FP6_WARNING
    if not best.estimate.fits:
        yield f"The best mix leaves room for {best.estimate.largest_batch} requests at once, not {usable.batch}."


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
