"""What the step reports: each layer's precision and error, each block's error, and the proof that it got."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from np_cli.engines.llm.journal import Record
from np_cli.engines.llm.layers import LAYOUT, Layer
from np_cli.engines.llm.output import Output
from np_cli.engines.llm.proof import Comparison
from np_cli.engines.llm.settings import LlmSettings, Precision
from np_cli.engines.llm.source import Source
from np_cli.engines.llm.streams import Sample

_ALARMING_KLD = 0.5


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]  # plain JSON
    warnings: list[str]
    highlights: list[str]


def summarize(
    source: Source,
    output: Output,
    settings: LlmSettings,
    calibration: Sequence[Sample],
    records: Sequence[Record],
    size_bytes: int,
    comparison: Comparison | None,
    *,
    is_random: bool,
) -> Result:
    survey = source.survey
    snrs = {name: snr for record in records for name, snr in record.weight_snr_db.items()}
    modules = [module_row(layer, survey.assignment.precisions[layer.name]) for layer in survey.layers]
    notes: dict[str, list[str]] = defaultdict(list)
    for record in records:
        for text, names in record.notes.items():
            notes[text] += names
    if stuck := [layer.name for layer in survey.layers if layer.block and layer.obstacle == LAYOUT]:
        notes["Left in float, as their layout in the files has no integer form"] = stuck
    used = {key for name in source.model.state_dict() for key in source.weights.stored_names(name)}
    inputs = "random inputs" if is_random else "a calibration sample"
    proof = {"kind": "loaded", "inputs": inputs, **asdict(comparison)} if comparison else {"kind": "tensors"}
    source_bytes = sum(tensor.size_bytes for tensor in source.stored.values())
    precisions = Counter(row["precision"] for row in modules)
    summary = {
        "algorithm": str(settings.algorithm),
        "device": source.device,
        "calibration_samples": sum(len(next(iter(sample.values()))) for sample in calibration),
        "source_size_bytes": source_bytes,
        "size_bytes": size_bytes,
        "precisions": dict(precisions),
        "modules": [row | {"weight_snr_db": snrs.get(row["name"])} for row in modules],
        "blocks": [
            {"name": each.name, "output_snr_db": each.output_snr_db}
            for each in records
            if each.output_snr_db is not None
        ],
        "rules": [asdict(match) | {"matched": list(match.matched)} for match in survey.assignment.matches],
        "notes": [{"text": text, "layers": names} for text, names in notes.items()],
        "unused_tensors": sorted(source.stored.keys() - used),
        "proof": proof,
    }

    counts = "; ".join(f"{count} {precision}" for precision, count in precisions.items())
    highlights = [f"Linear layers: {counts}.", f"Weights: {source_bytes / 1e6:,.1f} MB to {size_bytes / 1e6:,.1f} MB."]
    warnings = [f"{text}: {_some(names)}." for text, names in notes.items()]
    if output.storage.as_opt:
        warnings.append("compressed-tensors cannot hold Conv1D layers, so GPT-2 is saved as the equivalent OPT model.")
    if unreadable := output.storage.only_vllm_reads:
        warnings.append(f"The checkpoint is laid out for vLLM, and transformers cannot read {unreadable}.")
    if survey.unservable:
        highlights.append(f"Not for vLLM, which needs `target: vllm`. {survey.unservable}")
    if comparison is None:
        highlights.append("Checked tensor by tensor; the model was not loaded whole.")
    else:
        highlights.append(f"Loads in transformers. KLD {comparison.kld:.3g} on {comparison.tokens} tokens of {inputs}.")
        if comparison.kld > _ALARMING_KLD and not is_random:
            warnings.append(
                f"The model's predictions changed a great deal (KLD {comparison.kld:.2f}). "
                "Try GPTQ, smaller groups, dynamic activations, or more bits for the layers of the worst blocks."
            )
    return Result(summary, warnings, highlights)


def module_row(layer: Layer, precision: Precision | None) -> dict[str, Any]:
    return {
        "name": layer.name,
        "component": layer.component,
        "shape": list(layer.shape),
        "precision": str(precision or "float"),
        "reason": layer.obstacle,
    }


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
