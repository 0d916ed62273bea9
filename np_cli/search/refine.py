"""Going past whole partitions: a mode for each fused group, from its measured sensitivity."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from np_cli.search.export_formats import is_fused_in_files
from np_cli.search.frontier import Change, Frontier, build_frontier, next_position
from np_cli.search.kernels import ExportFormat
from np_cli.search.layout import ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.results import MixTrial, SearchStage
from np_cli.search.roofline.scorer import Roofline
from np_cli.search.verdicts import DropBudget, MixVerdict

_MOST_TRIALS = 4
_LARGEST_MARGIN = 0.25  # of the budget
_RETREATS = (1, 0.8, 0.6)  # the finalists' error, as shares of the chosen mix's
MOST_REFINING = _MOST_TRIALS + len(_RETREATS) + 1  # evaluations

TryMix = Callable[[SearchStage, Mix], MixTrial]


def frontier_of(
    layout: ModelLayout, roofline: Roofline, errors: Mapping[str, Mapping[str, float]], format: ExportFormat
) -> Frontier:
    """The frontier for `errors` by group and mode. Groups that must share a mode get the one with least error."""
    options, tied = list[Change](), list[Change]()
    for group in layout.groups:
        is_tied = format is ExportFormat.QUARK and is_fused_in_files(group)
        for name, error in errors[group.name].items():
            saving = roofline.group_seconds(group, Mode.NATIVE) - roofline.group_seconds(group, Mode(name))
            if math.isfinite(error):
                (tied if is_tied else options).append(Change(group.name, Mode(name), saving, error))
    totals = {mode: sum(each.error for each in tied if each.mode is mode) for mode in {each.mode for each in tied}}
    gentlest = min(sorted(totals), key=totals.__getitem__, default=None)
    return build_frontier([*options, *(each for each in tied if each.mode is gentlest)])


def refine(
    layout: ModelLayout,
    roofline: Roofline,
    frontier: Frontier,
    incumbent: MixTrial | None,
    budget: DropBudget,
    try_mix: TryMix,
) -> MixTrial | None:
    """The fastest refined mix that certainly passes on the held-back samples, which take no part in choosing it.

    `incumbent` is the best mix of whole partitions, whose KV cache is kept.
    """
    known = incumbent.estimate.mix if incumbent else None
    kv_cache = known.kv_cache if known else Mode.NATIVE
    drops: dict[int, float] = {}
    while len(drops) < _MOST_TRIALS and (position := next_position(frontier, drops, budget.max_drop)):
        drops[position] = _cautious(
            try_mix(SearchStage.REFINE, _mix(layout, frontier, position, kv_cache)).verdict, budget
        )
    error = frontier.errors[max((each for each, drop in drops.items() if drop <= budget.max_drop), default=0)]
    positions = dict.fromkeys(frontier.within(error * share) for share in _RETREATS)
    finalists = [_mix(layout, frontier, position, kv_cache) for position in positions if position and error]
    for estimate in roofline.rank(filter(None, (known, *finalists))):
        if (trial := try_mix(SearchStage.CONFIRM, estimate.mix)).verdict.is_certain_pass:
            return trial
    return None


def _cautious(verdict: MixVerdict, budget: DropBudget) -> float:
    """The drop plus a standard error, since a mix that only just passes would often fail on other samples."""
    return verdict.drop + min(_LARGEST_MARGIN * budget.max_drop, (verdict.drop_interval[1] - verdict.drop) / 2)


def _mix(layout: ModelLayout, frontier: Frontier, position: int, kv_cache: Mode) -> Mix:
    """The mix at a position. Each partition takes its commonest mode, and the other groups are overrides."""
    changed = frontier.modes(position)
    chosen = {group: changed.get(group.name, Mode.NATIVE) for group in layout.groups}
    modes = {
        partition: Counter(mode for group, mode in chosen.items() if group.partition is partition).most_common(1)[0][0]
        for partition in layout.partitions
    }
    overrides = {group.name: mode for group, mode in chosen.items() if mode is not modes[group.partition]}
    return Mix(modes if kv_cache is Mode.NATIVE else modes | {Partition.KV_CACHE: kv_cache}, overrides)
