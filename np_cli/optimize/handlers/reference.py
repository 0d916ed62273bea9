"""Writes the page of handlers from their docstrings: `python -m np_cli.optimize.handlers.reference`."""

from collections.abc import Sequence
from pathlib import Path

from np_cli.optimize.handlers.catalog import TARGET_DEPENDENT
from np_cli.optimize.handlers.program.registry import PROGRAM_RULES
from np_cli.optimize.handlers.program.rules import ProgramRule
from np_cli.optimize.handlers.registry import GRAPH_RULES
from np_cli.optimize.rewrite import PREFIX
from np_cli.optimize.rewrite.rules import Phase, RewriteRule

PAGE = Path("docs/reference/handlers.md")
_INTRODUCTION = f"""# Pattern handlers

<!-- Generated from the handlers' docstrings by `python -m {__spec__.name}`. Do not edit. -->

In `run.detail.yaml`, each name starts with `{PREFIX}`. [graph_optimize](graph-optimize.md) says how to choose
the handlers, and in what order they run. Their files are under `np_cli/optimize/handlers/`.
"""


def render() -> str:
    sections = [_section("On the PyTorch program", PROGRAM_RULES)]
    sections += [_section(phase.value, [rule for rule in GRAPH_RULES if rule.phase is phase]) for phase in Phase]
    return "\n".join([_INTRODUCTION, *sections])


def _section(title: str, rules: Sequence[RewriteRule | ProgramRule]) -> str:
    lines = [f"## {title}", "", "| Handler | Does | On by default | File |", "|---|---|---|---|"]
    for rule in sorted(rules, key=lambda rule: rule.name):
        default = "where it is faster" if rule.name in TARGET_DEPENDENT else "yes"
        file = rule.rewrite.__module__.partition(".handlers.")[2].replace(".", "/")
        lines.append(f"| {rule.name.removeprefix(PREFIX)} | {rule.rewrite.__doc__} | {default} | `{file}.py` |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
