"""np modules, np analyze and np generate, which look at an experiment's models."""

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
    StepOption,
    TrialOption,
    TrustCode,
    with_device,
)
from np_cli.cli.output import show, show_json
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_rows, show_table
from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.errors import InputError
from np_cli.quantize.graph.settings import AutomaticSettings, ErrorMetric
from np_cli.report.tables import Table, show_seconds
from np_cli.runner.inspection import analyze_sensitivity, generate_answers, list_modules
from np_cli.runner.one_off import one_off_builder
from np_cli.workspace.experiment import load_experiment, load_trials

modules = typer.Typer()
analyze = typer.Typer()

_GAP = 3  # between the columns of answers
_NARROWEST = 20


@modules.command()
def ls(
    folder: Folder = HERE,
    step: StepOption = None,
    assignments: Assignments = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """List each module's id, name, operator, shape and precision, as graph_quantize meets them."""
    experiment = load_experiment(folder, with_device(assignments, gpu_device))
    with ProgressDisplay() as display, one_off_builder(experiment.workspace, display, trust_code=trust_code) as builder:
        rows = list_modules(builder, experiment, step)
    show_rows(rows, format, "The model has no module that can be quantized.")


@analyze.command()
def sensitivity(
    folder: Folder = HERE,
    step: StepOption = None,
    metric: Annotated[ErrorMetric, typer.Option(case_sensitive=False, help="What to rank by.")] = ErrorMetric.SNR,
    samples: Annotated[int, typer.Option(min=1, help="Calibration samples to try.")] = AutomaticSettings.num_samples,
    assignments: Assignments = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    """Rank the modules by their sensitivity: the error from quantizing each alone."""
    experiment = load_experiment(folder, with_device(assignments, gpu_device))
    with ProgressDisplay() as display, one_off_builder(experiment.workspace, display, trust_code=trust_code) as builder:
        found = analyze_sensitivity(builder, experiment, step, metric, samples)
    if format is OutputFormat.JSON:
        show_json(found)
        return
    cells = ["{id}", "{name}", "{operator}", "{precision}", "{snr:.1f} dB", "{mse:.3g}", "{kld:.3g}", "{share:.1%}"]
    header = ["Id", "Name", "Operator", "Precision", "SNR", "MSE", "KLD", "Share of error"]
    if "component" in found["modules"][0]:
        cells, header = ["{component}", *cells], ["Component", *header]
    show_table(Table("", header, [[cell.format_map(row) for cell in cells] for row in found["modules"]]))
    show(f"\nMeasured on {found['samples']} {'random inputs' if found['random_inputs'] else 'calibration samples'}.")
    show(found["verdict"])


def generate(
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
    ending = ", cut off" if answer.get("is_cut_off") else ""
    return f"{answer['tokens']} tokens in {show_seconds(answer['seconds'])}{ending}"
