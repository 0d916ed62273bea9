"""The fastest candidate that meets a budget: a mix of precisions, or a plan of pruning.

The trials put all candidates in one order, by error removed for time added, from the fastest to the most faithful. Real
evaluations then bisect that order, and samples that took no part in any of it confirm the result.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Generic, TypeVar

from np_cli.data.samples import Batch, Samples, Tensors
from np_cli.errors import SettingError
from np_cli.formats.precision import Precision
from np_cli.measure.evaluate import Meter
from np_cli.measure.metrics import Metric, MetricResult, Requirement, RequirementCheck, judge
from np_cli.models.layers import AnyLayer
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.quantize.graph.check import MOST_JUDGING_SAMPLES
from np_cli.quantize.graph.quantizer import Mix
from np_cli.quantize.graph.trials import LayerOption, Options
from np_cli.search.greedy import cheapest_changes
from np_cli.summaries.graph_quantize import BudgetReport

FOLDS = 8
STANDARD_ERRORS = 2  # of margin on the search's samples, so that the budget holds on others too
FEWEST_RANKING_SAMPLES = 512  # among a few documents, any model finds the right one
UNCONFIRMED = (
    "The first choice missed the budget on the confirmation samples, which then helped to choose this one. "
    "So no unseen sample has confirmed it: check it under `evaluate`."
)
_KEPT_OUTPUT_BYTES = 2**28

Candidate = TypeVar("Candidate")


class BudgetCheck(Generic[Candidate]):
    """Judges candidates against the source on one set of samples. `history` has their results, `also` included."""

    def __init__(
        self,
        source: Runnable,
        budget: Sequence[Requirement],
        label_names: Sequence[str],
        open_candidate: Callable[[Candidate], Runnable],
        samples: Samples,
        also: Sequence[Metric] = (),
    ) -> None:
        self.samples, self._open = samples, open_candidate
        self.history: list[tuple[Candidate, Sequence[MetricResult]]] = []
        self._metrics = list(dict.fromkeys([*(requirement.metric for requirement in budget), *also]))
        self._source, self._budget, self._label_names = source, budget, label_names
        self._folds = [fold for fold in samples.deal(FOLDS) if len(fold)]
        self._kept: dict[tuple[int, int], Tensors] = {}
        self._room = _KEPT_OUTPUT_BYTES

    def verdicts(self, candidate: Candidate, standard_errors: float = 0) -> list[RequirementCheck]:
        model, metrics = self._open(candidate), [requirement.metric for requirement in self._budget]
        whole, by_fold = Meter(self._metrics, self._label_names), []
        for number, fold in enumerate(self._folds):
            part = Meter(metrics, self._label_names)
            for index, batch in enumerate(fold.batches()):
                expected, actual = self._expected((number, index), batch), batch.judged(model.run(batch.inputs))
                whole.update(expected, actual, batch)
                part.update(expected, actual, batch)
            by_fold.append(part.results(len(fold), seed=0))
        verdicts, results = [], whole.results(len(self.samples), 0)
        self.history.append((candidate, results))
        flipped = whole.flips.share(standard_errors) if standard_errors else 0.0
        for requirement, result, *folds in zip(self._budget, results[: len(metrics)], *by_fold, strict=True):
            value = _pessimistic(result, standard_errors * _standard_error(folds), flipped)
            verdicts.append(judge(requirement, value, result.source_value, near_chance=result.near_chance))
        return verdicts

    def _expected(self, place: tuple[int, int], batch: Batch) -> Tensors:
        if place in self._kept:
            return self._kept[place]
        outputs = batch.judged(self._source.run(batch.inputs))
        self._room -= sum(getattr(output, "nbytes", 0) for output in outputs.values())
        if self._room >= 0:
            self._kept[place] = outputs
        return outputs


def promotions(
    options: Options[AnyLayer],
    errors: Mapping[LayerOption[AnyLayer], float],
    seconds: Mapping[LayerOption[AnyLayer], float],
) -> Iterator[Mix]:
    """Mixes from the fastest to all float, each one layer's change from the one before."""
    held = {
        layer: min(options[layer], key=lambda each: (seconds[layer, each], errors[layer, each])) for layer in options
    }

    def price(layer: AnyLayer, old: Precision | None, new: Precision | None) -> float:
        """Error added for each second added: the more negative, the better."""
        return (errors[layer, new] - errors[layer, old]) / max(seconds[layer, new] - seconds[layer, old], 1e-9)

    def more_accurate(layer: AnyLayer, old: Precision | None) -> list[Precision | None]:
        return [] if old is None else [new for new in options[layer] if new is None or price(layer, old, new) < 0]

    mix = {layer.key: precision for layer, precision in held.items()}
    yield mix
    for layer, _, precision in cheapest_changes(held, more_accurate, price):
        mix = {**mix, layer.key: precision}
        yield mix


