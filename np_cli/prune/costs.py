"""Estimates of a plan's time and error, which a few measured plans correct."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from np_cli.prune.low_rank import Factorable
from np_cli.prune.pruner import Pruner, Work
from np_cli.prune.settings import Method
from np_cli.prune.sites import Plan, Site
from np_cli.prune.tokens import MergePoint

_LEAST_LIVE = 0.1  # a layer that computes one token still reads all its weights
_MERGING = 0.002  # what a merge point adds to the time, as measured on ViT-base
_RATES = 0.2, 1.5  # the bounds of a measured rate, against the noise of timing a small model


@dataclass(frozen=True)
class Costs:
    """Times are shares of the whole model's. Until anything is measured, they follow the multiply-adds."""

    pruner: Pruner
    rates: Mapping[Method, float] = field(default_factory=dict)  # the time that is saved, over the work that is
    factoring: float = 0.0  # what a second layer adds, for each of its outputs
    error_scales: Mapping[Method, float] = field(default_factory=dict)  # the measured error over the estimate

    def time(self, plan: Plan) -> float:
        widths = [self.width_time(index, plan) for index in range(len(self.pruner.work))]
        return self.time_of(np.array(widths), plan)

    def time_of(self, width_times: np.ndarray, plan: Plan) -> float:
        """`width_times` are those of each piece of work before any tokens are merged."""
        return float(width_times @ self.token_times(plan)) + _MERGING * self._merges(plan)

    def token_times(self, plan: Plan) -> np.ndarray:
        """What merging leaves of each piece of work's time."""
        return np.asarray(1 - min(self.rates.get(Method.TOKENS, 1), 1) * (1 - self.pruner.token_shares(plan)))

    def error(self, plan: Plan) -> float:
        return sum(
            self.error_scales.get(method, 1) * each for method, each in self.pruner.error_by_method(plan).items()
        )

    def timed(self, method: Method, plan: Plan, time: float) -> Self:
        """Corrected by the measured time of a plan that uses one method alone."""
        if method is Method.LOW_RANK:
            outputs = sum(self._outputs[at] for at, work in enumerate(self.pruner.work) if work.is_factored(plan))
            return replace(self, factoring=max(time - self.time(plan), 0) / outputs)
        rate = float(np.clip((1 - time) / (1 - self.time(plan)), *_RATES))
        return replace(self, rates={**self.rates, method: rate})

    def width_time(self, index: int, plan: Plan) -> float:
        work = self.pruner.work[index]
        saved = self._rate(work) * (1 - work.width_share(plan))
        return self._shares[index] * (1 - saved) + self.factoring * self._outputs[index] * work.is_factored(plan)

    def _rate(self, work: Work) -> float:
        block = work.reads or (work.gives[0][0] if work.gives else None)
        return self.rates.get(block.method, 1) if block else 1

    def _merges(self, plan: Plan) -> int:
        stream = self.pruner.stream
        return len({*self.pruner.token_counts(plan).values()} - {stream.count}) if stream else 0

    @cached_property
    def _shares(self) -> list[float]:
        live = np.array([work.multiply_adds * max(work.live, _LEAST_LIVE) for work in self.pruner.work])
        return list(live / live.sum())

    @cached_property
    def _outputs(self) -> list[float]:
        pairs = zip(self.pruner.work, self._shares, strict=True)
        return [share / work.factorable.layer.fan_in if work.factorable else 0.0 for work, share in pairs]


class Allocation:
    """A plan that changes one site at a time, and prices each change from the work that it touches."""

    def __init__(self, costs: Costs, methods: Collection[Method]) -> None:
        self._costs, self._pruner = costs, costs.pruner
        self.plan = dict(costs.pruner.whole)
        self.sites = [site for site in self.plan if site.method in methods]
        self._touched: dict[Site, list[int]] = {site: [] for site in self.plan}
        for index, work in enumerate(self._pruner.work):
            for site in filter(None, (work.reads, work.factorable, *(block for block, _ in work.gives))):
                self._touched[site].append(index)
        self._widths = np.array([costs.width_time(at, self.plan) for at in range(len(self._pruner.work))])
        self._settle()

    def smaller(self, site: Site, count: int) -> list[int]:
        """The next steps, and a few longer ones, since a merge point or a second layer pays only after several."""
        fewer = [each for each in self._pruner.errors[site] if each < count]
        return list(dict.fromkeys([*fewer[:2], *fewer[3 :: max(2, len(fewer) // 8)], *fewer[-1:]]))

    def price(self, site: Site, old: int, new: int) -> float:
        """The error that is added for the time that is saved. What saves only multiply-adds comes last."""
        self.plan[site] = new
        if isinstance(site, MergePoint):
            error = self._costs.error(self.plan) - self._error
            saved = self.time - self._costs.time_of(self._widths, self.plan)
        else:
            errors = self._pruner.errors[site]
            error = self._costs.error_scales.get(site.method, 1) * (errors[new] - errors[old])
            changes = ((at, self._widths[at] - self._costs.width_time(at, self.plan)) for at in self._touched[site])
            saved = sum(self._tokens[at] * change for at, change in changes)
        self.plan[site] = old
        return error / saved if saved > 1e-9 else 1e30 * (1 + error)

    def change(self, site: Site, count: int) -> None:
        self.plan[site] = count
        for at in self._touched[site]:
            self._widths[at] = self._costs.width_time(at, self.plan)
        self._settle()

    def neighbours(self, site: Site) -> list[Site]:
        """The sites whose prices follow this one's."""
        own = set(self._touched[site])
        is_point = isinstance(site, MergePoint)
        return [each for each in self.sites if is_point or isinstance(each, MergePoint) or own & {*self._touched[each]}]

    def tidy_plan(self) -> Plan:
        """Without the factors that no longer save work, now that their layer has fewer channels."""
        plan = dict(self.plan)
        for site in (site for site in self.sites if isinstance(site, Factorable) and plan[site] < site.count):
            work = self._pruner.work[self._touched[site][0]]
            if work.width_share({**plan, site: site.count}) <= work.width_share(plan):
                plan[site] = site.count
        return plan

    def _settle(self) -> None:
        self._tokens, self._error = self._costs.token_times(self.plan), self._costs.error(self.plan)
        self.time = self._costs.time_of(self._widths, self.plan)
