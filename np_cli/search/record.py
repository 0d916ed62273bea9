"""search.json, beside a mix: what the search measured, and what it assumed of the server. Nothing heavy is imported."""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from np_cli.data.side_files import read_settings
from np_cli.errors import InputError
from np_cli.search.hardware import HARDWARE
from np_cli.search.kernels import ExportFormat
from np_cli.summaries.search import Deployment

RECORD_FILE = "search.json"
_VERSION = 1


def write_record(folder: Path, summary: Mapping[str, object], format: ExportFormat) -> None:
    text = json.dumps({"version": _VERSION, "export_format": format, **summary})
    strict = json.loads(text, parse_constant=lambda name: None)
    (folder / RECORD_FILE).write_text(json.dumps(strict, indent=2) + "\n", encoding="utf-8")


def copy_record(source: Path, folder: Path, format: ExportFormat) -> None:
    """Copies the record into an export, with that export's format in place of the search's."""
    if (path := source / RECORD_FILE).exists():
        summary = {key: value for key, value in read_settings(path).items() if key != "export_format"}
        write_record(folder, summary, format)


def recorded_format(folder: Path) -> ExportFormat:
    """The export format that the search chose for, or quark if the mix has no record."""
    if not (path := folder / RECORD_FILE).exists():
        return ExportFormat.QUARK
    record = read_settings(path)
    if record.get("version") != _VERSION or record.get("export_format") not in tuple(ExportFormat):
        raise InputError("This record's version or format is not one that this np knows.", "Upgrade np.", str(path))
    return ExportFormat(record["export_format"])


def recorded_deployment(folder: Path) -> Deployment:
    """A record without one has its GPU and their number among the Roofline's settings."""
    record = read_settings(path := folder / RECORD_FILE)
    try:
        gpu, roofline = HARDWARE.get(record.get("hardware", "")), record.get("roofline", {})
        implied = {
            "architecture": gpu and gpu.architecture,
            "tensor_parallel_size": roofline.get("tensor_parallel_size", 1),
        }
        return TypeAdapter(Deployment).validate_python(record.get("deployment") or implied)
    except (ValidationError, TypeError, AttributeError) as error:
        raise InputError("The record does not say how to serve the mix.", "Search again.", str(path)) from error
