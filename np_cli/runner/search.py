"""The search on its own. It is a stored task, so it resumes; its export goes straight to the user's folder."""

import filecmp
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from np_cli.config.values import ALL_SAMPLES
from np_cli.data.descriptions import DataSource
from np_cli.engines.models.source import ModelSource, locate_model
from np_cli.engines.search.export.formats import ExportFormat
from np_cli.engines.search.mix import MIX_FILE, read_mix
from np_cli.engines.search.record import RECORD_FILE, copy_record, recorded_format
from np_cli.engines.search.settings import SearchSettings
from np_cli.errors import InputError
from np_cli.progress import Progress, silent
from np_cli.runner.tasks import Builder, Observer
from np_cli.steps.jobs import CheckpointJob
from np_cli.workspace.layout import Workspace
from np_cli.workspace.store import Record, files_in

if TYPE_CHECKING:
    from np_cli.engines.search.export.writer import Exported

_STAGING = ".np-export"
_MIX_FILES = (MIX_FILE, RECORD_FILE)
_REPLACE = "Choose another `--output-dir`, or replace them with `--force`."


@dataclass(frozen=True)
class Delivery:
    folder: Path
    serve: str | None = None  # the command that serves it, if it is an export
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Destination:
    folder: Path
    force: bool

    def check(self, model: ModelSource, trust_code: bool) -> None:
        """Before hours of work. An earlier search's result may turn out to be the same, so it is let be."""
        folder = self.folder.resolve()
        if folder == locate_model(model, trust_code=trust_code).folder.resolve():
            raise InputError("This is the model's own folder.", "Choose another `--output-dir`.", str(self.folder))
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError("np cannot write a folder here.", "Choose another `--output-dir`.", str(self.folder))
        if not self.force and not (folder / MIX_FILE).exists() and self._checkpoint_files():
            raise InputError("The folder holds another model's files.", _REPLACE, str(self.folder))

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """What is put in it moves to the folder, config.json last. A mix that was never exported is replaced freely."""
        staged, is_new = self.folder / _STAGING, not self.folder.exists()
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        try:
            yield staged
            self._take(dict(sorted(files_in(staged).items(), key=lambda item: item[0] == "config.json")))
        finally:
            shutil.rmtree(staged, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    self.folder.rmdir()

    def _take(self, files: Mapping[str, Path]) -> None:
        earlier = self._checkpoint_files()
        free = {RECORD_FILE} if earlier else set(_MIX_FILES)
        clashes = [name for name, file in files.items() if name not in free and _differs(file, self.folder / name)]
        if clashes and not self.force:
            problem = f"The folder holds other files of the same names: {', '.join(clashes)}."
            raise InputError(problem, _REPLACE, str(self.folder))
        for file in earlier if clashes else ():  # or they would be read with the new ones
            file.unlink()
        for name, file in files.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            file.replace(self.folder / name)

    def _checkpoint_files(self) -> list[Path]:
        return [*self.folder.glob("config.json"), *self.folder.glob("model*.safetensors*")]


def search_job(
    model: ModelSource, settings: SearchSettings, texts: Mapping[str, DataSource], devices: tuple[str, ...]
) -> CheckpointJob[SearchSettings]:
    """The same job with or without an export, so that asking for one later repeats no evaluation."""
    listed = devices if len(devices) > 1 else ()
    return CheckpointJob(
        model, replace(settings, export_best_model=False), None, ALL_SAMPLES, devices[0], listed, texts
    )


def check_export(model: ModelSource, settings: SearchSettings, trust_code: bool) -> None:
    from np_cli.engines.search.pipeline import check_exportable

    check_exportable(locate_model(model, trust_code=trust_code).folder, settings, trust_code)


def run_search(
    job: CheckpointJob[SearchSettings], workspace: Workspace | None, observer: Observer, trust_code: bool
) -> tuple[Record, Path]:
    """The result, and the folder with its mix. Outside a workspace, both are kept in the user's cache."""
    if workspace:
        workspace.ensure_state()
    state = workspace.state if workspace else Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "np"
    state.mkdir(parents=True, exist_ok=True)
    builder = Builder(state, observer, trust_code=trust_code)
    task = builder.task("search", "mixed_precision_search.run", job)
    return builder.build(task).record, task.output


def deliver_mix(folder: Path, destination: Destination) -> Delivery:
    with destination.staging() as staged:
        for name in _MIX_FILES:
            shutil.copyfile(folder / name, staged / name)
    return Delivery(destination.folder)


def deliver_export(
    model: ModelSource,
    mix: Path,
    format: ExportFormat | None,
    destination: Destination,
    observer: Observer,
    trust_code: bool,
) -> Delivery:
    with destination.staging() as staged:
        exported = apply_mix(model, mix, staged, format, partial(observer.progressed, "export"), trust_code)
    serve = shlex.join(("vllm", "serve", str(destination.folder), *exported.serve_flags))
    return Delivery(destination.folder, serve, exported.warnings)


def apply_mix(
    model: ModelSource,
    given: Path,
    empty: Path,
    format: ExportFormat | None = None,
    progress: Progress = silent,
    trust_code: bool = False,
) -> "Exported":
    """Exports a mix, given as its file or folder, to `empty`; by default in the format that its search named."""
    mix, folder = read_mix(given), given.parent if given.is_file() else given
    format = format or recorded_format(folder)
    from np_cli.engines.search.export.writer import export_mix

    exported = export_mix(locate_model(model, trust_code=trust_code).folder, mix, empty, format, progress, trust_code)
    copy_record(folder, empty, format)
    return exported


def _differs(new: Path, old: Path) -> bool:
    return old.is_symlink() or (old.exists() and not filecmp.cmp(new, old, shallow=False))
