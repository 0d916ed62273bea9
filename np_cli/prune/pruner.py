"""A float graph with what the samples say of it. From that, any plan can be priced and built."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Samples
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.optimize.rewrite.nodes import operand
from np_cli.progress import Progress
from np_cli.prune import blocks, tokens
from np_cli.prune.analysis import Analysis, analyze
from np_cli.prune.blocks import Block
from np_cli.prune.graph import Draft, FloatGraph
from np_cli.prune.low_rank import Factorable, Factors
from np_cli.prune.objective import Objective
from np_cli.prune.settings import Method
from np_cli.prune.sites import Plan, Site, Sites
from np_cli.prune.statistics import Statistics, TrialChange
from np_cli.prune.surgeon import Surgeon
from np_cli.prune.tokens import MergePoint

_TRIAL_RUNS = 32
_TRUST = 0.8  # in one site's trial, against the median of all, since the samples are few


@dataclass(frozen=True)
class Work:
    """The multiply-adds of one matmul or convolution in an average sample, and what they shrink with."""

    multiply_adds: float
    live: float  # the share of its rows that reach an output, which is all that a good runtime computes
    reads: Block | None
    gives: Sequence[tuple[Block, float]]  # with the share of its outputs that go with each block's units
    factorable: Factorable | None
    point: MergePoint | None  # the last before it
    token_axes: int

    def width_share(self, plan: Plan) -> float:
        inputs = plan[self.reads] / self.reads.count if self.reads else 1
        outputs = 1 - sum(share * (1 - plan[block] / block.count) for block, share in self.gives)
        if self.is_factored(plan) and self.factorable and inputs and outputs:
            return plan[self.factorable] * (inputs / self.factorable.count + outputs / self.factorable.layer.fan_in)
        return inputs * outputs

    def is_factored(self, plan: Plan) -> bool:
        return self.factorable is not None and plan[self.factorable] < self.factorable.count


class Pruner:
    def __init__(
        self,
        graph: FloatGraph,
        sites: Sites,
        gathered: Mapping[Block | Factorable, Statistics],
        analysis: Analysis,
        progress: Progress,
    ) -> None:
        self.graph, self.stream = graph, sites.stream if len(analysis.merging_errors) >= len(sites.points) else None
        self._surgeons: dict[Block, Surgeon] = {}
        self._factors: dict[Factorable, Factors] = {}
        self.errors: dict[Site, dict[int, float]] = {}  # for each count on offer, from the largest
        removable = {block.join: block for block in sites.blocks}  # of two branches into one Add, one must stay
        attending = {point.attention for point in sites.points}
        for number, (site, seen) in enumerate(gathered.items()):
            progress("Ranking units", number, len(gathered))
            if not seen.is_usable:
                continue
            if isinstance(site, Factorable):
                self._factors[site] = Factors(site, seen)
                errors = self._factors[site].errors
            else:
                self._surgeons[site] = Surgeon(site, seen)
                can_go = site.join is not None and removable[site.join] is site and site not in attending
                errors = {count: error for count, error in self._surgeons[site].errors.items() if count or can_go}
            self.errors[site] = {count: error / analysis.samples for count, error in errors.items()}
        for point in sites.points if self.stream else ():
            merged = np.nan_to_num(analysis.merging_errors[point]) / analysis.samples
            self.errors[point] = dict(zip(self.stream.counts() if self.stream else (), merged.tolist(), strict=True))
        self.whole: Plan = {site: max(errors) for site, errors in self.errors.items()}
        self.work = [self._work(layer, analysis) for layer in analysis.multiply_adds]

    def trial_changes(self) -> dict[Block | Factorable, TrialChange]:
        """Each block and factorable layer at the middle of its choices."""
        fitted: dict[Block | Factorable, Surgeon | Factors] = {**self._surgeons, **self._factors}  # type: ignore[dict-item]
        middles = {site: list(self.errors[site])[len(self.errors[site]) // 2] for site in fitted}
        return {
            site: TrialChange(self.errors[site][count], *fitted[site].change(count)) for site, count in middles.items()
        }

    def correct_errors(self, trials: Mapping[Block | Factorable, TrialChange], samples: int) -> None:
        """Scales each site's errors by its trial on unseen samples. K-FAC misses what a fit learnt by heart, and that
        the errors of a sample's tokens add up. Late layers would otherwise look ten times cheaper than they are."""
        ratios = {site: each.error / samples / each.estimate for site, each in trials.items() if each.estimate > 0}
        logs = {site: math.log(ratio) for site, ratio in ratios.items() if 0 < ratio < math.inf}
        usual = statistics.median(logs.values()) if logs else 0.0
        for site in trials:
            scale = math.exp(usual + _TRUST * (logs.get(site, usual) - usual))
            self.errors[site] = {count: scale * error for count, error in self.errors[site].items()}

    def token_counts(self, plan: Plan) -> dict[MergePoint, int]:
        return self.stream.reached({point: plan[point] for point in self.stream.points}) if self.stream else {}

    def error_by_method(self, plan: Plan) -> dict[Method, float]:
        """Estimates of the error at the outputs. A point counts what its own merges add to the earlier ones."""
        sums = dict.fromkeys(Method, 0.0)
        for site, errors in self.errors.items():
            sums[site.method] += 0 if isinstance(site, MergePoint) else errors[plan[site]]
        before = self.stream.count if self.stream else 0
        for point, count in self.token_counts(plan).items():
            if count < before:
                offered, totals = zip(*reversed(self.errors[point].items()), strict=True)
                sums[Method.TOKENS] += float(np.subtract(*np.interp([count, before], offered, totals)))
            before = count
        return sums

    def token_shares(self, plan: Plan) -> np.ndarray:
        """What merging leaves of each piece of `work`."""
        if not self.stream:
            return np.ones(len(self.work))
        counts = self.token_counts(plan)
        last = counts[self.stream.points[-1]]
        left = [counts.get(work.point, last) / self.stream.count if work.point else 1 for work in self.work]
        return np.power(left, [work.token_axes for work in self.work])

    def kept_share(self, plan: Plan) -> float:
        """Of the multiply-adds."""
        left = np.dot([work.multiply_adds * work.width_share(plan) for work in self.work], self.token_shares(plan))
        return float(left / math.fsum(work.multiply_adds for work in self.work))

    def build(self, plan: Plan) -> ir.Model:
        draft = Draft(self.graph)
        narrowed = [block for block in self._surgeons if plan[block] < block.count]
        refits = {block.reader: self._surgeons[block].refit(plan[block]) for block in narrowed}
        for block in (block for block in narrowed if not plan[block]):
            blocks.remove(draft, block, refits.pop(block.reader)[1])
        gone = {block.reader for block in narrowed if not plan[block]}
        for site in (site for site in self._factors if plan[site] < site.count and site.layer not in gone):
            weights = refits.pop(site.layer, None) or (site.layer.rows(), site.layer.bias_values(site.count))
            self._factors[site].apply(draft, plan[site], *weights)
        for layer, weights in refits.items():
            draft.set_weights(layer, *weights)
        for block in (block for block in narrowed if plan[block]):  # last, since it cuts those weights' outputs
            blocks.narrow(draft, block, self._surgeons[block].kept(plan[block]))
        if self.stream:
            tokens.merge(draft, self.stream, self.token_counts(plan))
        return draft.finished()

    def _work(self, layer: OnnxLayer, analysis: Analysis) -> Work:
        result, carried = layer.head.outputs[0], self.stream.carried if self.stream else {}
        inside = [carried[value] for value in (operand(layer.head), result) if value in carried]
        return Work(
            multiply_adds=analysis.multiply_adds[layer] / analysis.samples,
            live=analysis.live_multiply_adds[layer] / max(analysis.multiply_adds[layer], 1),
            reads=next((block for block in self._surgeons if block.reader is layer), None),
            gives=[(block, block.shrunk[result].share) for block in self._surgeons if result in block.shrunk],
            factorable=next((site for site in self._factors if site.layer is layer), None),
            point=inside[0].point if inside else None,
            token_axes=max((len(each.axes) for each in inside), default=0),
        )


def fit_pruner(
    graph: FloatGraph,
    sites: Sites,
    objective: Objective,
    fitting: Samples,
    unseen: Samples,
    device: str,
    progress: Progress,
) -> Pruner:
    gathered: dict[Block | Factorable, Statistics] = {}
    for block in sites.blocks:
        gathered[block] = Statistics(block.reader.fan_in, len(block.reader.rows()))
    for site in sites.factorable:
        gathered[site] = Statistics(site.width, site.width)
    analysis = analyze(graph, gathered, sites.stream, objective, [fitting], device, progress)
    pruner = Pruner(graph, sites, gathered, analysis, progress)
    if trials := pruner.trial_changes():
        rounds = [unseen.take(_TRIAL_RUNS)] * min(max(_TRIAL_RUNS // len(unseen), 1), 4)  # each with other seeds
        pruner.correct_errors(trials, analyze(graph, trials, None, objective, rounds, device, progress).samples)
    return pruner
