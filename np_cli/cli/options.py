"""The arguments and flags that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class OutputFormat(StrEnum):
    TABLE = "table"
    JSON = "json"


HERE = Path()

FormatOption = Annotated[OutputFormat, typer.Option("--format", case_sensitive=False, help="How to show the result.")]
Folder = Annotated[
    Path, typer.Argument(metavar="DIR", show_default=False, help="An experiment's folder; by default this one.")
]
ModelArgument = Annotated[
    str, typer.Argument(help="A hub id, a folder, a model file, a registered name or a YAML file.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting this once: 'graph_quantize[0].scheme=W8-A16'."),
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Let a model's own code or pickle run.")]
ForceExport = Annotated[bool, typer.Option("--force", help="Replace files of the same names, and np's earlier export.")]
ProjectOption = Annotated[str | None, typer.Option("--project", help="By default the current or the only one.")]
TaskOption = Annotated[str | None, typer.Option("--task", help="What the model does, if it does not say itself.")]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="INPUT=1x3x224x224", help="Pin an input's shape. Repeatable.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=COLUMN", help="The column of a table that is its text, text_pair or label."),
]
DeviceOption = Annotated[str | None, typer.Option("--gpu-device", help="Where models run: auto, cpu or cuda:N.")]
StepOption = Annotated[str | None, typer.Option("--step", help="Such as 'graph_quantize[1]'. By default the first.")]
TrialOption = Annotated[int | None, typer.Option("--trial", metavar="N", help="One trial of a sweep, counted from 0.")]


def with_device(assignments: list[str] | None, gpu_device: str | None) -> list[str]:
    """On an experiment, `--gpu-device D` is short for `--set gpu_device=D`."""
    return [*(assignments or ()), *([f"gpu_device={gpu_device}"] if gpu_device else ())]
