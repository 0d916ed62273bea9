"""The order in which trials run, and when one need not.

Pruning more, a harsher scheme and less float are each taken to be faster and less accurate. So a few trials settle
all the rest.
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
_CANDIDATES_KEY = re.compile(r"graph_quantize(\[\d+\])?\.automatic_mixed_precision\.candidates")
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
    line: object  # equal for trials that differ only in the five fields below
    target: str
    keep: float
    gentleness: float
    is_mix: bool = False  # it takes a search, which a plain scheme's result may make needless
    float_share: float = 0.0  # of the modules, which a mix leaves in float
    standing: Standing = Standing.WAITING
    cost: float | None = None  # milliseconds or bytes
    lost: str | None = None
    is_doubted: bool = False  # it MISSED only by an estimate
    leader: "Entry | None" = None  # the one that it is BEHIND

    @property
    def harshness(self) -> tuple[float, float, float]:
        """Less of each is harsher."""
        return self.keep, self.gentleness, self.float_share

    def is_as_harsh_as(self, other: "Entry") -> bool:
        return all(own <= theirs for own, theirs in zip(self.harshness, other.harshness, strict=True))


def entry_of(number: int, trial: ExperimentSpec, by: Cost) -> Entry:
    others = {key: value for key, value in trial.settings.items() if not _ORDERED_KEY.fullmatch(key)}
    *earlier, last = [None, *(step.resolved.settings for step in trial.recipe.steps if "quantize" in step.kind.name)]
    kind, gentleness, is_mix, float_share = last, 0.0, False, 0.0
    if isinstance(last, QuantizeSettings) and by is Cost.LATENCY and not last.budget:
        kind, is_mix = last.scheme.bits, bool(last.automatic)
        if float_share := _float_share(last):
            others = {key: value for key, value in others.items() if not _CANDIDATES_KEY.fullmatch(key)}
        gentleness = _FROM_HARSHEST.index(last.scheme.activations) + (is_mix and not float_share) / 2
    elif isinstance(last, LlmSettings) and last.precision and not last.chooses_types:
        kind, gentleness = last.precision.activation_mode, last.precision.weights.bits
    line = others, earlier, kind
    return Entry(number, line, trial.project.target, kept_share(trial.recipe), gentleness, is_mix, float_share)


def _float_share(settings: QuantizeSettings) -> float:
    """Only of a mix of the step's own scheme with float."""
    ratios = {each.scheme: each.ratio for each in settings.automatic.candidates} if settings.automatic else {}
    return (ratios[None] or 0.0) if ratios.keys() == {settings.scheme, None} else 0.0


def reason_to_pass_over(entry: Entry, entries: Sequence[Entry], by: Cost) -> str | None:
    place = entry.target, entry.harshness  # two schemes of one width are in no order
    alike = [each for each in entries if each.line == entry.line and (each.target, each.harshness) != place]
    more = "slower" if by is Cost.LATENCY else "larger"
    for other in (other for other in alike if other.standing is Standing.MISSED and entry.is_as_harsh_as(other)):
        # Every target gets the same pruned graph, and finds the same modules sensitive.
        if other.target == entry.target or other.keep < 1 or (other.is_mix and entry.is_mix):
            return f"Not run: it is expected to lose as much as trial {other.number}, or more."
    for other in (other for other in alike if other.target == entry.target):
        is_harsher = other.is_as_harsh_as(entry)
        if is_harsher and other.standing in (Standing.ELIGIBLE, Standing.BEHIND):
            return f"Not run: it is expected to be {more} than trial {other.number}."
        if is_harsher and other.standing is Standing.TOO_LARGE:
            return f"Not run: it is expected to be as large as trial {other.number}, which is too large."
    whole = _unpruned(entry, entries)
    if whole and whole.standing is Standing.FAILED:
        return f"Not run: trial {whole.number}, the same without pruning, failed."
    if whole and whole.standing is Standing.BEHIND and _has_missed_elsewhere(whole, entries):
        return "Not run: even without pruning, its scheme has missed on another target."
    if whole and _has_rival(entry, whole, entries):
        return f"Not run: it is expected to be {more} than another scheme or target that is pruned as far."
    return None


def next_entry(entries: Sequence[Entry], by: Cost) -> Entry | None:
    """First the plain schemes from the harshest, then the best one's pruning, and last the mixes."""
    waiting = [each for each in entries if each.standing is Standing.WAITING]
    waiting = [each for each in waiting if not reason_to_pass_over(each, entries, by)]
    whole = [each for each in waiting if each.keep == 1]
    pruned = [each for each in waiting if each.keep < 1 and _unpruned(each, entries) not in whole]
    # With nothing to prune, a mix is a better hope than a scheme that has missed on another target.
    if likely := [each for each in whole if not each.is_mix and (pruned or not _has_missed_elsewhere(each, entries))]:
        return min((each for each in likely if each.line == likely[0].line), key=lambda each: each.gentleness)
    if pruned:
        return _next_rung(pruned, entries)
    alike = [each for each in whole if (each.line, each.target) == (whole[0].line, whole[0].target)]
    if plain := [each for each in alike if not each.is_mix]:
        return min(plain, key=lambda each: each.gentleness)
    # A search is slow, so of two that are about as fast, the one that is likelier to pass goes first.
    return min(alike, key=lambda each: (each.float_share, -each.gentleness), default=None)


def unmixed(mix: Entry, entries: Sequence[Entry]) -> Entry | None:
    """The trial with its scheme alone, which it cannot be faster than."""
    place = mix.line, mix.target, (mix.keep, int(mix.gentleness), 0)
    return next((each for each in entries if (each.line, each.target, each.harshness) == place), None)


def _has_missed_elsewhere(entry: Entry, entries: Sequence[Entry]) -> bool:
    missed = (each for each in entries if each.standing is Standing.MISSED and each.target != entry.target)
    return any((each.line, each.harshness) == (entry.line, entry.harshness) for each in missed)


def _next_rung(waiting: Sequence[Entry], entries: Sequence[Entry]) -> Entry:
    """Bisects the pruning of the trial that is best without it."""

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
    return (one.line, one.target, one.harshness[1:]) == (other.line, other.target, other.harshness[1:])


def _unpruned(entry: Entry, entries: Sequence[Entry]) -> Entry | None:
    return next((each for each in entries if each.keep == 1 > entry.keep and _is_twin(each, entry)), None)


def _has_rival(entry: Entry, whole: Entry, entries: Sequence[Entry]) -> bool:
    """Whether an unpruned trial has beaten `whole`, and the sweep prunes that one as far."""
    if whole.standing is Standing.WAITING:
        same = (each for each in entries if (each.line, each.target, each.keep) == (whole.line, whole.target, 1))
        harsher = (each for each in same if each.is_as_harsh_as(whole) and not whole.is_as_harsh_as(each))
        leaders = [each.leader or each for each in harsher if each.standing in (Standing.ELIGIBLE, Standing.BEHIND)]
    else:
        leaders = [whole.leader] if whole.leader and whole.leader.keep == 1 else []
    return any(_is_twin(each, leader) and each.keep == entry.keep for leader in leaders for each in entries)
