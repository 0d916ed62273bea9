"""Copying a checkpoint out of the store, with a manifest."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from np_cli.config.measures import OUTPUT_MODEL
from np_cli.config.problems import shown, suggest
from np_cli.errors import InputError
from np_cli.report.model import Report, Status, read_report
from np_cli.runner.freshness import OUT_OF_DATE, is_out_of_date
from np_cli.workspace.digests import file_digest
from np_cli.workspace.layout import find_experiment
from np_cli.workspace.store import Store

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = "1.0"


@dataclass(frozen=True)
class Export:
    output: Path
    checkpoint: str
    files: list[str]
    warnings: list[str]


def export_checkpoint(given: Path, output: Path, checkpoint: str = OUTPUT_MODEL, *, force: bool = False) -> Export:
    """Exports what the last run made. A file with other contents is replaced only with `force`."""
    workspace, folder = find_experiment(given)
    report, store, name = read_report(folder), Store(workspace.state), checkpoint.upper()
    if name not in report.checkpoints:
        finished = report.status not in (Status.FAILED, Status.CANCELLED)
        fix = suggest(name, report.checkpoints) if finished else "It did not finish; `np run` resumes it."
        raise InputError(f"The last run made no checkpoint `{checkpoint}`.", fix, "--checkpoint")
    key = report.checkpoints[name].key
    if not key.isalnum() or store.find(key) is None:
        raise InputError(f"{name} is no longer in the store.", "`np run` makes it again.", shown(folder))
    output = output.expanduser()
    if output.is_file() or (not output.exists() and output.suffix.lower() == ".onnx"):
        fix = "Name a folder: it will hold model.onnx, its manifest and what is needed to use it."
        raise InputError("An export is a folder, not a file.", fix, str(output))
    if output.resolve().is_relative_to(workspace.state.resolve()):
        raise InputError("This folder is inside np's store.", "Export somewhere else.", str(output))
    sources = {path.name: path for path in sorted(store.artifacts(key).iterdir())}
    hashes = {file: file_digest(path) for file, path in sources.items()}
    manifest = json.dumps(_manifest(report, name, hashes), indent=2) + "\n"
    files = [*sources, MANIFEST_FILE]
    output.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output, prefix=".np-export-") as staging:
        staged = Path(staging)
        (staged / MANIFEST_FILE).write_text(manifest, encoding="utf-8")
        hashes[MANIFEST_FILE] = file_digest(staged / MANIFEST_FILE)
        if not force and (others := [file for file in files if _differs(output / file, hashes[file])]):
            fix = "Choose another `--output`, or replace them with `--force`."
            raise InputError(f"The folder holds other files of the same names: {', '.join(others)}.", fix, str(output))
        for file, path in sources.items():
            shutil.copyfile(path, staged / file)
        for file in files:
            (staged / file).replace(output / file)
    warnings = [f"Not met: {text}" for text in report.unmet()]
    if assignments := report.environment.assignments:
        warnings.append(f"The last run changed what the files say, with {', '.join(assignments)}.")
    if is_out_of_date(folder, report):
        warnings.append(OUT_OF_DATE)
    return Export(output, name, files, warnings)


def _differs(path: Path, digest: str) -> bool:
    return path.is_symlink() or (path.exists() and (not path.is_file() or file_digest(path) != digest))


def _manifest(report: Report, checkpoint: str, hashes: dict[str, str]) -> dict[str, object]:
    keys = [step.key for step in report.steps]
    key = report.checkpoints[checkpoint].key
    steps = report.steps[: keys.index(key) + 1] if key in keys else []
    # A step that was told which processor to quantize for says so; otherwise it is the one that ran it.
    chosen = [step.summary["instruction_set"] for step in steps if "instruction_set" in step.summary]
    entries = report.model_dump(mode="json")
    return {
        "version": MANIFEST_VERSION,
        "experiment": report.experiment,
        "checkpoint": checkpoint,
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
