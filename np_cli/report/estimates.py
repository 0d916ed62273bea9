"""The Roofline's estimates for the unquantized model and for the best mix, from a roofline step or a search."""

import math
from dataclasses import dataclass

from np_cli.report.model import Report
from np_cli.report.step_summaries import step_summaries
from np_cli.summaries.roofline import Costs, RooflineCandidate, RooflineSummary, Serving
from np_cli.summaries.search import EvaluatedMix, SearchSummary

_NATIVE = "native"


@dataclass(frozen=True)
class BestMix:
    label: str
    estimate: Costs
    native: Costs
    serving: Serving
    search: SearchSummary | None = None  # the one that chose it

    @property
    def can_serve(self) -> bool:
        return can_serve(self.estimate)


def can_serve(mix: Costs) -> bool:
    """Whether its figures are for a batch that fits."""
    return bool(mix.fits or mix.batch)


def best_mix(report: Report) -> BestMix | None:
    """The last search's best mix. Without a search it is the Roofline's fastest, but only if the run made no model."""
    if searches := list(step_summaries(report, SearchSummary)):
        search, best = searches[-1], searches[-1].best
        return BestMix(best.label, best, search.baseline, search.roofline, search) if best else None
    rooflines = list(step_summaries(report, RooflineSummary))
    return fastest_mix(rooflines[-1]) if rooflines and not report.changes_model() else None


def fastest_mix(roofline: RooflineSummary) -> BestMix:
    """The fastest that can serve, if any can."""
    candidates = roofline.candidates
    best = next((each for each in candidates if can_serve(each)), candidates[0])
    native = next((each for each in candidates if _label(each) == _NATIVE), candidates[-1])
    return BestMix(_label(best), best, native, roofline)


def show_gpus(serving: Serving) -> str:
    return f"{serving.tensor_parallel_size} \N{MULTIPLICATION SIGN} {serving.hardware.description}"


def show_drop(search: SearchSummary, drop: float) -> str:
    if not math.isfinite(drop):
        return "undefined"
    return f"{drop:.2%}" if search.drop_is_relative else f"{drop:.3g} nats"


def show_drop_interval(search: SearchSummary, mix: EvaluatedMix) -> str:
    low, high = (show_drop(search, end) for end in mix.drop_interval)
    return f"{low.removesuffix(' nats')} to {high}" if math.isfinite(mix.drop) else ""


def _label(candidate: RooflineCandidate) -> str:
    return " ".join(f"{part}={mode}" for part, mode in candidate.modes.items() if mode != _NATIVE) or _NATIVE
