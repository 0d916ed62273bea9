"""Copying a checkpoint out of the store, with a manifest."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from np_cli.config.measures import OUTPUT_MODEL
from np_cli.config.problems import shown, suggest
from np_cli.engines.search.mix import MIX_FILE
from np_cli.errors import InputError
from np_cli.progress import Progress, silent
from np_cli.report.model import Report, Status, TaskReport, TrialReport, read_report
from np_cli.report.trials import find_trial
from np_cli.runner.export_sources import LastRun
from np_cli.runner.freshness import caveats
from np_cli.runner.search import apply_mix
from np_cli.runner.space import explaining_lack_of_space
from np_cli.workspace.digests import file_digest
from np_cli.workspace.layout import find_experiment
from np_cli.workspace.store import Store, files_in

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = "1.0"
_FILE_SUFFIXES = (".onnx", ".pte", ".safetensors")


@dataclass(frozen=True)
class Export:
    output: Path
    checkpoint: str
    files: list[str]
    warnings: list[str]


def export_checkpoint(
    given: Path,
    output: Path,
    checkpoint: str = OUTPUT_MODEL,
    *,
    trial: int | None = None,
    force: bool = False,
    trust_code: bool = False,
    progress: Progress = silent,
) -> Export:
    """Exports what the last run made. A file with other contents is replaced only with `force`."""
    workspace, folder = find_experiment(given)
    whole, name, output = read_report(folder), checkpoint.upper(), output.expanduser()
    report = find_trial(whole, trial) if whole.trials or trial is not None else whole
    if name not in report.checkpoints:
        problem = f"{'The last run' if trial is None else f'Trial {trial}'} made no checkpoint `{checkpoint}`."
        if report.status not in (Status.FAILED, Status.CANCELLED):
            raise InputError(problem, suggest(name, report.checkpoints), "--checkpoint")
        cause = f" It ended with: {report.error.splitlines()[0]}" if report.error else ""
        raise InputError(problem + cause, "It did not finish. `np report` says why, and `np run` resumes it.")
    last = LastRun(folder, report, Store(workspace.state), trust_code)
    sources, warnings = last.files(name), [f"Not met: {text}" for text in report.unmet()]
    if not sources:
        raise InputError(
            "The search found nothing within its budget, so there is no model.", "Widen it.", shown(folder)
        )
    hashes = _verified_hashes(last, name, sources)
    searched = last.input_of(name) if MIX_FILE in sources and "config.json" not in sources else None
    _refuse_unsuitable(output, workspace.state, [*(file.parent for file in sources.values()), *last.model_folders()])
    with explaining_lack_of_space(), _staging(output) as staged:
        if searched:
            applied = apply_mix(searched, sources[MIX_FILE].parent, staged, None, progress, trust_code)
            warnings += applied.warnings
            sources, hashes = {}, {file: file_digest(path) for file, path in files_in(staged).items()}
        manifest = _manifest(report, name, last.steps_behind(name), hashes)
        (staged / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        hashes = hashes | {MANIFEST_FILE: file_digest(staged / MANIFEST_FILE)}
        if not force and (others := [file for file, digest in hashes.items() if _differs(output / file, digest)]):
            fix = "Choose another `--output`, or replace them with `--force`."
            raise InputError(f"The folder holds other files of the same names: {', '.join(others)}.", fix, str(output))
        for count, (file, path) in enumerate(sources.items()):
            progress("Copying", count, len(sources))
            (staged / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, staged / file)
        _move_in(staged, output, list(hashes))
    if assignments := report.environment.assignments:
        warnings.append(f"The last run changed what the files say, with {', '.join(assignments)}.")
    return Export(output, name, list(hashes), warnings + caveats(folder, whole))


def _verified_hashes(last: LastRun, checkpoint: str, sources: Mapping[str, Path]) -> dict[str, str]:
    """Every byte is read, which also finds damage that left a file's size and times as they were."""
    hashes = {file: file_digest(path) for file, path in sources.items()}
    if (key := last.stored_key(checkpoint)) and last.store.recorded_hashes(key) not in ({}, hashes):
        last.store.discard(key)
        raise last.lost(checkpoint)
    return hashes


def _refuse_unsuitable(output: Path, state: Path, model_folders: Sequence[Path]) -> None:
    if output.is_file() or (not output.exists() and output.suffix.lower() in _FILE_SUFFIXES):
        fix = "Name a folder: it will hold the model, its manifest and what is needed to use it."
        raise InputError("An export is a folder, not a file.", fix, str(output))
    if output.resolve().is_relative_to(state.resolve()):
        raise InputError("This folder is inside np's store.", "Export somewhere else.", str(output))
    if output.resolve() in {folder.resolve() for folder in model_folders}:
        raise InputError("This is the model's own folder.", "Export somewhere else.", str(output))


@contextmanager
def _staging(output: Path) -> Iterator[Path]:
    is_new = not output.exists()
    output.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=output, prefix=".np-export-") as staging:
            yield Path(staging)
    finally:
        if is_new:
            with suppress(OSError):
                output.rmdir()  # if the export failed


def _move_in(staged: Path, output: Path, files: Sequence[str]) -> None:
    """An earlier export's other files go, unless they were edited: they would be read with the new ones."""
    try:
        earlier = dict(json.loads((output / MANIFEST_FILE).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        earlier = {}
    for file in earlier.keys() - set(files):
        path = output / file
        if path.resolve().is_relative_to(output.resolve()) and path.exists() and not _differs(path, earlier[file]):
            path.unlink()
    for file in files:
        (output / file).parent.mkdir(parents=True, exist_ok=True)
        (staged / file).replace(output / file)


def _differs(path: Path, digest: str) -> bool:
    return path.is_symlink() or (path.exists() and (not path.is_file() or file_digest(path) != digest))


def _manifest(
    report: Report, checkpoint: str, steps: Sequence[TaskReport], hashes: dict[str, str]
) -> dict[str, object]:
    # A step that was told which processor to quantize for says so; otherwise it is the one that ran it.
    chosen = [step.summary["instruction_set"] for step in steps if "instruction_set" in step.summary]
    entries = report.model_dump(mode="json")
    return {
        "version": MANIFEST_VERSION,
        "experiment": report.experiment,
        "checkpoint": checkpoint,
        **({"trial": report.trial, "settings": report.settings} if isinstance(report, TrialReport) else {}),
        "status": report.status,
        "instruction_set": chosen[-1] if chosen else report.environment.instruction_set,
        "files": hashes,
        "steps": [step.model_dump(mode="json", include={"id", "key", "summary", "warnings"}) for step in steps],
        "profile": [entry for entry in entries["profile"] if report.is_same(entry["model"], checkpoint)],
        "metrics": [
            metric
            for entry in entries["evaluate"]
            for metric in entry["metrics"]
            if report.is_same(metric["target_model"], checkpoint)
        ],
        "environment": entries["environment"],
    }
