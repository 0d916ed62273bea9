"""A sweep's trials side by side: which of them no other beats, and the words and tables for that."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from np_cli.config.measures import OUTPUT_MODEL
from np_cli.config.sweep import spell_setting
from np_cli.engines.measure.metrics import Metric
from np_cli.errors import InputError
from np_cli.report.model import Report, Status, TrialReport
from np_cli.report.tables import Table, headline, report_tables, show_bytes, show_metric, show_milliseconds

_ENDED_EARLY = (Status.FAILED, Status.CANCELLED)


@dataclass(frozen=True)
class Objective:
    """One measure of a trial's OUTPUT_MODEL."""

    cost: float | None  # less is better, so a score is negated. None if it says nothing of a deployed model
    text: str


def objectives(trial: Report) -> dict[str, Objective]:
    """Size, median latency and every metric, by the heading of its column."""
    if trial.status in _ENDED_EARLY or OUTPUT_MODEL not in trial.checkpoints:
        return {}
    size = trial.checkpoints[OUTPUT_MODEL].size_bytes
    found = {"Size": Objective(size, show_bytes(size))} if size else {}  # a mix has none until it is exported
    if timing := next((entry for entry in trial.profile if trial.is_same(entry.model, OUTPUT_MODEL)), None):
        median = timing.latency_ms.median
        text = show_milliseconds(median) + ", emulated" * timing.emulated
        found["Latency"] = Objective(None if timing.emulated else median, text)
    for metric in (metric for entry in trial.evaluate for metric in entry.metrics):
        if trial.is_same(metric.target_model, OUTPUT_MODEL):
            is_score = metric.higher_is_better
            sign = -1 if (Metric(metric.name).higher_is_better if is_score is None else is_score) else 1
            cost = sign * metric.value if metric.value is not None and math.isfinite(metric.value) else math.inf
            found.setdefault(metric.label, Objective(cost, show_metric(metric, metric.value)))
    return found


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

    def is_beaten(own: list[float]) -> bool:
        return any(other != own and all(a <= b for a, b in zip(other, own, strict=True)) for other in costs.values())

    return [bool(measured.get(index)) and not is_beaten(costs[index]) for index in range(len(trials))]


def sweep_status(trials: Sequence[Report]) -> Status:
    """`require` sifts a sweep's trials, so one that meets it is enough."""
    seen = {trial.status for trial in trials}
    ranked = (Status.CANCELLED, Status.FAILED, Status.SUCCEEDED, Status.REQUIREMENT_NOT_MET)
    return next(status for status in ranked if status in seen)


def find_trial(report: Report, number: int | None) -> TrialReport:
    if not report.trials:
        raise InputError("The last run was not a sweep.", "Leave the flag out.", "--trial")
    if number is None or not 0 <= number < len(report.trials):
        front = f" On the Pareto front: {pareto_front(report)}." if pareto_front(report) else ""
        problem = (
            "The last run was a sweep, with a result for each trial."
            if number is None
            else f"There is no trial {number}."
        )
        raise InputError(problem, f"Choose one with `--trial N`, from 0 to {len(report.trials) - 1}.{front}", "--trial")
    return report.trials[number]


def verdict(report: Report) -> str:
    """Any report in a line."""
    if not (trials := report.trials):
        return headline(report)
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


def pareto_front(report: Report) -> str:
    return ", ".join(str(trial.trial) for trial in report.trials if trial.pareto)


def result_tables(report: Report) -> list[Table]:
    """Any report's tables."""
    if not report.trials:
        return report_tables(report)
    troubles = [(str(trial.trial), text) for trial in report.trials for text in _troubles(trial)]
    trouble_table = [Table("Failed or not met", ("Trial", "Why"), troubles)] if troubles else []
    return [*trouble_table, trial_table(report.trials)]


def trial_table(trials: Sequence[TrialReport]) -> Table:
    measured = [objectives(trial) for trial in trials]
    names = list(dict.fromkeys(name for own in measured for name in own))
    rows = [
        (
            str(trial.trial),
            *map(spell_setting, trial.settings.values()),
            "not met" if trial.status is Status.REQUIREMENT_NOT_MET else trial.status.value,
            *(own[name].text if name in own else "" for name in names),
            "yes" * trial.pareto,
        )
        for trial, own in zip(trials, measured, strict=True)
    ]
    return Table("Trials", ("Trial", *trials[0].settings, "Status", *names, "Pareto"), rows)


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


def _troubles(trial: TrialReport) -> Iterator[str]:
    yield from filter(None, [trial.error])
    yield from trial.unmet()
