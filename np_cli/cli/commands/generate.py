"""np generate"""

import shutil
import textwrap
from typing import Annotated, Any

import typer

from np_cli.cli.options import (
    HERE,
    Assignments,
    DeviceOption,
    Folder,
    FormatOption,
    OutputFormat,
    TrialOption,
    TrustCode,
    with_device,
)
from np_cli.cli.output import show_json
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_table
from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.errors import InputError
from np_cli.report.tables import Table, show_seconds
from np_cli.runner.generate import generate_answers
from np_cli.runner.one_off import one_off_builder
from np_cli.workspace.experiment import load_trials

_GAP = 3  # between the table's columns
_NARROWEST = 20


def command(
    prompt: Annotated[str, typer.Option(help="The text to answer; for a speech model, an audio file.")],
    folder: Folder = HERE,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 128,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    checkpoint: Annotated[
        list[str] | None,
        typer.Option(help="The model to ask: INPUT_MODEL, OUTPUT_MODEL (both by default) or a step's name."),
    ] = None,
    trial: TrialOption = None,
    assignments: Assignments = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    if not prompt.strip() or any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("The prompt is empty, or is not UTF-8 text.", "Write some text.", "--prompt")
    trials = load_trials(folder, with_device(assignments, gpu_device))
    if trial not in range(len(trials)) and (trial is not None or len(trials) > 1):
        raise InputError(f"The experiment has trials 0 to {len(trials) - 1}.", "Name one of them.", "--trial")
    experiment = trials[trial or 0]
    names = checkpoint or [INPUT_MODEL, OUTPUT_MODEL]
    with ProgressDisplay() as display, one_off_builder(experiment.workspace, display, trust_code=trust_code) as builder:
        answers = generate_answers(builder, experiment, names, prompt, max_tokens, chat=chat)
    if format is OutputFormat.JSON:
        show_json({"prompt": prompt, "answers": answers})
        return
    width = max(shutil.get_terminal_size().columns // len(answers) - _GAP, _NARROWEST)
    rows = [[_wrapped(each["text"], width) for each in answers], [""] * len(answers), list(map(_footer, answers))]
    show_table(Table("", [each["model"] for each in answers], rows))


def _wrapped(text: str, width: int) -> str:
    """A table in a pipe is never folded, and two long answers would not fit side by side."""
    return "\n".join(textwrap.fill(line, width) for line in text.strip("\n").split("\n"))


def _footer(answer: dict[str, Any]) -> str:
    return f"{answer['tokens']} tokens in {show_seconds(answer['seconds'])}{', cut off' * answer.get('is_cut_off', 0)}"
