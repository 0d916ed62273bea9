"""np export"""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from np_cli.api.experiment import Experiment
from np_cli.cli.options import HERE, Folder, ForceExport, FormatOption, OutputFormat, TrialOption, TrustCode
from np_cli.cli.output import show, show_json, warn
from np_cli.cli.progress import ProgressDisplay
from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.config.steps import STEP_KINDS

_CHECKPOINTS = (INPUT_MODEL, OUTPUT_MODEL, *map(str.upper, STEP_KINDS))


def command(
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    folder: Folder = HERE,
    checkpoint: Annotated[
        str, typer.Option(help="INPUT_MODEL, OUTPUT_MODEL or a step's name.", autocompletion=lambda: _CHECKPOINTS)
    ] = OUTPUT_MODEL,
    trial: TrialOption = None,
    force: ForceExport = False,
    anyway: Annotated[
        bool, typer.Option("--anyway", help="Export a result that is unfinished, out of date or misses a requirement.")
    ] = False,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    with ProgressDisplay() as display:
        progress = partial(display.progressed, "export")
        exported = Experiment(folder).export(
            output,
            checkpoint=checkpoint,
            trial=trial,
            force=force,
            anyway=anyway,
            trust_code=trust_code,
            progress=progress,
        )
    warn(*exported.warnings)
    if format is OutputFormat.JSON:
        show_json(asdict(exported))
    else:
        show(f"Exported {exported.checkpoint} to {exported.output}: {', '.join(exported.files)}")
