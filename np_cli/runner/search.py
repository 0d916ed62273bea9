"""The search on its own. It is a stored task, so it resumes; its export goes straight to the user's folder."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from np_cli.data.descriptions import ALL_SAMPLES, DataSource
from np_cli.data.side_files import CONFIG_FILE, SIDE_FILES, matches
from np_cli.models.source import ModelSource, locate_model
from np_cli.models.view import model_view
from np_cli.progress import Progress
from np_cli.runner.destination import Destination
from np_cli.runner.manifest import SEARCH_MANIFEST
from np_cli.runner.space import explaining_lack_of_space
from np_cli.runner.tasks import Builder, Observer
from np_cli.search.export_formats import ServeCommand
from np_cli.search.kernels import ExportFormat
from np_cli.search.mix import MIX_FILE, WEIGHTS_FILE, read_mix
from np_cli.search.record import RECORD_FILE, copy_record, recorded_deployment, recorded_format
from np_cli.search.settings import SearchSettings
from np_cli.steps.jobs import CheckpointJob
from np_cli.targets.table import SERVER_MIXES
from np_cli.workspace.digests import folder_hashes
from np_cli.workspace.layout import find_workspace
from np_cli.workspace.state import prepare_state
from np_cli.workspace.store import Record
from np_cli.writing import differs, staging

_MIX_FILES = (MIX_FILE, RECORD_FILE, WEIGHTS_FILE)


@dataclass(frozen=True)
class Delivery:
    folder: Path
    serve: str | None = None  # the command that serves it, if it is an export
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class StandaloneSearch:
    model: ModelSource
    destination: Destination
    observer: Observer
    trust_code: bool

    def __post_init__(self) -> None:
        self.destination.check([Path(self.model.path), locate_model(self.model, trust_code=self.trust_code).folder])

    def run(
        self, settings: SearchSettings, texts: Mapping[str, DataSource], devices: tuple[str, ...]
    ) -> tuple[Record, Path]:
        """The result, and the folder with its mix. Outside a workspace, both are kept in the user's cache."""
        if settings.export_best_model:
            from np_cli.search.pipeline import check_exportable

            with model_view(self.model, trust_code=self.trust_code) as folder:
                check_exportable(folder, settings, self.trust_code)
        # The job is the same with or without an export, so that asking for one later repeats no evaluation.
        builder = _builder(self.observer, self.trust_code)
        job = _job(self.model, replace(settings, export_best_model=False), texts, devices)
        task = builder.task("search", "mixed_precision_search.run", job)
        found = builder.store.find(task.key)
        if not (found and found.unmet):  # then a mix may be written, and a clash is refused before any work
            mix = task.output / MIX_FILE if found else None
            if settings.export_best_model:
                check_for_export(self.destination, self.model, mix, self.trust_code)
            else:
                self.destination.check_for_mix(mix)
        return builder.build(task).record, task.output

    def deliver_mix(self, folder: Path) -> Delivery:
        with explaining_lack_of_space(), staging(self.destination.folder) as staged:
            for name in (name for name in _MIX_FILES if (folder / name).exists()):
                shutil.copyfile(folder / name, staged.new / name)
            self.destination.take_mix(staged)
        return Delivery(self.destination.folder)

    def deliver_export(self, mix: Path, format: ExportFormat | None = None) -> Delivery:
        read_mix(mix)  # its errors come before those of a clash
        mix_file = mix if mix.is_file() else mix / MIX_FILE
        check_for_export(self.destination, self.model, mix_file, self.trust_code)
        inputs = {name: mix_file.with_name(name) for name in _MIX_FILES} | {MIX_FILE: mix_file}
        output = self.destination.folder
        rewritten = [name for name, file in inputs.items() if file.exists() and not differs(file, output / name)]
        with explaining_lack_of_space(), staging(output) as staged:
            progress = partial(self.observer.progressed, "export")
            command = apply_mix(self.model, mix, staged.new, format, progress, self.trust_code)
            self.destination.take_export(staged, SEARCH_MANIFEST, folder_hashes(staged.new), rewritten)
        return Delivery(output, command.line(output), command.warnings)


def estimate_search(
    model: ModelSource,
    settings: SearchSettings,
    texts: Mapping[str, DataSource],
    devices: tuple[str, ...],
    observer: Observer,
    trust_code: bool,
) -> Record:
    """A hub model's weights are not downloaded."""
    builder, described = _builder(observer, trust_code), replace(model, weights=False, with_tokenizer=True)
    job = _job(described, settings, texts, devices)
    return builder.build(builder.task("estimate", "mixed_precision_search.estimate", job)).record


def _builder(observer: Observer, trust_code: bool) -> Builder:
    workspace, user_cache = find_workspace(), Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    prepare_state(state := workspace.state if workspace else user_cache / "np")
    return Builder(state, observer, trust_code=trust_code)


def _job(
    model: ModelSource, settings: SearchSettings, texts: Mapping[str, DataSource], devices: tuple[str, ...]
) -> CheckpointJob[SearchSettings]:
    return CheckpointJob(model, settings, None, ALL_SAMPLES, devices[0], devices if len(devices) > 1 else (), texts)


def check_for_export(destination: Destination, model: ModelSource, mix: Path | None, trust_code: bool) -> None:
    """Refuses before the work whatever is sure to clash after it."""
    destination.check_for_mix(mix)
    destination.refuse_adapter()
    files = locate_model(model, trust_code=trust_code).folder_files
    copied = (name for name in files if name != CONFIG_FILE and matches(name, SIDE_FILES))
    destination.check_files({name: files[name] for name in copied})


def apply_mix(
    model: ModelSource, given: Path, empty: Path, format: ExportFormat | None, progress: Progress, trust_code: bool
) -> ServeCommand:
    """Exports a mix, given as its file or folder, to `empty`; by default in the format that its search named."""
    from np_cli.search.source import SourceCheckpoint
    from np_cli.search.weights import MixWeights

    mix, folder = read_mix(given), given.parent if given.is_file() else given
    format, deployment = format or recorded_format(folder), recorded_deployment(folder)
    with model_view(model, trust_code=trust_code, scratch=empty.parent) as source:
        weights = MixWeights.of_mix(SourceCheckpoint(source, trust_code), mix, folder)
        command: ServeCommand = resolve_name(SERVER_MIXES.exporter)(weights, mix, empty, format, deployment, progress)
    copy_record(folder, empty, format)
    return command
