"""The search on its own. It is a stored task, so it resumes; its export goes straight to the user's folder."""

import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from np_cli.data.descriptions import ALL_SAMPLES, DataSource
from np_cli.data.side_files import CONFIG_FILE, SIDE_FILES, matches
from np_cli.models.source import ModelSource, locate_model
from np_cli.models.view import model_view
from np_cli.progress import Progress
from np_cli.runner.destination import Destination
from np_cli.runner.manifest import SEARCH_MANIFEST
from np_cli.runner.space import explaining_lack_of_space
from np_cli.runner.tasks import Builder, Observer
from np_cli.search.export.formats import ExportFormat
from np_cli.search.mix import MIX_FILE, read_mix
from np_cli.search.record import RECORD_FILE, copy_record, recorded_format
from np_cli.search.settings import SearchSettings
from np_cli.steps.jobs import CheckpointJob
from np_cli.targets.table import SERVER
from np_cli.workspace.digests import folder_hashes
from np_cli.workspace.layout import find_workspace
from np_cli.workspace.state import prepare_state
from np_cli.workspace.store import Record
from np_cli.writing import differs, staging

if TYPE_CHECKING:
    from np_cli.search.export.writer import Exported


@dataclass(frozen=True)
class Delivery:
    folder: Path
    serve: str | None = None  # the command that serves it, if it is an export
    warnings: tuple[str, ...] = ()


def check_for_export(destination: Destination, model: ModelSource, mix: Path | None, trust_code: bool) -> None:
    """Refuses before the work whatever is sure to clash after it."""
    destination.check_for_mix(mix)
    destination.refuse_adapter()
    files = locate_model(model, trust_code=trust_code).folder_files
    copied = (name for name in files if name != CONFIG_FILE and matches(name, SIDE_FILES))
    destination.check_files({name: files[name] for name in copied})


def run_search(
    model: ModelSource,
    settings: SearchSettings,
    texts: Mapping[str, DataSource],
    devices: tuple[str, ...],
    destination: Destination,
    observer: Observer,
    trust_code: bool,
) -> tuple[Record, Path]:
    """The result, and the folder with its mix. Outside a workspace, both are kept in the user's cache."""
    _check_destination(destination, model, trust_code)
    if settings.export_best_model:
        from np_cli.search.pipeline import check_exportable

        with model_view(model, trust_code=trust_code) as folder:
            check_exportable(folder, settings, trust_code)
    workspace = find_workspace()
    state = workspace.state if workspace else Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "np"
    prepare_state(state)
    builder = Builder(state, observer, trust_code=trust_code)
    # The job is the same with or without an export, so that asking for one later repeats no evaluation.
    searched, shared = replace(settings, export_best_model=False), devices if len(devices) > 1 else ()
    job = CheckpointJob(model, searched, None, ALL_SAMPLES, devices[0], shared, texts)
    task = builder.task("search", "mixed_precision_search.run", job)
    found = builder.store.find(task.key)
    if not (found and found.unmet):  # then a mix may be written, and a clash is refused before any work
        mix = task.output / MIX_FILE if found else None
        if settings.export_best_model:
            check_for_export(destination, model, mix, trust_code)
        else:
            destination.check_for_mix(mix)
    return builder.build(task).record, task.output


def deliver_mix(folder: Path, destination: Destination) -> Delivery:
    with explaining_lack_of_space(), staging(destination.folder) as staged:
        for name in (MIX_FILE, RECORD_FILE):
            shutil.copyfile(folder / name, staged.new / name)
        destination.take_mix(staged)
    return Delivery(destination.folder)


def deliver_export(
    model: ModelSource,
    mix: Path,
    format: ExportFormat | None,
    destination: Destination,
    observer: Observer,
    trust_code: bool,
) -> Delivery:
    _check_destination(destination, model, trust_code)
    read_mix(mix)  # its errors come before those of a clash
    mix_file = mix if mix.is_file() else mix / MIX_FILE
    check_for_export(destination, model, mix_file, trust_code)
    inputs = {MIX_FILE: mix_file, RECORD_FILE: mix_file.with_name(RECORD_FILE)}
    rewritten = [
        name for name, file in inputs.items() if file.exists() and not differs(file, destination.folder / name)
    ]
    with explaining_lack_of_space(), staging(destination.folder) as staged:
        exported = apply_mix(model, mix, staged.new, format, partial(observer.progressed, "export"), trust_code)
        destination.take_export(staged, SEARCH_MANIFEST, folder_hashes(staged.new), rewritten)
    serve = shlex.join((*SERVER.serve_command, str(destination.folder), *exported.serve_flags))
    return Delivery(destination.folder, serve, exported.warnings)


def apply_mix(
    model: ModelSource, given: Path, empty: Path, format: ExportFormat | None, progress: Progress, trust_code: bool
) -> "Exported":
    """Exports a mix, given as its file or folder, to `empty`; by default in the format that its search named."""
    mix, folder = read_mix(given), given.parent if given.is_file() else given
    format = format or recorded_format(folder)
    from np_cli.search.export.writer import export_mix

    with model_view(model, trust_code=trust_code, scratch=empty.parent) as source:
        exported = export_mix(source, mix, empty, format, progress, trust_code)
    copy_record(folder, empty, format)
    return exported


def _check_destination(destination: Destination, model: ModelSource, trust_code: bool) -> None:
    destination.check([Path(model.path), locate_model(model, trust_code=trust_code).folder])
