"""manifest.json, which describes an export, and so says which files of a folder are np's own."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from np_cli.machine.instruction_set import InstructionSet, required_instruction_set
from np_cli.report.model import Report, TaskReport, TrialReport
from np_cli.report.step_summaries import read_summary
from np_cli.summaries.ffn_quantize import FfnSummary
from np_cli.summaries.graph_quantize import ComponentsSummary, QuantizeSummary

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = "1.0"
SEARCH_MANIFEST: Mapping[str, object] = {"command": "np search"}


def describe_result(
    report: Report, stage: str, steps: Sequence[TaskReport], overridden: Sequence[str], folder: Path
) -> dict[str, object]:
    """`overridden` are the reasons for which the export would have been refused without `--anyway`."""
    summaries = map(read_summary, steps)
    quantizing = (each for each in summaries if isinstance(each, QuantizeSummary | ComponentsSummary | FfnSummary))
    required = required_instruction_set(each.instruction_set for each in quantizing if each.instruction_set)
    if required.saturates and needs_vnni(folder):  # the model came with such weights
        required = InstructionSet.VNNI
    entries = report.model_dump(mode="json")
    return {
        "experiment": report.experiment,
        "checkpoint": stage,
        **({"trial": report.trial, "settings": report.settings} if isinstance(report, TrialReport) else {}),
        "status": report.status,
        **({"anyway": True, "anyway_reasons": list(overridden)} if overridden else {}),
        "instruction_set": required,
        "safe_on": list(required.safe_on),
        "steps": [step.model_dump(mode="json", include={"id", "key", "summary", "warnings"}) for step in steps],
        "profile": [entry for entry in entries["profile"] if report.is_same(entry["model"], stage)],
        "metrics": [
            metric
            for entry in entries["evaluate"]
            for metric in entry["metrics"]
            if report.is_same(metric["target_model"], stage)
        ],
        "environment": entries["environment"],
    }


def needs_vnni(folder: Path) -> bool:
    """Whether the model in a folder is wrong on an x86 without VNNI, by its weights and whoever made them."""
    from np_cli.models.onnx.saturation import has_saturating_weights  # it imports ONNX

    return has_saturating_weights(folder)


def write_manifest(folder: Path, description: Mapping[str, object], hashes: Mapping[str, str]) -> None:
    manifest = {"version": MANIFEST_VERSION, **description, "files": hashes}
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def exported_hashes(folder: Path) -> dict[str, str] | None:
    """The files of np's earlier export to a folder. None if it has no manifest, or another tool's."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        is_of_search = SEARCH_MANIFEST.items() <= manifest.items()
        if is_of_search or ({"experiment", "checkpoint"} <= manifest.keys() and manifest["environment"]["np"]):
            return dict(manifest["files"].items())
    return None
