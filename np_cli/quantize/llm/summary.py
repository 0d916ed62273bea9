"""What the step reports: each layer's precision and error, each block's error, and the output check."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from np_cli.models.quality import RUINED_ABOVE_KLD, describe_kld
from np_cli.quantize.llm.diagnosis import likely_cause
from np_cli.quantize.llm.journal import Record
from np_cli.quantize.llm.layers import LAYOUT, Layer
from np_cli.quantize.llm.output import Output
from np_cli.quantize.llm.proof import Comparison
from np_cli.quantize.llm.settings import LlmSettings, Precision
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Sample


@dataclass(frozen=True)
class OutputCheck:
    comparison: Comparison
    is_random: bool  # its inputs
    in_transformers: bool  # whether the model was also loaded whole


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]  # plain JSON
    warnings: list[str]
    highlights: list[str]
    ruined: list[str]  # how it fails the output check on real samples


def summarize(
    source: Source,
    output: Output,
    settings: LlmSettings,
    calibration: Sequence[Sample],
    records: Sequence[Record],
    size_bytes: int,
    check: OutputCheck,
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
    comparison, inputs = check.comparison, "random inputs" if check.is_random else "calibration samples"
    figures = {"tokens": comparison.tokens, "kld": comparison.kld, "agreement": comparison.agreement}
    proof = {"kind": "loaded" if check.in_transformers else "blockwise", "inputs": inputs, **figures}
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
        "unused_tensors": source.weights.unloaded(),
        "proof": proof,
    }

    counts = "; ".join(f"{count} {precision}" for precision, count in precisions.items())
    highlights = [f"Linear layers: {counts}.", f"Weights: {source_bytes / 1e6:,.1f} MB to {size_bytes / 1e6:,.1f} MB."]
    warnings = [f"{text}: {_some(names)}." for text, names in notes.items()]
    if output.storage.as_opt:
        warnings.append("compressed-tensors cannot hold Conv1D layers, so GPT-2 is saved as the equivalent OPT model.")
    if unreadable := output.storage.only_vllm_reads:
        warnings.append(f"The checkpoint is laid out for vLLM, and transformers cannot read {unreadable}.")
    if output.carried:
        highlights.append(f"Kept as they are, as transformers does not load them: {_some(output.carried)}.")
    if reason := output.storage.not_for_vllm:
        highlights.append(f"Not for vLLM, which will refuse to load it: that needs `target: vllm`. {reason}")
    how = "Loads in transformers." if check.in_transformers else "Checked a block at a time."
    measured = f"KLD {comparison.kld:.3g} on {comparison.tokens} tokens of {inputs}"
    highlights.append(f"{how} {measured}" + ("." if check.is_random else f" ({describe_kld(comparison.kld)})."))
    ruined = []
    if comparison.kld > RUINED_ABOVE_KLD:
        finding = (
            f"{measured}, where more than {RUINED_ABOVE_KLD:g} is ruin. {likely_cause(comparison, snrs, settings)}"
        )
        if check.is_random:
            warnings.append(f"The model may be ruined, which a `calibration` set would tell: {finding}")
        else:
            ruined.append(f"The model is ruined: {finding}")
    return Result(summary, warnings, highlights, ruined)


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
