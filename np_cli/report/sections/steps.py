"""Each step, the other tasks, and the environment."""

from collections.abc import Iterator, Mapping
from typing import Any

from np_cli.config.sweep import spell_setting
from np_cli.report.model import Report, Status, TaskReport
from np_cli.report.sections.blocks import Block, Folded, JsonTable, StatusBox
from np_cli.report.step_summaries import read_summary
from np_cli.report.tables import Table, show_bytes, show_seconds
from np_cli.summaries.advanced_quantize import AdvancedQuantizeSummary
from np_cli.summaries.ffn_quantize import FfnSummary
from np_cli.summaries.graph_prune import PruneSummary
from np_cli.summaries.graph_quantize import ComponentsSummary, QuantizeSummary, kernel_label
from np_cli.summaries.roofline import RooflineSummary
from np_cli.summaries.search import SearchSummary

# The long lists of each summary that have sections of their own.
_SHOWN_ELSEWHERE: dict[type, tuple[str, ...]] = {
    AdvancedQuantizeSummary: ("modules",),
    FfnSummary: ("layers",),
    PruneSummary: ("layers", "curve"),
    QuantizeSummary: ("layers",),
    RooflineSummary: ("candidates",),
    SearchSummary: ("candidates", "evaluations"),
}


def step_blocks(report: Report) -> Iterator[Block]:
    main = report.main_tasks()
    yield from map(_status_box, main)
    if others := [task for task in report.tasks if task not in main]:
        yield Folded("Other tasks", list(map(_status_box, others)))


def environment_blocks(report: Report) -> Iterator[Block]:
    environment = report.environment
    yield JsonTable(
        {role: named.get("name") for role, named in reversed(environment.inputs.items())}
        | environment.hardware
        | {"threads": environment.threads, "np": environment.np}
        | {"--set": environment.assignments}
    )
    if settings := [(key, spell_setting(value)) for key, value in report.configuration.items()]:
        yield Folded("Settings", [Table("", ("Setting", "Value"), settings)])
    yield Folded("Versions and hashes", [JsonTable(environment.model_dump())])


def _status_box(task: TaskReport) -> StatusBox:
    cost = f"{show_seconds(task.seconds)}, {show_bytes(task.peak_memory_bytes)} at the peak" * bool(task.seconds)
    facts = _facts(task.summary, read_summary(task)) | ({"artifacts": task.artifacts} if task.summary else {})
    details = [Folded("What it recorded", [JsonTable(facts)])] if facts else []
    status = Status.REQUIREMENT_NOT_MET if task.ruined or task.unmet else task.status
    return StatusBox(task.id, status, cost, task.highlights, details)


def _facts(recorded: Mapping[str, Any], summary: object) -> dict[str, Any]:
    facts = {key: value for key, value in recorded.items() if key not in _SHOWN_ELSEWHERE.get(type(summary), ())}
    if isinstance(summary, QuantizeSummary):
        facts["modules"] = {kernel_label(kernel): count for kernel, count in summary.modules.items()}
    elif isinstance(summary, ComponentsSummary):
        parts = summary.components.items()
        facts["components"] = {name: _facts(recorded["components"][name], part) for name, part in parts}
    return facts
