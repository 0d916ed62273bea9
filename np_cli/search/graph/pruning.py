"""Choosing how much to prune where: one order of all steps, by error for time, and a place in that order."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.measure.metrics import Metric, MetricResult, Requirement
from np_cli.models.session import Runnable
from np_cli.progress import Progress
from np_cli.prune.costs import Allocation, Costs
from np_cli.prune.objective import Objective
from np_cli.prune.pruner import Pruner
from np_cli.prune.settings import Method
from np_cli.prune.sites import Plan
from np_cli.search.graph.budget import BudgetCheck, fastest_within
from np_cli.search.graph.pruning_trials import Trials
from np_cli.search.greedy import cheapest_changes
from np_cli.summaries.graph_prune import CurvePoint
from np_cli.summaries.graph_quantize import BudgetReport

_PROBED, _WORTH_PROBING = 0.25, 0.03  # the time that a probe saves, at most and at least
_PROBING_SAMPLES, _ROUNDS = 32, 4
_LEAST_SCALE, _SETTLED = 0.1, 1.5  # of a method's errors, and the factor within which that has stopped changing
_SPACING, _FASTEST = 0.97, 0.1  # between the times of a budget's candidates, and the time of the last


@dataclass(frozen=True)
class Chosen:
    plan: Plan
    curve: list[CurvePoint]
    budget: BudgetReport | None = None


def plans_in_order(costs: Costs, methods: Collection[Method] = tuple(Method)) -> Iterator[tuple[Plan, float]]:
    """From the whole model to the smallest, each with its estimated time. A long step is taken in its parts."""
    state = Allocation(costs, methods)
    yield state.tidy_plan(), state.time
    start = {site: state.plan[site] for site in state.sites}
    for site, old, new in cheapest_changes(start, state.smaller, state.price, affected=state.neighbours):
        before = state.time
        for count in (count for count in costs.pruner.errors[site] if old > count >= new):
            state.change(site, count)
            if state.time <= before or count == new:
                yield state.tidy_plan(), state.time


def plans_keeping(shares: Sequence[float], costs: Costs) -> tuple[list[Plan], float]:
    """For each of some falling shares that can be reached, the first plan within it; and the least share seen."""
    plans, least = list[Plan](), 1.0
    for plan, _ in plans_in_order(costs):
        least = min(least, costs.pruner.kept_share(plan))
        plans += [plan] * sum(least <= each + 1e-9 for each in shares[len(plans) :])
        if len(plans) == len(shares):
            break
    return plans, least


def unreachable(least: float) -> SettingError:
    problem = f"With these methods, at least {least:.1%} of this model's multiply-adds must stay."
    return SettingError(problem, f"Write `keep: {math.ceil(100 * least) / 100}` or more.", key=("keep",))


@dataclass(frozen=True)
class PruningSearch:
    pruner: Pruner
    trials: Trials
    source: Runnable
    searching: Samples  # none of which the pruner has seen
    metrics: Sequence[Metric]  # for the curve
    label_names: Sequence[str]
    progress: Progress

    def timed_costs(self) -> Costs:
        """Each method prunes the model once by itself, which shows the time that it really saves."""
        costs = Costs(self.pruner)
        for done, method in enumerate(self._methods):
            self.progress("Timing each method", done, len(self._methods))
            plans = list(plans_in_order(Costs(self.pruner), [method]))
            if (saved := min(_PROBED, (1 - min(time for _, time in plans)) / 2)) >= _WORTH_PROBING:
                plan = next(plan for plan, time in plans if time <= 1 - saved)
                costs = costs.timed(method, plan, self.trials.time_share(self.trials.open(plan)))
        return costs

    def with_measured_errors(self, costs: Costs, objective: Objective, share: float) -> Costs:
        """The estimates are of first order, and some methods do far more harm. So each method's part of the plan for
        that share is tried alone, its errors are scaled to match, and the plan is made again."""
        batches = list(self.searching.take(_PROBING_SAMPLES).batches())
        expected, whole = [self.source.run(batch.inputs) for batch in batches], self.pruner.whole
        scales, tried = dict[Method, float](), list[Plan]()
        for done in range(_ROUNDS if self._methods else 0):
            self.progress("Measuring each method's error", done, _ROUNDS)
            for plan, _ in plans_in_order(costs):
                if self.pruner.kept_share(plan) <= share:
                    break
            before = dict(scales)
            for method in self._methods:
                part = {site: plan[site] if site.method is method else count for site, count in whole.items()}
                if part in tried or not (estimate := self.pruner.error_by_method(part)[method]):
                    continue
                tried.append(part)
                model = self.trials.in_float(part)
                errors = (objective.error(y, model.run(x.inputs), x) for y, x in zip(expected, batches, strict=True))
                scale = max(sum(errors) / sum(batch.size for batch in batches) / estimate, _LEAST_SCALE)
                # A smaller part is nearer to first order, and must not invite the larger one back.
                scales[method] = max(scale, math.sqrt(scale * scales.get(method, scale)))
            costs = replace(costs, error_scales=dict.fromkeys(Method, min(scales.values(), default=1)) | scales)
            if all(1 / _SETTLED < scale / before.get(method, math.inf) < _SETTLED for method, scale in scales.items()):
                break
        return costs

    @property
    def _methods(self) -> list[Method]:
        """Those to choose between, so none if there is only one."""
        found = [method for method in Method if any(site.method is method for site in self.pruner.whole)]
        return found if len(found) > 1 else []

    def keeping(self, share: float, costs: Costs) -> Chosen:
        """The first plan with no more than that share of the multiply-adds, and for the curve one to each side."""
        plans, least = plans_keeping([1.0, (1 + share) / 2, share, 0.75 * share], costs)
        if len(plans) < 3:
            raise unreachable(least)
        check, times = self._check(())
        distinct = [plan for at, plan in enumerate(plans) if plan not in plans[:at]]
        for done, plan in enumerate(distinct):
            self.progress("Measuring the curve", done, len(distinct))
            check.verdicts(plan)
        return Chosen(plans[2], self._curve(check, times, plans[2]))

    def within(self, budget: Sequence[Requirement], costs: Costs, confirming: Samples, calibrating: Samples) -> Chosen:
        """The fastest plan that meets the budget. It is confirmed as the next step builds it from `calibrating`."""
        plans, slowest = list[Plan](), math.inf
        for plan, time in plans_in_order(costs):
            if _FASTEST <= time <= slowest:
                plans, slowest = [plan, *plans], _SPACING * time

        @lru_cache(1)
        def finished(place: int) -> Runnable:
            return self.trials.deployed(plans[place], calibrating)

        search, times = self._check(budget)
        confirmation = BudgetCheck[Plan](
            self.source, budget, self.label_names, lambda plan: finished(plans.index(plan)), confirming
        )
        chosen, report = fastest_within(plans, search, confirmation, self.progress)
        for plan in (chosen, self.pruner.whole):
            if all(plan != tried for tried, _ in search.history):
                search.verdicts(plan)
        return Chosen(chosen, self._curve(search, times, chosen), report)

    def _check(self, budget: Sequence[Requirement]) -> tuple[BudgetCheck[Plan], list[float]]:
        """Judges plans on the searching samples. The list gets the time of each."""
        times: list[float] = []

        def opened(plan: Plan) -> Runnable:
            times.append(self.trials.time_share(model := self.trials.open(plan)))
            return model

        return BudgetCheck(self.source, budget, self.label_names, opened, self.searching, self.metrics), times

    def _curve(self, check: BudgetCheck[Plan], times: Sequence[float], chosen: Plan) -> list[CurvePoint]:
        def point(plan: Plan, results: Sequence[MetricResult], time: float) -> CurvePoint:
            values = {str(result.name): result.value for result in results}
            return CurvePoint(self.pruner.kept_share(plan), 1 / time, values, plan == chosen)

        points = (point(*tried, time) for tried, time in zip(check.history, times, strict=True))
        return sorted(points, key=lambda each: -each.kept)


def samples_needed(budget: Sequence[Requirement], decisions_a_sample: float) -> int:
    """For the search, and as many for its confirmation: enough that one changed answer is within the budget."""
    losses = [
        limit.max_drop if limit.max_drop is not None else 1 - (limit.bound or 0)
        for limit in budget
        if limit.metric.counts_decisions
    ]
    return math.ceil(round(1 / max(min(losses), 1e-3) / decisions_a_sample, 6)) if losses else 0
