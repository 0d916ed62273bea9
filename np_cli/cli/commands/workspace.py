"""np workspace"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from np_cli.api.workspace import init_workspace
from np_cli.cli.options import HERE
from np_cli.cli.output import show
from np_cli.config.problems import shown

app = typer.Typer()


@app.command()
def init(path: Annotated[Path, typer.Argument(help="The workspace's folder.")] = HERE) -> None:
    """Start a workspace, with a sample project that runs as it is."""
    workspace = init_workspace(path)
    sample = workspace.project("sample").experiment("int8").folder
    show(f"Made a workspace in {workspace.root}\nTry its sample: np run {shlex.quote(shown(sample))}")
