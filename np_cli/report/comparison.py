"""Several experiments side by side: their results, and the settings in which they differ."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from np_cli.config.sweep import spell_setting
from np_cli.report.model import Report
from np_cli.report.tables import Table, show_ratio, show_samples
from np_cli.report.trials import LATENCY, SIZE, Objective, objectives

NOT_RUN = "not run"
_RATIO_WORDS = {SIZE: ("smaller", "larger"), LATENCY: ("faster", "slower")}
_LONG_LIST = 6


@dataclass(frozen=True)
class ComparedRun:
    name: str
    settings: Mapping[str, Any]  # by dotted path
    report: Report | None


@dataclass(frozen=True)
class SideBySide:
    runs: Sequence[ComparedRun]
    warnings: Sequence[str]

    def differences(self) -> dict[str, list[Any]]:
        """For each setting that differs, every run's value or None. Runs without its step are ignored."""
        groups = [{_group(key) for key in each.settings} for each in self.runs]
        found = {}
        keys = dict.fromkeys(key for each in self.runs for key in each.settings)
        order = list(dict.fromkeys(map(_group, keys)))
        for key in sorted(keys, key=lambda key: order.index(_group(key))):
            values = [each.settings.get(key) for each in self.runs]
            compared = [value for value, own in zip(values, groups, strict=True) if _group(key) in own]
            follows_others = all(str(value).startswith("default (") for value in compared)
            if not follows_others and any(_meaning(value) != _meaning(compared[0]) for value in compared):
                found[key] = values
        return found

    def as_json(self) -> dict[str, Any]:
        differences = self.differences()
        experiments = [
            {
                "name": each.name,
                "status": each.report.status if each.report else NOT_RUN,
                "settings": {key: values[index] for key, values in differences.items()},
                "results": {
                    name: {"value": own.value, "source_value": own.source, "interval": own.span}
                    | ({"emulated": True} if own.is_emulated else {})
                    for name, own in _results(each).items()
                },
            }
            for index, each in enumerate(self.runs)
        ]
        return {"experiments": experiments, "warnings": list(self.warnings)}

    def tables(self) -> list[Table]:
        columns = ("", *(each.name for each in self.runs))
        settings = [(key, *_spelt(values)) for key, values in self.differences().items()]
        results = list(map(_results, self.runs))
        names = sorted(
            dict.fromkeys(name for own in results for name in own), key=lambda name: name not in _RATIO_WORDS
        )
        reports = [each.report for each in self.runs]
        rows = [
            ("Status", *(report.status.replace("_", " ") if report else NOT_RUN for report in reports)),
            *((name, *(_shown(name, own[name]) if name in own else "" for own in results)) for name in names),
            ("Measured on", *(show_samples(report.overall_metrics(), "\n") if report else "" for report in reports)),
        ]
        tables = (
            Table("Settings that differ", columns, settings),
            Table("OUTPUT_MODEL, each against its own input", columns, [row for row in rows if any(row[1:])]),
        )
        return [table for table in tables if table.rows]


def unlike_conditions(reports: Sequence[Report]) -> list[str]:
    """Warnings for runs whose figures are not comparable: other hardware, or other data."""
    timed = [report.environment for report in reports if report.profile]
    judged = [report.environment.inputs for report in reports if report.evaluate]
    warnings = []
    if len({(str(each.hardware), each.threads) for each in timed}) > 1:
        warnings.append("They were timed on different hardware or thread counts, so compare the ratios alone.")
    data = [inputs.get("evaluation") or inputs.get("calibration") or {} for inputs in judged]
    if len({str({key: value for key, value in each.items() if key != "name"}) for each in data}) > 1:
        warnings.append("They were evaluated on different data.")
    return warnings


def _meaning(value: object) -> object:
    """A default is the same as its value spelt out."""
    default = re.fullmatch(r"default \(([\w.-]+)(, .*)?\)", value) if isinstance(value, str) else None
    return default[1] if default else str(value) if isinstance(value, int | float) else value


def _group(key: str) -> str:
    """The step or the entry that a setting belongs to; "" for the experiment's own."""
    return key.partition(".")[0] if "[" in key else ""


def _results(run: ComparedRun) -> dict[str, Objective]:
    return objectives(run.report) if run.report else {}


def _shown(name: str, measure: Objective) -> str:
    if measure.source is None or measure.value is None or measure.is_emulated:
        return measure.text
    if name in _RATIO_WORDS:
        return f"{measure.text} ({show_ratio(measure.source, measure.value, *_RATIO_WORDS[name])})"
    change = f"{measure.text} ({measure.value - measure.source:+.4f})"
    if measure.span:
        change += f"\n95%: {' to '.join(f'{end - measure.source:+.3g}' for end in measure.span)}"
    return change


def _spelt(values: Sequence[Any]) -> list[str]:
    """The values as text. Long lists, such as the handlers, show only the items in which they differ."""
    lists = [list(map(spell_setting, value)) for value in values if isinstance(value, list)]
    shared = set.intersection(*map(set, lists)) if lists else set()

    def spell(value: object) -> str:
        if not isinstance(value, list):
            return "" if value is None else spell_setting(value)
        items = list(map(spell_setting, value))
        if len(shared) < _LONG_LIST:
            return "\n".join(items) if len(items) <= _LONG_LIST else f"{len(items)} items"
        return "\n".join((f"{len(shared)} in common", *(f"+ {item}" for item in items if item not in shared)))

    return list(map(spell, values))
