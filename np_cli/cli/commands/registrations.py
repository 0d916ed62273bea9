"""np models and np datasets"""

from pathlib import Path
from typing import Annotated

import typer

from np_cli.cli.options import FormatOption, OutputFormat
from np_cli.cli.output import show
from np_cli.cli.tables import show_rows
from np_cli.config.problems import shown
from np_cli.workspace.create import create_registration
from np_cli.workspace.layout import WorkspaceDir, current_workspace, find_workspace
from np_cli.workspace.listing import written_path


def _commands(kind: str, noun: str) -> typer.Typer:
    app = typer.Typer()

    @app.command(help=f"Register the {noun} that a YAML file describes, or the {noun} itself.")
    def register(
        file: Annotated[str, typer.Argument()],
        name: Annotated[str | None, typer.Option(help="By default the file's `name`, or else its own.")] = None,
        force: Annotated[bool, typer.Option("--force", help="Replace a registration of that name.")] = False,
    ) -> None:
        workspace = find_workspace() or WorkspaceDir(Path.cwd())
        path = create_registration(workspace, kind, file, name, force=force)
        show(f"Registered the {noun} `{path.stem}` in {shown(path)}")

    @app.command(help=f"List the registered {noun}s.")
    def ls(format: FormatOption = OutputFormat.TABLE) -> None:
        rows = [
            {"name": name, "path": written_path(file), "file": shown(file)}
            for name, file in current_workspace().registrations(kind).items()
        ]
        show_rows(rows, format, f"No {noun} is registered. None has to be: a project can name a path.")

    return app


models = _commands("model", "model")
datasets = _commands("dataset", "data set")
