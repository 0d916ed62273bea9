"""The order in which trials run, and when one need not.

Pruning more, or a harsher scheme, is taken to be both faster and less accurate. So a few trials settle all the rest.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from np_cli.config.run_files import Cost
from np_cli.config.winner import kept_share
from np_cli.formats.schemes import ActivationMode
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.llm.settings import LlmSettings
from np_cli.workspace.experiment import ExperimentSpec

_ORDERED_KEY = re.compile(
    r"target|graph_prune(\[0\])?\.keep|\w+_quantize(\[\d+\])?\.(scheme|automatic_mixed_precision)"
)
_FROM_HARSHEST = (ActivationMode.STATIC, ActivationMode.DYNAMIC, ActivationMode.FLOAT)


class Standing(Enum):
    WAITING = auto()
    ELIGIBLE = auto()  # it meets every requirement
    MISSED = auto()  # it is not accurate enough
    BEHIND = auto()  # it costs more than an eligible one, so it was not evaluated
    FAILED = auto()
    LATE = auto()
    TOO_LARGE = auto()
    OUT = auto()  # for a reason that says nothing of other trials


@dataclass(eq=False)
class Entry:
    number: int
    line: object  # equal for trials that differ only in the three fields below
    target: str
    keep: float
    gentleness: float
    is_mix: bool = False  # it takes a search, which a plain scheme's result may make needless
    standing: Standing = Standing.WAITING
    cost: float | None = None  # milliseconds or bytes
    lost: str | None = None
    is_doubted: bool = False  # it MISSED only by an estimate
    leader: "Entry | None" = None  # the one that it is BEHIND


def entry_of(number: int, trial: ExperimentSpec, by: Cost) -> Entry:
    others = {key: value for key, value in trial.settings.items() if not _ORDERED_KEY.fullmatch(key)}
    *earlier, last = [None, *(step.resolved.settings for step in trial.recipe.steps if "quantize" in step.kind.name)]
    kind, gentleness, is_mix = last, 0.0, False
    if isinstance(last, QuantizeSettings) and by is Cost.LATENCY and not last.budget:
        kind, is_mix = last.scheme.bits, bool(last.automatic)
        gentleness = _FROM_HARSHEST.index(last.scheme.activations) + is_mix / 2
    elif isinstance(last, LlmSettings) and last.precision and not last.chooses_types:
        kind, gentleness = last.precision.activation_mode, last.precision.weights.bits
    line = others, earlier, kind
    return Entry(number, line, trial.project.target, kept_share(trial.recipe), gentleness, is_mix)


def reason_to_pass_over(entry: Entry, entries: Sequence[Entry], by: Cost) -> str | None:
    place = entry.target, entry.keep, entry.gentleness  # two schemes of one width are in no order
    alike = [each for each in entries if each.line == entry.line and (each.target, each.keep, each.gentleness) != place]
    more = "slower" if by is Cost.LATENCY else "larger"
    for other in alike:
        is_gentler = other.keep >= entry.keep and other.gentleness >= entry.gentleness
        # Every target gets the same pruned graph.
        if other.standing is Standing.MISSED and is_gentler and (other.target == entry.target or other.keep < 1):
            return f"Not run: it is expected to lose as much as trial {other.number}, which is out."
    for other in (other for other in alike if other.target == entry.target):
        is_harsher = other.keep <= entry.keep and other.gentleness <= entry.gentleness
        if is_harsher and other.standing in (Standing.ELIGIBLE, Standing.BEHIND):
            return f"Not run: it is expected to be {more} than trial {other.number}."
        if is_harsher and other.standing is Standing.TOO_LARGE:
            return f"Not run: it is expected to be as large as trial {other.number}, which is too large."
    whole = _unpruned(entry, entries)
    if whole and whole.standing is Standing.FAILED:
        return f"Not run: trial {whole.number}, the same without pruning, failed."
    if whole and _has_rival(entry, whole, entries):
        return f"Not run: trial {whole.number}, the same without pruning, is {more} than another that can be pruned."
    return None


def next_entry(entries: Sequence[Entry], by: Cost) -> Entry | None:
    """First the unpruned trials from the harshest, and their mixes. Then the best one's pruning is bisected."""
    waiting = [each for each in entries if each.standing is Standing.WAITING]
    waiting = [each for each in waiting if not reason_to_pass_over(each, entries, by)]
    if whole := [each for each in waiting if each.keep == 1]:
        alike = (each for each in whole if each.line == whole[0].line)
        return min(alike, key=lambda each: (each.is_mix, each.gentleness))
    if not waiting:
        return None

    def unpruned_cost(entry: Entry) -> float:
        return ((whole := _unpruned(entry, entries)) and whole.cost) or 0.0

    best = min(waiting, key=lambda each: (unpruned_cost(each), each.gentleness))
    rungs = sorted((each for each in waiting if _is_twin(each, best)), key=lambda each: each.keep)
    settled = [
        each for each in entries if each.line == best.line and each.keep < 1 and each.standing is Standing.ELIGIBLE
    ]
    # Where another target has found how much can be pruned, only as much can still win.
    return rungs[0] if any(not _is_twin(each, best) for each in settled) else rungs[len(rungs) // 2]


def _is_twin(one: Entry, other: Entry) -> bool:
    """Whether they differ in their pruning alone."""
    return (one.line, one.target, one.gentleness) == (other.line, other.target, other.gentleness)


def _unpruned(entry: Entry, entries: Sequence[Entry]) -> Entry | None:
    return next((each for each in entries if each.keep == 1 > entry.keep and _is_twin(each, entry)), None)


def _has_rival(entry: Entry, whole: Entry, entries: Sequence[Entry]) -> bool:
    """Whether an unpruned trial has beaten `whole`, and the sweep prunes that one as far."""
    if whole.standing is Standing.WAITING:
        same = (each for each in entries if (each.line, each.target, each.keep) == (whole.line, whole.target, 1))
        harsher = (each for each in same if each.gentleness < whole.gentleness)
        leaders = [each.leader or each for each in harsher if each.standing in (Standing.ELIGIBLE, Standing.BEHIND)]
    else:
        leaders = [whole.leader] if whole.leader and whole.leader.keep == 1 else []
    return any(_is_twin(each, leader) and each.keep == entry.keep for leader in leaders for each in entries)
