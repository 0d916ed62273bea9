"""The verdict as a few figures: speed, size, and accuracy with its interval."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import chain

from np_cli.report.estimates import BestMix, best_mix, can_serve, show_drop, show_drop_interval, show_gpus
from np_cli.report.model import MetricReport, Report, Status, TrialReport
from np_cli.report.step_summaries import step_summaries
from np_cli.report.tables import in_plain_words, show_bytes, show_metric, show_milliseconds, show_ratio, show_samples
from np_cli.report.trials import LATENCY, SIZE, objectives, show_settings
from np_cli.summaries.search import EvaluatedMix, SearchSummary

_SHARES = ("ACCURACY", "AGREEMENT", "F1", "LM_EVAL")
_WITHOUT_LABELS = ("KLD", "TEXT_AGREEMENT", "AGREEMENT", "SNR")  # the most telling first


class Tone(StrEnum):
    PLAIN = "plain"
    GOOD = "good"
    BAD = "bad"
    ABSENT = "absent"


@dataclass(frozen=True)
class IntervalBar:
    """A change, on a scale that also holds zero and any limit."""

    value: float
    low: float
    high: float
    limit: float | None = None

    def place(self, value: float) -> float:
        """Where a value lies along the card's scale, in percent."""
        held = (0, self.value, self.low, self.high, self.limit or 0)
        return round(8 + 84 * (value - min(held)) / (max(held) - min(held)), 1) if any(held) else 50


@dataclass(frozen=True)
class Card:
    title: str
    figure: str
    change: str = ""
    note: str = ""
    tone: Tone = Tone.PLAIN
    interval: IntervalBar | None = None


def verdict_cards(report: Report) -> list[Card]:
    if winner := report.winning_trial():
        return verdict_cards(winner)
    if report.trials:
        return list(_extremes(report.trials))
    if report.status in (Status.FAILED, Status.CANCELLED):
        return []
    measured = [*_accuracy(report)]
    if mix := best_mix(report):
        drop = [_drop(mix.search, mix.search.best)] if mix.search and mix.search.best else []
        return [*_estimated(mix), *drop, *measured]
    if not report.changes_model() or any(step_summaries(report, SearchSummary)):
        return measured
    gains = [*_speed(report), *_size(report)]
    if not report.ruined():
        unmeasured = Card("Accuracy", "Not measured", note="Add OUTPUT_MODEL under evaluate.", tone=Tone.ABSENT)
        return [*gains, *(measured or [unmeasured])]
    # A model that does not work has gained nothing, so no figure is shown as good.
    gains = [replace(card, tone=Tone.PLAIN) if card.tone is Tone.GOOD else card for card in gains]
    return [*gains, *(measured or [Card("Accuracy", "Ruined", note="The output check failed.", tone=Tone.BAD)])]


def leading_metric(metrics: list[MetricReport]) -> MetricReport | None:
    """The first that is measured against labels or a text, or else the most telling."""
    by_name = {metric.name: metric for metric in reversed(metrics)}
    labelled = (metric for metric in metrics if metric.source_value is not None)
    unlabelled = (by_name[name] for name in _WITHOUT_LABELS if name in by_name)
    return next(chain(labelled, unlabelled, metrics), None)


def _extremes(trials: Sequence[TrialReport]) -> Iterator[Card]:
    """A card each for the fastest, the smallest and the most accurate trial on a sweep's Pareto front."""
    front = [(trial, objectives(trial)) for trial in trials if trial.pareto]
    metric = leading_metric([metric for trial, _ in front for metric in trial.overall_metrics()])
    titles = {LATENCY: "Fastest", SIZE: "Smallest"} | ({metric.label: f"Best {metric.label}"} if metric else {})
    for name, title in titles.items():
        costs = [(own[name].cost, trial.trial) for trial, own in front if name in own and own[name].cost is not None]
        if not costs:
            continue
        best = trials[min(costs)[1]]
        own = objectives(best)
        others = [each for each in titles if each != name and each in own]
        texts = [own[each].text if each in (LATENCY, SIZE) else f"{each} {own[each].text}" for each in others]
        yield Card(f"{title}: trial {best.trial}", own[name].text, ", ".join(texts), show_settings(best))


def _ratio(title: str, before: float, after: float, words: tuple[str, str], change: str, note: str) -> Card:
    figure = show_ratio(before, after, *words)
    tone = Tone.PLAIN if figure == "the same" else Tone.GOOD if after < before else Tone.BAD
    return Card(title, figure.replace("x ", "\N{MULTIPLICATION SIGN} ").capitalize(), change, note, tone)


