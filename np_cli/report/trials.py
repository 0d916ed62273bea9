"""A sweep's trials side by side: their Pareto front, their verdict and their tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.config.sweep import spell_setting
from np_cli.errors import InputError, RequirementError
from np_cli.measure.metrics import Metric
from np_cli.report.estimates import best_mix, show_drop
from np_cli.report.model import MetricReport, Report, Status, TrialReport
from np_cli.report.tables import (
    Table,
    headline,
    measurement_tables,
    report_tables,
    show_bytes,
    show_metric,
    show_milliseconds,
)

_ENDED_EARLY = (Status.FAILED, Status.CANCELLED)
_SELF_EXPLAINING = ("target", "scheme", "algorithm")
SIZE, LATENCY = "Size", "Latency"


@dataclass(frozen=True)
class Objective:
    """One measure of a trial's OUTPUT_MODEL."""

    value: float | None
    text: str
    source: float | None = None  # INPUT_MODEL's own value
    span: tuple[float, float] | None = None  # the 95% interval; that of a difference is put around the source's value
    higher_is_better: bool = False
    is_emulated: bool = False

    @property
    def cost(self) -> float | None:
        """Less is better, so a score is negated. None if it says nothing of a deployed model."""
        if self.is_emulated:
            return None
        if self.value is None or not math.isfinite(self.value):
            return math.inf
        return -self.value if self.higher_is_better else self.value


def objectives(trial: Report) -> dict[str, Objective]:
    """Size, median latency and every metric, by the heading of its column."""
    if trial.status in _ENDED_EARLY or OUTPUT_MODEL not in trial.checkpoints:
        return {}
    size, sizes, pair = trial.checkpoints[OUTPUT_MODEL].size_bytes, trial.sizes(), trial.before_and_after()
    found = {SIZE: Objective(size, show_bytes(size), sizes[0] if sizes else None)} if size else {}  # a mix has none
    timings = (entry for entry in trial.profile if trial.is_same(entry.model, OUTPUT_MODEL))
    if timing := pair[1] if pair else next(timings, None):
        median, before = timing.latency_ms.median, pair[0].latency_ms.median if pair else None
        text = show_milliseconds(median) + ", emulated" * timing.emulated
        found[LATENCY] = Objective(median, text, before, is_emulated=timing.emulated)
    for metric in (metric for entry in trial.evaluate for metric in entry.metrics):
        if trial.is_same(metric.target_model, OUTPUT_MODEL):
            found.setdefault(metric.label, _score(metric, trial.is_same(metric.source_model, INPUT_MODEL)))
    return found | _searched(trial)


def _score(metric: MetricReport, is_against_input: bool) -> Objective:
    source, span = metric.source_value, metric.value_interval
    if source is not None and metric.difference_interval:
        span = source + metric.difference_interval[0], source + metric.difference_interval[1]
    return Objective(
        metric.value, show_metric(metric, metric.value), source if is_against_input else None, span, metric.is_score
    )


def _searched(trial: Report) -> dict[str, Objective]:
    """What a search or a Roofline alone says of its best mix."""
    mix = best_mix(trial)
    if not mix or not mix.can_serve:
        return {}
    speed = mix.estimate.decode_tokens_per_second
    source = mix.native.decode_tokens_per_second if trial.changes_model() else None
    measures = {"Est. tokens/s": Objective(speed, f"{speed:,.0f}", source, higher_is_better=True)}
    if (search := mix.search) and search.best:
        measures[f"Drop in {search.metric}"] = Objective(search.best.drop, show_drop(search, search.best.drop))
    return measures


def pareto_flags(trials: Sequence[Report]) -> list[bool]:
    """Trials that meet their requirements compete; if there is none, those that finished do."""
    status = Status.SUCCEEDED if any(t.status is Status.SUCCEEDED for t in trials) else Status.REQUIREMENT_NOT_MET
    measured = {
        index: {name: each.cost for name, each in objectives(trial).items() if each.cost is not None}
        for index, trial in enumerate(trials)
        if trial.status is status
    }
    shared = [name for name in next(iter(measured.values()), {}) if all(name in own for own in measured.values())]
    costs = {index: [own[name] for name in shared] for index, own in measured.items()}

    def is_dominated(own: list[float]) -> bool:
        return any(other != own and all(a <= b for a, b in zip(other, own, strict=True)) for other in costs.values())

    return [bool(measured.get(index)) and not is_dominated(costs[index]) for index in range(len(trials))]


def sweep_status(trials: Sequence[Report]) -> Status:
    """A sweep succeeds if any one trial meets its requirements."""
    seen = {trial.status for trial in trials}
    ranked = (Status.CANCELLED, Status.FAILED, Status.SUCCEEDED)
    return next((status for status in ranked if status in seen), Status.REQUIREMENT_NOT_MET)


def find_trial(report: Report, number: int | None) -> TrialReport:
    if not report.trials:
        raise InputError("The last run was not a sweep.", "Leave the flag out.", "--trial")
    if number is None and report.names_winner and report.status is Status.REQUIREMENT_NOT_MET:
        fix = "`np report` says why each lost. `--trial N --anyway` exports one regardless."
        raise RequirementError("No trial meets the requirements, so there is no winner.", fix)
    if number is None and report.names_winner and report.status in _ENDED_EARLY:
        raise InputError("The last run ended before it named a winner.", "`np run` resumes it.")
    if (winner := report.winning_trial()) and number in (None, winner.trial):
        return winner
    if number is None or number not in range(len(report.trials)):
        front = f" On the Pareto front: {pareto_front(report)}." if pareto_front(report) else ""
        is_sweep = "The last run was a sweep, with a result for each trial."
        problem = is_sweep if number is None else f"There is no trial {number!r:.40}."
        raise InputError(problem, f"Choose one with `--trial N`, from 0 to {len(report.trials) - 1}.{front}", "--trial")
    return report.trials[number]


