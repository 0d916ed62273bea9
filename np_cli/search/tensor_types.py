"""A type for each tensor: the least error that fits a size, or the smallest file that meets a budget on KLD."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from np_cli.errors import SettingError
from np_cli.formats.precision import Precision
from np_cli.measure.metrics import Metric
from np_cli.measure.scores import Scores, paired
from np_cli.progress import Progress, silent
from np_cli.quantize.llm.hessians import HELD_OUT
from np_cli.quantize.llm.layers import table_names
from np_cli.quantize.llm.output_check import window_divergences
from np_cli.quantize.llm.pipeline import ChosenTypes, quantize_checkpoint
from np_cli.quantize.llm.plan import LayerPlan, plan_layers
from np_cli.quantize.llm.settings import LlmSettings
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Sample
from np_cli.quantize.llm.summary import QuantizedCheckpoint
from np_cli.quantize.llm.writer import CheckpointWriter
from np_cli.search.greedy import cheapest_changes
from np_cli.search.tensor_errors import Errors, estimate_errors
from np_cli.summaries.advanced_quantize import SizeTrial

FEWEST_HELD_BACK = 4  # windows
_ROUNDS = 4
_CLOSE_ENOUGH = 0.8  # of the budget; a file at the budget would be smaller by about a sixth of a bit a weight
_AIM = 0.93
_SMALLER_HEAD_COSTS = 0.03  # KLD; more than a bit less for each of a head's weights adds

Types = dict[str, Precision | None]
"""By the name of the weight, which routed experts share. None is a 16-bit float."""


@dataclass(frozen=True)
class Offers:
    """The types that each weight may take, with their bytes."""

    plan: LayerPlan
    sizes: Mapping[str, Mapping[Precision | None, float]]
    other_bytes: float  # the rest of the file

    def size_of(self, types: Types) -> float:
        return self.other_bytes + sum(self.sizes[name][each] for name, each in types.items())

    def extreme(self, choose: Callable[..., Precision | None]) -> Types:
        return {name: choose(sizes, key=sizes.get) for name, sizes in self.sizes.items()}

    def by_layer(self, types: Types) -> dict[str, Precision | None]:
        return {layer.name: types[layer.parameter] for layer in self.plan.layers if layer.parameter in types}


def offers_for(plan: LayerPlan, settings: LlmSettings) -> Offers:
    """Refuses a size that no choice of types reaches. No weight is read."""
    assert settings.precision is not None
    types = [replace(each, weight_range=settings.precision.weight_range) for each in settings.target.tensor_types]
    ruled, sizes, planned = plan.ruled, dict[str, dict[Precision | None, float]](), {}
    for layer, precision in plan.quantized.values():
        if layer.name not in ruled:
            count, columns = plan.model.get_parameter(layer.parameter).numel(), layer.shape[1]
            fitting = (each for each in types if columns % each.weights.row_multiple == 0)
            sizes[layer.parameter] = {each: each.weights.size_bytes(count / columns, columns) for each in fitting}
            if layer.block is None:  # only then are a head's inputs not rounded
                sizes[layer.parameter][None] = 2 * count
            planned[layer.parameter] = precision.weights.size_bytes(count / columns, columns)
    offers = Offers(plan, sizes, _writer(plan, settings, "cpu").planned_bytes() - sum(planned.values()))
    if settings.max_bytes is not None and (least := offers.size_of(offers.extreme(min))) > settings.max_bytes:
        megabytes = math.ceil(least / 1e5) / 10
        problem = f"The smallest file of this model takes {megabytes:,} MB."
        raise SettingError(problem, f"Write `max_size: {megabytes} MB` or more.", key=("max_size",))
    return offers


def allocate(offers: Offers, errors: Errors, max_bytes: float) -> Types:
    """The types with the least error that fit. The largest tensor's are each tried, as its steps dwarf the others'."""
    smallest = offers.extreme(min)
    if not smallest:
        return {}
    largest = max(smallest, key=lambda name: offers.sizes[name][smallest[name]])
    starts = (smallest | {largest: each} for each in offers.sizes[largest])
    found = (_filled(offers, errors, each, largest, max_bytes) for each in starts if offers.size_of(each) <= max_bytes)
    return min(found, key=partial(_total, errors))


def _filled(offers: Offers, errors: Errors, start: Types, fixed: str, max_bytes: float) -> Types:
    """Spends the bytes that are left on whichever change lowers the error most for each."""
    sizes, types, room = offers.sizes, dict(start), max_bytes - offers.size_of(start)
    free = [name for name in start if name != fixed]
    widest = max((max(sizes[name].values()) for name in free), default=0)

    def better(name: str, held: Precision | None) -> list[Precision | None]:
        fitting = (each for each, size in sizes[name].items() if size - sizes[name][held] <= room)
        return [each for each in fitting if errors[name][each] < errors[name][held]]

    def price(name: str, old: Precision | None, new: Precision | None) -> float:
        return (errors[name][new] - errors[name][old]) / max(sizes[name][new] - sizes[name][old], 1e-6)

    def crowded(changed: str) -> Sequence[str]:
        return free if room < widest else ()

    for name, old, new in cheapest_changes({name: start[name] for name in free}, better, price, affected=crowded):
        types[name], room = new, room - sizes[name][new] + sizes[name][old]
    return types


def _total(errors: Errors, types: Types) -> float:
    return sum(errors[name][each] for name, each in types.items())


def _smallest_within(offers: Offers, errors: Errors, most: float) -> Types:
    """The smallest choice whose estimated error is at most this, or else the one with the least."""
    low, high = (offers.size_of(offers.extreme(each)) for each in (min, max))
    if _total(errors, smallest := allocate(offers, errors, low)) <= most:
        return smallest
    while high - low > 0.002 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if _total(errors, allocate(offers, errors, middle)) <= most else (middle, high)
    return allocate(offers, errors, high)


def quantize_within(
    folder: Path,
    destination: Path,
    settings: LlmSettings,
    samples: Sequence[Sample],
    *,
    held_out: Sequence[Sample] = (),
    device: str = "cpu",
    resume: Path | None = None,
    trust_code: bool = False,
    progress: Progress = silent,
) -> tuple[QuantizedCheckpoint, list[str]]:
    """The result, and how it misses its budget, if it does."""
    offers = offers_for(plan_layers(folder, settings, trust_code=trust_code), settings)
    samples, held_back = (samples, []) if settings.max_kld is None else _split(samples)
    destination.mkdir(parents=True, exist_ok=True)
    options = {name: list(sizes) for name, sizes in offers.sizes.items()}
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        errors, tables, outputs = estimate_errors(
            Source(offers.plan, device), settings, options, samples, Path(scratch), progress
        )

        def quantize(types: Types, output: Path) -> QuantizedCheckpoint:
            chosen = ChosenTypes(offers.plan.with_precisions(offers.by_layer(types)), tables, outputs)
            common: dict[str, Any] = {
                "device": device,
                "resume": resume,
                "trust_code": trust_code,
                "held_out": held_out,
            }
            return quantize_checkpoint(folder, output, settings, samples, progress=progress, chosen=chosen, **common)

        def measure(types: Types, output: Path) -> list[float]:
            progress("Measuring on the held-back windows", 0, 0)
            writer = _writer(offers.plan.with_precisions(offers.by_layer(types)), settings, device)
            return window_divergences(output, writer, held_back)

        if settings.max_bytes is not None:
            return quantize(allocate(offers, errors, settings.max_bytes), destination), []
        assert settings.max_kld is not None
        made: list[tuple[SizeTrial, QuantizedCheckpoint, Path]] = []
        for types in _candidates(offers, errors, settings.max_kld, lambda: made[-1][0]):
            result = quantize(types, output := Path(scratch, str(len(made))))
            made.append((_trial(result.summary.size_bytes, measure(types, output)), result, output))
        passed = [each for each in made if each[0].kld_at_most <= settings.max_kld]
        trial, result, output = min(passed or made, key=lambda each: each[0].size_bytes if passed else each[0].kld)
        for file in output.iterdir():
            shutil.move(file, destination)
    found = f"KLD {trial.kld:.3g}, and at most {trial.kld_at_most:.3g} with 95% confidence, on held-back windows"
    summary = replace(result.summary, trials=[each for each, _, _ in made])
    result = replace(
        result, summary=summary, highlights=[*result.highlights, f"Files tried: {len(made)}. This one has {found}."]
    )
    return result, [] if passed else [f"KLD must be at most {settings.max_kld:g}, and the best file has {found}"]


def quantize_by_scheme(
    folder: Path, destination: Path, settings: LlmSettings, samples: Sequence[Sample], **options: Any
) -> QuantizedCheckpoint:
    """A scheme's own types, except that the head takes a smaller one if rounding its inputs would cost too much.

    A runtime rounds a layer's inputs as its type says, and a few huge inputs spoil all that share their scale.
    """
    plan, progress = plan_layers(folder, settings, trust_code=options["trust_code"]), options["progress"]
    names, types = table_names(plan.model), list[Precision]()
    head = [layer for layer in plan.layers if layer.name in names][-1]
    if head.name in plan.quantized and head.name not in plan.ruled:
        usual, sizes = plan.quantized[head.name][1], offers_for(plan, settings).sizes[head.parameter]
        smaller = (each for each in sizes if each and sizes[each] < usual.weights.size_bytes(*head.shape))
        types = [usual, *sorted(smaller, key=sizes.__getitem__, reverse=True)[:2]]
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        source, tried, changes = Source(plan, options["device"]), {head.parameter: types}, list[str]()
        _, tables, outputs = estimate_errors(source, settings, tried, samples, Path(scratch), progress)
        costs = [
            tables[head.parameter].input_errors.get(each.activations, 0) if each.activations else 0 for each in types
        ]
        for other, cost in zip(types, costs, strict=True):
            if cost + _SMALLER_HEAD_COSTS < costs[0] and not changes:
                plan = plan.with_precisions({head.name: other})
                why = f"rounding its inputs adds an estimated KLD of {cost:.2g}, against {costs[0]:.2g}"
                changes.append(f"The head is {other.label} in place of {usual.label}: {why}.")
        chosen = ChosenTypes(plan, tables, outputs)
        result = quantize_checkpoint(folder, destination, settings, samples, chosen=chosen, **options)
    return replace(result, highlights=[*result.highlights, *changes])


def _candidates(offers: Offers, errors: Errors, budget: float, last: Callable[[], SizeTrial]) -> Iterator[Types]:
    """Each measurement corrects the estimates' scale for the next choice. The last round takes fewer chances."""
    scale, tried, has_passed = 1.0, list[Types](), False
    for number in range(1, _ROUNDS + 1):
        aim = _AIM if has_passed or number < _ROUNDS else _CLOSE_ENOUGH
        if (types := _smallest_within(offers, errors, aim * budget / scale)) in tried:
            return
        tried.append(types)
        yield types
        if _CLOSE_ENOUGH * budget <= (measured := last().kld_at_most) <= budget:
            return
        scale, has_passed = max(measured, 1e-12) / max(_total(errors, types), 1e-12), has_passed or measured <= budget


def _trial(size_bytes: int, divergences: Sequence[float]) -> SizeTrial:
    measured = Scores(Metric.KLD, tuple(divergences), (1,) * len(divergences), higher_is_better=False)
    return SizeTrial(
        size_bytes, measured.value, paired(replace(measured, values=(0,) * len(measured)), measured).interval[1]
    )


def _split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The last quarter of the windows is held back."""
    windows: list[Sample] = [{"input_ids": row[None]} for sample in samples for row in sample["input_ids"]]
    if len(windows) < HELD_OUT * FEWEST_HELD_BACK:
        problem = (
            f"A budget takes {HELD_OUT * FEWEST_HELD_BACK} windows of text to confirm, and there are {len(windows)}."
        )
        fix = "Give more text, or change `num_samples` or `sequence_length` under `parameters.calibration`."
        raise SettingError(problem, fix, key=("budget",))
    cut = len(windows) - len(windows) // HELD_OUT
    return windows[:cut], windows[cut:]


def _writer(plan: LayerPlan, settings: LlmSettings, device: str) -> CheckpointWriter:
    return resolve_name(settings.target.writer)(Source(plan, device))
