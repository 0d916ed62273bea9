"""np makes neural networks smaller and faster, and proves each result.

The public API is `validate`, `run` and `export`, with the errors in `np_cli.errors`. Everything else is internal.
"""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

__all__ = ["export", "run", "validate"]

# Each function imports what it needs, so that importing any part of np stays instant.


def validate(experiment: str | PathLike[str] = ".") -> None:
    """Raises an InputError that lists every error in an experiment's files."""
    from np_cli.workspace.experiment import load_experiment

    load_experiment(Path(experiment))


def run(
    experiment: str | PathLike[str] = ".",
    *,
    overrides: Sequence[str] = (),
    force: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Runs an experiment, and returns what report.json holds. `overrides` are `KEY=VALUE`, as for `--set`."""
    from np_cli.runner.run import run_experiment

    return run_experiment(Path(experiment), overrides, force=force, trust_code=trust_code).model_dump(mode="json")


def export(
    experiment: str | PathLike[str],
    output: str | PathLike[str],
    *,
    checkpoint: str = "OUTPUT_MODEL",
    force: bool = False,
) -> list[Path]:
    """Copies a checkpoint of the last run into a folder, and returns the files."""
    from np_cli.runner.export import export_checkpoint

    exported = export_checkpoint(Path(experiment), Path(output), checkpoint, force=force)
    return [exported.output / file for file in exported.files]
