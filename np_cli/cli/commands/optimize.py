"""np optimize"""

import shlex
import textwrap
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from np_cli.api.experiment import Experiment
from np_cli.cli.commands.run import run_and_show, show_end
from np_cli.cli.options import (
    Columns,
    DeviceOption,
    ForceExport,
    FormatOption,
    ModelArgument,
    OutputFormat,
    Shapes,
    TaskOption,
    TrustCode,
)
from np_cli.cli.output import say, show
from np_cli.cli.progress import ProgressDisplay
from np_cli.config.optimizing import DEFAULT_DROP, DEFAULT_TIME_LIMIT
from np_cli.config.problems import shown
from np_cli.config.project import TARGETS
from np_cli.config.run_files import RUN_FILE
from np_cli.report.model import target_of
from np_cli.runner.destination import Destination
from np_cli.runner.executors import ExecutorKind, RunOptions
from np_cli.runner.export import check_output
from np_cli.workspace.layout import WorkspaceDir, find_workspace
from np_cli.workspace.optimizing import Request, create_optimization

_MAX_DROP = (
    f"The share of the task's metric that may be lost, or without labels, of agreement. By default {DEFAULT_DROP}."
)
_TIME_LIMIT = f"Then it chooses among the trials so far. By default {DEFAULT_TIME_LIMIT}, or none for a language model."


def command(
    model: ModelArgument,
    data: Annotated[str, typer.Option(help="Samples, to calibrate on, to choose by and to confirm with.")],
    output: Annotated[Path | None, typer.Option(help="The folder to export the winner to.")] = None,
    max_drop: Annotated[str | None, typer.Option(metavar="SHARE", help=_MAX_DROP)] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="METRIC=LIMIT", help="Such as SNR=25 or F1.max_drop=0.02. Repeatable.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="Try only this runtime. Repeatable.", autocompletion=lambda: TARGETS.choices),
    ] = None,
    time_limit: Annotated[str | None, typer.Option(metavar="15m", help=_TIME_LIMIT)] = None,
    max_size: Annotated[str | None, typer.Option(metavar="90MB", help="The largest that the result may be.")] = None,
    name: Annotated[str | None, typer.Option(help="Of the project that it makes. By default the model's.")] = None,
    task: TaskOption = None,
    shape: Shapes = None,
    column: Columns = None,
    gpu_device: DeviceOption = None,
    force: ForceExport = False,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    output = output and output.expanduser()
    if output:  # now, and not after the search
        own = Path(model).expanduser()
        check_output(Destination(output, force, "--output"), [own.parent if own.is_file() else own])
    request = Request(
        model,
        data,
        max_drop,
        require or (),
        target or (),
        time_limit,
        max_size,
        name,
        task,
        shape or (),
        column or (),
        gpu_device,
    )
    folder = create_optimization(find_workspace() or WorkspaceDir(Path.cwd()), request)
    say(f"The experiment is {shown(folder / RUN_FILE)}")
    report = run_and_show(folder, RunOptions((), False, trust_code, ExecutorKind.LOCAL, None), format)
    show_end(folder, report, format)
    tell = show if format is OutputFormat.TABLE else say
    if output is None:
        tell(f"To export it: np export {shlex.quote(shown(folder))} --output FOLDER")
        return
    with ProgressDisplay() as display:
        progress = partial(display.progressed, "export")
        Experiment(folder).export(output, force=force, trust_code=trust_code, progress=progress)
    runtime = (winner := report.winning_trial()) and target_of(winner)
    loading = f" To load it:\n{textwrap.indent(runtime.loading(output), '    ')}" if runtime and runtime.loading else ""
    tell(f"Exported to {output}.{loading}")