def verdict(report: Report) -> str:
    """Any report in a line."""
    if not (trials := report.trials):
        return headline(report)
    if report.winner and (winner := report.winning_trial()):
        caveat = "" if report.winner.confirmed else " But that is not confirmed: see the winner's notes."
        return f"Trial {winner.trial} wins: {short_settings(winner)}. {headline(winner)}{caveat}"
    if report.names_winner and report.status is Status.REQUIREMENT_NOT_MET:
        return "No trial meets the requirements."
    words = {
        Status.SUCCEEDED: "succeeded",
        Status.REQUIREMENT_NOT_MET: "missed a requirement",
        Status.FAILED: "failed",
        Status.CANCELLED: "cancelled",
    }
    counts = {word: sum(trial.status is status for trial in trials) for status, word in words.items()}
    parts = [f"Trials: {', '.join(f'{count} {word}' for word, count in counts.items() if count)}."]
    if front := pareto_front(report):
        parts.append(f"Pareto front: {front}.")
    if report.status in _ENDED_EARLY:
        parts.append("`np run` does what is missing.")
    return " ".join(parts)


def show_settings(trial: TrialReport) -> str:
    return ", ".join(f"{key} = {spell_setting(value)}" for key, value in trial.settings.items())


def short_settings(trial: TrialReport) -> str:
    """Such as `openvino, W8-A8, keep 0.7`, or `95% W8-A8 + 5% FLOAT`."""
    words = {}
    for key, value in trial.settings.items():
        name, items = key.rpartition(".")[2], value if isinstance(value, list) else [None]
        if name == "steps" and all(isinstance(each, str) for each in items):
            words[key] = " + ".join(map(str, items))
        elif (step := key.removesuffix(".automatic_mixed_precision.candidates")) != key and all(map(_has_ratio, items)):
            words.pop(f"{step}.automatic_mixed_precision", None)
            words[f"{step}.scheme"] = " + ".join(f"{100 * each['ratio']:g}% {each['scheme']}" for each in value)
        else:
            words.setdefault(key, f"{name} " * (name not in _SELF_EXPLAINING) + spell_setting(value))
    return ", ".join(words.values())


def _has_ratio(candidate: object) -> bool:
    return isinstance(candidate, dict) and "scheme" in candidate and isinstance(candidate.get("ratio"), int | float)


def pareto_front(report: Report) -> str:
    return ", ".join(str(trial.trial) for trial in report.trials if trial.pareto)


def result_tables(report: Report) -> list[Table]:
    """Any report's tables."""
    if not report.trials:
        return report_tables(report)
    if report.names_winner:
        winner = report.winning_trial()
        results = [table for table in measurement_tables(winner) if table.title == "Result"] if winner else []
        return [*contest_tables(report), *results]
    troubles = [(str(trial.trial), text) for trial in report.trials for text in trial.problems()]
    trouble_table = [Table("Failed or not met", ("Trial", "Why"), troubles)] if troubles else []
    return [*trouble_table, trial_table(report.trials)]


def contest_tables(report: Report) -> list[Table]:
    """The trials that were built, each with why it lost, and then the others by their reason."""
    measured = {trial.trial: objectives(trial) for trial in report.trials}
    required = {each.name for trial in report.trials for entry in trial.evaluate for each in entry.requirements}
    names = list(dict.fromkeys(name for own in measured.values() for name in own))
    names = [name for name in names if name in (SIZE, LATENCY, Metric.SNR, Metric.KLD) or name.split()[0] in required]
    rows, others = list[Sequence[str]](), dict[str, list[str]]()
    for trial in report.trials:
        if not (own := measured[trial.trial]) and trial.status in (Status.SKIPPED, Status.CANCELLED):
            others.setdefault(trial.lost or "", []).append(str(trial.trial))
            continue
        figures = (own[name].text if name in own else "" for name in names)
        rows.append((str(trial.trial), short_settings(trial), *figures, "yes" * trial.pareto, trial.lost or "It wins."))
    tables = [Table("Trials", ("Trial", "Settings", *names, "Pareto", "Outcome"), rows, ends_in_prose=True)]
    passed_over = [(", ".join(numbers), why) for why, numbers in others.items()]
    return tables + [Table("Passed over", ("Trials", "Why"), passed_over)] * bool(others)


def trial_table(trials: Sequence[TrialReport]) -> Table:
    keys = list(dict.fromkeys(key for trial in trials for key in trial.settings))
    measured = [objectives(trial) for trial in trials]
    names = list(dict.fromkeys(name for own in measured for name in own))
    rows = [
        (
            str(trial.trial),
            *(spell_setting(trial.settings.get(key, "")) for key in keys),
            "not met" if trial.status is Status.REQUIREMENT_NOT_MET else trial.status.value,
            *(own[name].text if name in own else "" for name in names),
            "yes" * trial.pareto,
        )
        for trial, own in zip(trials, measured, strict=True)
    ]
    return Table("Trials", ("Trial", *keys, "Status", *names, "Pareto"), rows)


def trial_warnings(trials: Sequence[TrialReport]) -> list[str]:
    """Each once, with the trials that gave it."""
    numbers: dict[str, list[str]] = {}
    for trial in trials:
        for text in dict.fromkeys(trial.every_warning()):
            numbers.setdefault(text, []).append(str(trial.trial))
    return [
        text if len(own) == len(trials) else f"Trial{'s' * (len(own) > 1)} {', '.join(own)}: {text}"
        for text, own in numbers.items()
    ]