def fastest_within(
    candidates: Sequence[Candidate],
    search: BudgetCheck[Candidate],
    confirmation: BudgetCheck[Candidate],
    progress: Progress,
) -> tuple[Candidate, BudgetReport]:
    """The first candidate that meets the budget, or else the last and most accurate one, with its report."""
    last = len(candidates) - 1

    @cache
    def verdicts(index: int, check: BudgetCheck[Candidate], standard_errors: float) -> list[RequirementCheck]:
        done = verdicts.cache_info().currsize
        progress("Evaluating candidates", done, max(last.bit_length() + 2, done + 1))
        return check.verdicts(candidates[index], standard_errors)

    def first_to_pass(start: int, check: BudgetCheck[Candidate]) -> int:
        def passes(index: int) -> bool:
            return all(verdict.met for verdict in verdicts(index, check, STANDARD_ERRORS))

        return start if passes(start) else bisect_left(range(last), True, lo=min(start + 1, last), key=passes)

    chosen = first_to_pass(0, search)
    confirmed = all(verdict.met for verdict in verdicts(chosen, confirmation, 0))
    if not confirmed:
        chosen = first_to_pass(chosen, confirmation)
    final = verdicts(chosen, confirmation, 0)
    met, messages = all(verdict.met for verdict in final), [verdict.message for verdict in final]
    return candidates[chosen], BudgetReport(met, messages, len(search.samples), len(confirmation.samples), confirmed)


def split_samples(
    samples: Samples, budget: Sequence[Requirement], key: tuple[str, ...], fewest_judging: int = 2
) -> tuple[Samples, Samples, Samples]:
    """Half of the samples are fitted to, a quarter guide the search, and a quarter confirm its result."""
    ranks = any(each.metric.ranks_documents for each in budget)
    if len(samples) < (fewest := max(4 * fewest_judging, FEWEST_RANKING_SAMPLES * ranks)):
        problem = f"This budget needs at least {fewest} calibration samples, and has {len(samples)}."
        raise SettingError(problem, "Add samples, and raise `num_samples` under `calibration`.", key=key)
    fitting, unseen = samples.deal(2)
    searching, confirming = (part.take(max(MOST_JUDGING_SAMPLES, fewest_judging)) for part in unseen.deal(2))
    return fitting, searching, confirming


def _pessimistic(result: MetricResult, margin: float, flipped: float) -> float | None:
    """The value, worse by a margin. `flipped` bounds the share of decisions that change: a few samples in which
    none did have no spread, and prove little."""
    if result.value is None:
        return None
    value = result.value - margin if result.name.higher_is_better else result.value + margin
    if result.name is Metric.AGREEMENT:
        return min(value, 1 - flipped)
    if result.name.counts_decisions and result.source_value is not None:
        # A flip loses one right answer at most, and flips either way make the paired difference this uncertain.
        by_chance = result.value - STANDARD_ERRORS * math.sqrt(flipped / max(result.samples, 1))
        return min(value, max(result.source_value - flipped, by_chance))
    return value


def _standard_error(folds: Sequence[MetricResult]) -> float:
    """The standard error over the folds. An accuracy is paired with the source's, which cancels their difficulty."""
    values = [fold.value - (fold.source_value or 0) for fold in folds if fold.value is not None]
    return statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0
