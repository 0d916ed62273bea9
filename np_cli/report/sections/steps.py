"""Each step, the work around the steps, and what a rerun needs."""

from collections.abc import Iterator, Mapping
from typing import Any

from np_cli.config.sweep import spell_setting
from np_cli.report.model import Report, TaskReport
from np_cli.report.sections.blocks import Block, Facts, Folded, Stage
from np_cli.report.summaries import Quantized, Roofline, Search, view
from np_cli.report.tables import Table, show_bytes, show_seconds


def step_blocks(report: Report) -> Iterator[Block]:
    main = report.main_tasks()
    yield from map(_stage, main)
    if others := [task for task in report.tasks if task not in main]:
        yield Folded("The work around the steps", list(map(_stage, others)))


def environment_blocks(report: Report) -> Iterator[Block]:
    environment = report.environment
    yield Facts(
        {role: named.get("name") for role, named in reversed(environment.inputs.items())}
        | environment.hardware
        | {"threads": environment.threads, "np": environment.np}
        | {"--set": environment.assignments}
    )
    if settings := [(key, spell_setting(value)) for key, value in report.configuration.items()]:
        yield Folded("Settings", [Table("", ("Setting", "Value"), settings)])
    yield Folded("Versions and hashes", [Facts(environment.model_dump())])


def _stage(task: TaskReport) -> Stage:
    cost = f"{show_seconds(task.seconds)}, {show_bytes(task.peak_memory_bytes)} at the peak" * bool(task.seconds)
    facts = _unshown(task.summary) | ({"artifacts": task.artifacts} if task.summary else {})
    details = [Folded("What it recorded", [Facts(facts)])] if facts else []
    return Stage(task.id, task.status, cost, task.highlights, details)


def _unshown(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Without the long lists that have sections of their own."""
    shown: tuple[str, ...] = ()
    if view(Quantized, summary):
        shown = ("layers",) if "layers" in summary else ("modules",)
    elif view(Roofline, summary) or view(Search, summary):
        shown = ("candidates", "evaluations")
    facts = {key: value for key, value in summary.items() if key not in shown}
    if isinstance(components := summary.get("components"), Mapping):
        facts["components"] = {
            name: _unshown(own) if isinstance(own, Mapping) else own for name, own in components.items()
        }
    return facts
