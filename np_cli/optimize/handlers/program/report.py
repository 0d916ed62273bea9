"""What the program handlers did during a model's export, kept beside the model. Does not import PyTorch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from np_cli.errors import InputError

REPORT_FILE = "np_program.json"
_VERSION = 1


@dataclass(frozen=True)
class ProgramReport:
    nodes_before: int
    nodes_after: int
    fired: dict[str, int]
    rejected_handlers: list[str]
    warnings: list[str]


def write_program_report(report: ProgramReport, folder: Path, component: str | None = None) -> None:
    _path(folder, component).write_text(json.dumps({"version": _VERSION, **asdict(report)}), encoding="utf-8")


def read_program_report(folder: Path, component: str | None = None) -> ProgramReport | None:
    """None for a model that did not come straight from PyTorch."""
    path = _path(folder, component)
    if not path.is_file():
        return None
    stored = json.loads(path.read_bytes())
    if stored.pop("version") > _VERSION:
        raise InputError("A newer np wrote this file.", "Upgrade np.", str(path))
    return ProgramReport(**stored)


def _path(folder: Path, component: str | None) -> Path:
    return folder / (f"{component}.{REPORT_FILE}" if component else REPORT_FILE)