def _speed(report: Report) -> Iterator[Card]:
    pair = report.before_and_after()
    if not pair or pair[1].emulated:
        why = "It ran on float kernels, not a server's." if pair else "Add INPUT_MODEL and OUTPUT_MODEL under profile."
        yield Card("Speed", "Not measured", note=why, tone=Tone.ABSENT)
        return
    before, after = pair
    old, new = before.latency_ms, after.latency_ms
    note = f"Median of {after.executions} runs on {after.device}{', on random inputs' * after.random_inputs}."
    change = f"{show_milliseconds(old.median)} → {show_milliseconds(new.median)}"
    card = _ratio("Speed", old.median, new.median, ("faster", "slower"), change, note)
    if max(old.median, new.median) <= min(old.p90, new.p90):
        card = replace(card, tone=Tone.PLAIN, note=f"{note} The difference is within the timings' spread.")
    yield card
    if (slow := before.decode_tokens_per_second) and (fast := after.decode_tokens_per_second):
        change = f"{slow:,.1f} → {fast:,.1f} tokens/s"
        yield _ratio("Decoding", 1 / slow, 1 / fast, ("faster", "slower"), change, "After the first token.")


def _size(report: Report) -> Iterator[Card]:
    if sizes := report.sizes():
        pair, note = report.before_and_after(), ""
        if pair and not pair[1].emulated:
            note = f"Peak memory: {' → '.join(show_bytes(each.peak_memory_bytes) for each in pair)}."
        yield _ratio("Size", *sizes, ("smaller", "larger"), " → ".join(map(show_bytes, sizes)), note)


def _accuracy(report: Report) -> Iterator[Card]:
    if not (metric := leading_metric(report.overall_metrics())):
        return
    verdicts = [
        verdict
        for entry in report.evaluate
        for verdict in entry.requirements
        if metric in entry.metrics and verdict.name == metric.name
    ]
    is_bad = metric.value is None or report.ruined() or not all(verdict.met for verdict in verdicts)
    tone = Tone.BAD if is_bad else Tone.PLAIN
    samples = show_samples([metric])
    source, value = metric.source_value, metric.value
    is_share = metric.name.endswith(_SHARES) and all(0 <= (each or 0) <= 1 for each in (source, value))

    def level(value: float | None) -> str:
        return f"{value:.2%}" if is_share and value is not None else show_metric(metric, value)

    def difference(value: float) -> str:
        return (f"{100 * value:+.2f}" if is_share else f"{value:+.3g}").replace("-", "\N{MINUS SIGN}")

    if source is None or value is None:
        span = f"95% interval: {' to '.join(map(level, metric.value_interval))}. " if metric.value_interval else ""
        words = f"That is {grade}. " if (grade := in_plain_words(metric)) else ""
        note = f"{words}{span}On {samples}. {metric.note or ''}"
        yield Card(metric.label, level(value), "against the input model", note.strip(), tone)
        return
    interval, note = None, f"On {samples}. {metric.note or ''}"
    if ends := metric.difference_interval:
        limit = next((each.threshold - source for each in verdicts if each.threshold is not None), None)
        interval = IntervalBar(value - source, *ends, limit)
        is_better = (value > source) == metric.is_score
        reading = "No clear change." if ends[0] <= 0 <= ends[1] else f"Measurably {'better' if is_better else 'worse'}."
        note = f"95% interval: {' to '.join(map(difference, ends))}, on {samples}. {reading}"
    figure = difference(value - source) + " points" * is_share
    yield Card(metric.label, figure, f"{level(source)} → {level(value)}", note.strip(), tone, interval)


def _estimated(mix: BestMix) -> Iterator[Card]:
    native, best = mix.native, mix.estimate
    slow, fast = native.decode_tokens_per_second, best.decode_tokens_per_second
    note = f"The Roofline's estimate on {show_gpus(mix.serving)}, not a measurement."
    if not (mix.can_serve and can_serve(native)):
        note += f" {'The unquantized model' if mix.can_serve else 'This mix'} does not fit there."
    elif best.batch != native.batch:
        note += f" Its memory holds a batch of {best.batch}, up from {native.batch}."
    change = f"{slow:,.0f} → {fast:,.0f} tokens/s"
    yield _ratio("Decoding, estimated", 1 / slow, 1 / fast, ("faster", "slower"), change, note)
    sizes = native.weight_bytes, best.weight_bytes
    yield _ratio("Weights", *sizes, ("smaller", "larger"), " → ".join(map(show_bytes, sizes)), mix.label)


def _drop(search: SearchSummary, best: EvaluatedMix) -> Card:
    has_interval = all(map(math.isfinite, best.drop_interval))
    interval = IntervalBar(best.drop, *best.drop_interval, search.max_drop) if has_interval else None
    note = f"95% interval: {show_drop_interval(search, best)}, on {best.samples} samples. "
    note += f"The budget is {show_drop(search, search.max_drop)}"
    note += "." if best.is_certain else ", and the interval reaches past it."
    change = " → ".join(f"{each:.5g}" for each in (best.baseline_value, best.value) if math.isfinite(each))
    return Card(f"Drop in {search.metric}", show_drop(search, best.drop), change, note, Tone.PLAIN, interval)
