"""What the step reports: each layer's precision and error, each block's error, and the output check."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from np_cli.errors import first_names
from np_cli.models.quality import RUINED_ABOVE_KLD, describe_kld
from np_cli.quantize.llm.diagnosis import likely_cause
from np_cli.quantize.llm.layers import LAYOUT
from np_cli.quantize.llm.output_check import RANDOM_INPUTS, CheckResult
from np_cli.quantize.llm.sequential import BlockRecord
from np_cli.quantize.llm.settings import LlmSettings
from np_cli.quantize.llm.streams import Sample
from np_cli.quantize.llm.writer import CheckpointWriter
from np_cli.summaries.advanced_quantize import AdvancedQuantizeSummary, BlockError, LinearRow, Note


@dataclass(frozen=True)
class QuantizedCheckpoint:
    summary: AdvancedQuantizeSummary
    warnings: list[str]
    highlights: list[str]
    ruined: list[str]  # why it fails the output check on real samples, if it does


def summarize(
    writer: CheckpointWriter,
    settings: LlmSettings,
    calibration: Sequence[Sample],
    records: Sequence[BlockRecord],
    size_bytes: int,
    check: CheckResult,
) -> QuantizedCheckpoint:
    source, plan = writer.source, writer.source.plan
    snrs = {name: snr for record in records for name, snr in record.weight_snr_db.items()}
    modules = [
        LinearRow(layer.name, layer.component, layer.shape, plan.label(layer), layer.obstacle, snrs.get(layer.name))
        for layer in plan.layers
    ]
    notes: dict[str, list[str]] = defaultdict(list)
    for record in records:
        for text, names in record.notes.items():
            notes[text] += names
    if stuck := [layer.name for layer in plan.layers if layer.block and layer.obstacle == LAYOUT]:
        notes["Left in float, as their layout in the files has no quantized form"] = stuck
    comparison, is_random = check.summary, check.summary.inputs == RANDOM_INPUTS
    source_bytes = sum(tensor.size_bytes for tensor in source.stored.values())
    precisions = Counter(row.precision for row in modules)
    summary = AdvancedQuantizeSummary(
        algorithm=str(settings.algorithm),
        device=source.device,
        calibration_samples=sum(len(next(iter(sample.values()))) for sample in calibration),
        source_size_bytes=source_bytes,
        size_bytes=size_bytes,
        precisions=precisions,
        modules=modules,
        blocks=[BlockError(each.name, each.output_snr_db) for each in records if each.output_snr_db is not None],
        rules=plan.assignment.matches,
        notes=[Note(text, names) for text, names in notes.items()],
        unused_tensors=source.weights.unloaded(),
        proof=comparison,
    )

    counts = "; ".join(f"{count} {precision}" for precision, count in precisions.items())
    highlights = [f"Linear layers: {counts}.", f"Weights: {source_bytes / 1e6:,.1f} MB to {size_bytes / 1e6:,.1f} MB."]
    warnings = [f"{text}: {first_names(names)}." for text, names in notes.items()] + writer.warnings
    if writer.carried:
        highlights.append(f"Kept as they are, as transformers does not load them: {first_names(writer.carried)}.")
    highlights += writer.highlights
    hows = {"loaded": "Loads in transformers.", "run": f"Runs in {settings.target.runtime}."}
    how = hows.get(comparison.kind, "Checked a block at a time.")
    measured = f"KLD {comparison.kld:.3g} on {comparison.tokens} tokens of {comparison.inputs}"
    highlights.append(f"{how} {measured}" + ("." if is_random else f" ({describe_kld(comparison.kld)})."))
    ruined = []
    if comparison.kld > RUINED_ABOVE_KLD:
        finding = f"{measured}, above the limit of {RUINED_ABOVE_KLD:g}. {likely_cause(check, snrs, settings)}"
        if is_random:
            warnings.append(f"The model may be ruined, which a `calibration` set would tell: {finding}")
        else:
            ruined.append(f"The model is ruined: {finding}")
    return QuantizedCheckpoint(summary, warnings, highlights, ruined)
