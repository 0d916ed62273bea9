"""np workspace"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from np_cli.cli.options import HERE
from np_cli.cli.output import show
from np_cli.config.problems import shown
from np_cli.workspace.sample import init_workspace

app = typer.Typer()


@app.command()
def init(path: Annotated[Path, typer.Argument(help="The workspace's folder.")] = HERE) -> None:
    """Start a workspace, with a sample project that runs as it is."""
    experiment = init_workspace(path.expanduser())
    show(f"Made a workspace in {path.expanduser().resolve()}\nTry its sample: np run {shlex.quote(shown(experiment))}")
