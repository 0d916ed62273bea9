"""The output check: the written files, read back by np and by the libraries that users will load them with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from np_cli.errors import StepError
from np_cli.models.checkpoint.quantized import dequantizing_weights
from np_cli.models.checkpoint.reading import StoredTensor, stored_tensors
from np_cli.models.checkpoint.skeleton import auto_class, empty_model
from np_cli.models.checkpoint.writing import byte_pieces
from np_cli.models.error_measures import logit_divergences
from np_cli.models.loading import loading
from np_cli.quantize.llm.blockwise import run_blockwise, token_errors
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Sample
from np_cli.quantize.llm.writer import CheckpointWriter, checksum

WHOLE_MODEL_BYTES = 2 * 10**9  # in float32; a larger model is never loaded whole
COMPARED_WINDOWS = 4
_COMPARED_TOKENS = 128  # of each
_REPORT = "Please report this, with the model's config.json."


@dataclass(frozen=True)
class LogitsComparison:
    """The quantized model's next-token predictions, compared with the float model's."""

    tokens: int
    kld: float
    agreement: float
    block_errors: dict[str, float]  # each block's output's squared error, as a share of its squared size
    activation_snr_db: dict[str, float]  # by layer, of those that round their inputs


def check_tensors(folder: Path, writer: CheckpointWriter, checksums: Mapping[str, tuple[float, float]]) -> None:
    """Every tensor of the source is accounted for, and each layer reads back as it was quantized."""
    source, written = writer.source, stored_tensors(folder)
    model = empty_model(folder, trust_code=source.model.is_custom_code())
    dequantizing_weights(model, folder, writer.read_layers(folder)).require(model.state_dict())
    for key in writer.carried:
        if not (key in written and _is_copy(written[key], source.stored[key])):
            raise StepError(f"{key} is missing from the quantized model, or has changed.", _REPORT)
    if not checksums:
        return
    decompress = writer.reference_reader(folder)
    for layer, _ in source.plan.quantized.values():
        found = torch.tensor([checksum(decompress(name)) for name in writer.stored_names(layer)], dtype=torch.float64)
        expected = torch.tensor(checksums[layer.name], dtype=torch.float64)
        if not (found.sum(dim=0) - expected).abs().max() <= 1e-5 * expected[1]:
            raise StepError(f"{layer.name} does not read back as it was quantized.", _REPORT)


def can_load_whole(writer: CheckpointWriter) -> bool:
    size = 4 * sum(parameter.numel() for parameter in writer.source.model.parameters())
    return size <= WHOLE_MODEL_BYTES and writer.loads_in_transformers


def compare(folder: Path, writer: CheckpointWriter, batches: Sequence[Sample]) -> LogitsComparison:
    """Runs the source and the written files a block at a time, so the model may have any size."""
    source, trust_code = writer.source, writer.source.model.is_custom_code()
    expected = run_blockwise(source.folder, {}, batches, source.device, trust_code)
    found = run_blockwise(folder, writer.read_layers(folder), batches, source.device, trust_code)
    if not all(logits.isfinite().all() for logits in found.logits):
        raise StepError("The quantized model's output is not finite.", "Leave more layers in float.")
    windows = list(zip(expected.logits, found.logits, strict=True))
    tokens = sum(len(before) for before, _ in windows)
    divergence = sum(float(logit_divergences(before.numpy(), after.numpy()).sum()) for before, after in windows)
    agreeing = sum(int((before.argmax(dim=1) == after.argmax(dim=1)).sum()) for before, after in windows)
    blocks = zip(expected.block_outputs.items(), found.block_outputs.values(), strict=True)
    errors = {name: float(token_errors(after, before).mean()) for (name, before), after in blocks}
    return LogitsComparison(tokens, divergence / tokens, agreeing / tokens, errors, found.activation_snr_db)


def compared_batches(samples: Sequence[Sample]) -> list[Sample]:
    """The starts of the first few windows. Those of one shape make one batch, so that each block is read once."""
    windows: list[Sample] = []
    for sample in samples[:COMPARED_WINDOWS]:
        cut = ("decoder_input_ids",) if "decoder_input_ids" in sample else ("input_ids", "attention_mask")
        starts = {name: each[:, :_COMPARED_TOKENS] if name in cut else each for name, each in sample.items()}
        rows = zip(*(each.split(1) for each in starts.values()), strict=True)
        windows += (dict(zip(starts, row, strict=True)) for row in rows)
    by_shape: dict[object, list[Sample]] = {}
    for window in windows[:COMPARED_WINDOWS]:
        by_shape.setdefault(tuple(each.shape for each in window.values()), []).append(window)
    return [{name: torch.cat([each[name] for each in alike]) for name in alike[0]} for alike in by_shape.values()]


@torch.no_grad()
def check_in_transformers(folder: Path, source: Source, sample: Sample) -> None:
    """transformers loads the folder, runs it, and holds the weights that np reads from it."""
    trust_code = source.model.is_custom_code()
    empty = empty_model(folder, trust_code=trust_code)
    with loading("the quantized model", folder):
        model, report = auto_class(empty.config).from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=trust_code, output_loading_info=True
        )
    if report["missing_keys"]:
        raise StepError(f"transformers finds no {min(report['missing_keys'])} in the quantized model.", _REPORT)
    for parameter in model.parameters():  # experts come in their scales' type, which a GPU's kernels do not convert
        if parameter.ndim == 3 and parameter.is_floating_point():
            parameter.data = parameter.data.float()
    inputs = {name: each[:1].to(source.device) for name, each in sample.items()}
    if not model.to(source.device)(**inputs, use_cache=False).logits.isfinite().all():  # which also decompresses it
        raise StepError("In transformers, the quantized model's output is not finite.", _REPORT)
    weights, held = dequantizing_weights(empty, folder), model.state_dict()
    for name in empty.state_dict():
        # It multiplies experts' integers and scales in the scales' type, which may be bfloat16.
        if name in weights and not held[name].cpu().float().allclose(weights.read(name).float(), rtol=2**-7, atol=1e-7):
            raise StepError(f"transformers misreads {name} in the quantized model.", _REPORT)


def _is_copy(copy: StoredTensor, original: StoredTensor) -> bool:
    is_alike = (copy.shape, copy.dtype) == (original.shape, original.dtype)
    return is_alike and all(map(torch.equal, byte_pieces(copy), byte_pieces(original)))
