"""The `np` command. Only the module of the command that was typed is imported, so that `np` answers at once."""

import atexit
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Annotated, NoReturn

import typer

from np_cli.cli.output import say
from np_cli.errors import InputError, NpError

# Where each command's function, or its group's Typer app, lies in np_cli.cli.commands; and its help.
COMMANDS = {
    "optimize": ("optimize:command", "Find the fastest model that has the accuracy that you state."),
    "workspace": ("projects:workspace_app", "Start a workspace, with a sample project."),
    "projects": ("projects:app", "Create and list projects: a model with its data."),
    "experiments": ("experiments:app", "Create and list experiments, and write their detail files."),
    "validate": ("validate:command", "Check an experiment's files, without opening the model."),
    "run": ("run:command", "Run an experiment, and show size, latency and accuracy before and after."),
    "status": ("jobs:status", "Show how an experiment's last job is doing."),
    "cancel": ("jobs:cancel", "Stop an experiment's running job."),
    "report": ("report:report", "Show the result of the last run."),
    "export": ("report:export", "Copy a result out, with what is needed to use it."),
    "generate": ("inspection:generate", "Show a language model's answers before and after, side by side."),
    "modules": ("inspection:modules", "List the modules that mixed_precision can name."),
    "analyze": ("inspection:analyze", "Rank modules by their sensitivity: the error from quantizing each alone."),
    "profile": ("measure:profile", "Time one model, without a project."),
    "evaluate": ("measure:evaluate", "Measure one model on a data set, without a project."),
    "ffn": ("ffn:app", "List or quantize an ONNX model's linear layers, without a project."),
    "roofline": ("roofline:command", "Estimate each precision mix's speed on a GPU, from config.json alone."),
    "search": ("search:command", "Find a language model's fastest precision mix inside an accuracy budget."),
    "jobs": ("jobs:app", "List jobs, and show one with its log."),
    "cache": ("cache:app", "List the store's entries, and remove those that nothing uses."),
    "models": ("registrations:models", "Name a model once, with its shapes and preprocessing."),
    "datasets": ("registrations:datasets", "Name a data set once, with its columns and labels."),
    "devices": ("devices:app", "List this machine's processors and targets."),
}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    words = list(sys.argv[1:] if arguments is None else arguments)
    is_debugging = "--debug" in words
    words = [word for word in words if word != "--debug"]
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # looking for them reads every installed package
    gc.set_threshold(100_000)  # importing makes many objects, and next to no garbage
    atexit.register(_skip_last_collection)
    for library in ("torchao", "torch.utils._pytree"):  # wherever torchao is installed, they complain on import
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        application(_typed_command(words))(words or ["--help"], prog_name="np")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if is_debugging:
            traceback.print_exc()
        sys.exit(_explain(error))
    finally:
        signal.signal(signal.SIGTERM, previous)
    sys.exit(0)


def _skip_last_collection() -> None:
    """Skips the garbage collection at exit, which only delays it, unless triton would report the rest as a leak."""
    if "triton" not in sys.modules:
        gc.freeze()


def _explain(error: Exception) -> int:
    if isinstance(error, OSError) and error.filename:
        kind = InputError if isinstance(error, FileExistsError | NotADirectoryError | PermissionError) else NpError
        error = kind(f"{error.strerror}.", "Check the path, its permissions and the free space.", str(error.filename))
    if not isinstance(error, NpError):
        error = NpError(f"{type(error).__name__}: {error}", "Run it again with `--debug` to see where this arose.")
    for each in getattr(error, "errors", (error,)):
        say(f"Error: {each}")
    return error.exit_status


def _typed_command(words: Sequence[str]) -> str | None:
    """A shell that asks for completions passes the line in a variable, and no arguments."""
    if os.environ.get("_NP_COMPLETE"):
        words = (os.environ.get("_TYPER_COMPLETE_ARGS") or os.environ.get("COMP_WORDS", "")).split()[1:]
    return next((word for word in words if not word.startswith("-")), None)


def application(typed: str | None) -> typer.Typer:
    app = typer.Typer(
        rich_markup_mode=None,  # rich's help alone takes a quarter of a second to import
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_options)
    for name, (home, about) in COMMANDS.items():
        command = resolve_name(f"np_cli.cli.commands.{home}") if name == typed else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=about, no_args_is_help=True)
        else:
            app.command(name, help=about, short_help=about, cls=getattr(command, "parser", None))(command)
    return app


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"np {metadata.version('np-cli')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show np's version.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="With any command: show the traceback of an error.")] = False,
) -> None:
    """np makes neural networks smaller and faster, and checks each result.

    To try it: np workspace init demo && np run demo/projects/sample/int8
    """
