"""The output check: the written files, read back by np and by the libraries that users will load them with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import torch

from np_cli.errors import StepError
from np_cli.models.checkpoint.compressed import decompress
from np_cli.models.checkpoint.loader import Loader
from np_cli.models.checkpoint.quantized import EncodedLayer
from np_cli.models.checkpoint.reading import StoredTensor, stored_tensors
from np_cli.models.checkpoint.skeleton import auto_class
from np_cli.models.checkpoint.writing import PLEASE_REPORT, byte_pieces
from np_cli.models.error_measures import logit_divergences
from np_cli.models.loading import loading
from np_cli.quantize.llm.blockwise import run_blockwise, token_errors
from np_cli.quantize.llm.streams import Sample, has_images
from np_cli.quantize.llm.writer import CheckpointWriter
from np_cli.summaries.advanced_quantize import CheckpointCheck

WHOLE_MODEL_BYTES = 2 * 10**9  # in float32; a larger model is never loaded whole
RANDOM_INPUTS = "random inputs"
COMPARED_WINDOWS = 4
_COMPARED_TOKENS = 128  # of each
_RUNTIME_KLD = 0.01  # what a runtime may add by its own rounding, as of its cache


@dataclass(frozen=True)
class CheckResult:
    """The quantized model's next-token predictions, compared with the float model's."""

    summary: CheckpointCheck
    block_errors: dict[str, float]  # each block's output's squared error, as a share of its squared size
    activation_snr_db: dict[str, float]  # by layer, of those that round their inputs


def check_output(
    folder: Path,
    writer: CheckpointWriter,
    checksums: Mapping[str, tuple[float, float]],
    samples: Sequence[Sample],
    held_out: Sequence[Sample] = (),
) -> CheckResult:
    """Runs the source and the written files a block at a time, so the model may have any size.

    It prefers `held_out` samples, since GPTQ's KLD can be a quarter as large on those that it was fitted to.
    Without any samples, it runs them on random inputs.
    """
    source, layers = writer.source, writer.read_layers(folder)
    written = writer.read_model(folder, layers)
    _check_tensors(folder, writer, layers, checksums)

    batches = _compared_batches(held_out or samples or [_random_sample(source.model)])
    expected, found = run_blockwise(source, {}, batches), run_blockwise(written, layers, batches)
    if not all(logits.isfinite().all() for logits in found.logits):
        raise StepError("The quantized model's output is not finite.", "Leave more layers in float.")
    is_small = 4 * sum(parameter.numel() for parameter in source.model.parameters()) <= WHOLE_MODEL_BYTES
    inputs = "held-out samples" if held_out else "calibration samples" if samples else RANDOM_INPUTS
    summary = _compared("blockwise", inputs, expected.logits, found.logits)
    if is_small and writer.loads_in_transformers:
        _check_in_transformers(folder, written, batches[0], source.model.is_custom_code())
        summary = replace(summary, kind="loaded")
    if (logits := writer.runtime_logits(folder, batches)) is not None:
        read_back, summary = summary, _compared("run", inputs, expected.logits, list(logits))
        if not summary.kld <= 2 * read_back.kld + _RUNTIME_KLD:
            problem = f"In its runtime the model has a KLD of {summary.kld:.3g}, where np expects {read_back.kld:.3g}."
            raise StepError(problem, PLEASE_REPORT)
    blocks = zip(expected.block_outputs.items(), found.block_outputs.values(), strict=True)
    errors = {name: float(token_errors(after, before).mean()) for (name, before), after in blocks}
    return CheckResult(summary, errors, found.activation_snr_db)


def _compared(kind: str, inputs: str, expected: list[torch.Tensor], found: list[torch.Tensor]) -> CheckpointCheck:
    windows = list(zip(expected, found, strict=True))
    tokens = sum(map(len, expected))
    divergence = sum(float(logit_divergences(before.numpy(), after.numpy()).sum()) for before, after in windows)
    agreeing = sum(int((before.argmax(dim=1) == after.argmax(dim=1)).sum()) for before, after in windows)
    return CheckpointCheck(kind, inputs, tokens, divergence / tokens, agreeing / tokens)


def window_divergences(folder: Path, writer: CheckpointWriter, samples: Sequence[Sample]) -> list[float]:
    """The written model's KLD on each whole window, in its runtime if that is installed."""
    layers, divergences = writer.read_layers(folder), []
    written, in_runtime = writer.read_model(folder, layers), writer.runtime_logits(folder, samples)
    for sample in samples:
        expected = run_blockwise(writer.source, {}, [sample]).logits
        found = islice(in_runtime, len(expected)) if in_runtime else run_blockwise(written, layers, [sample]).logits
        for before, after in zip(expected, found, strict=True):
            divergences.append(float(logit_divergences(before.numpy(), after.numpy()).mean()))
    return divergences


def checksum(weight: torch.Tensor) -> tuple[float, float]:
    """A weighted sum of the weights, and the sum of their magnitudes. The checksums of a layer's parts add up."""
    factors = torch.arange(weight.shape[1], device=weight.device).sin() + 2
    return float((weight @ factors).double().sum()), float(weight.norm(p=1, dim=1).double().sum())


def _check_tensors(
    folder: Path,
    writer: CheckpointWriter,
    layers: Mapping[str, EncodedLayer],
    checksums: Mapping[str, tuple[float, float]],
) -> None:
    """Every tensor of the source is accounted for, and each layer reads back as it was quantized."""
    source, written = writer.source, stored_tensors(folder) if writer.carried else {}
    for key in writer.carried:
        if not (key in written and (key in source.encoded or _is_copy(written[key], source.stored[key]))):
            raise StepError(f"{key} is missing from the quantized model, or has changed.", PLEASE_REPORT)
    if not checksums:
        return
    dequantize = writer.reference_reader(folder)
    for layer, _ in source.plan.quantized.values():
        parts = [checksum(dequantize(layers[name])) for name in writer.stored_names(layer)]
        found = torch.tensor(parts, dtype=torch.float64)
        expected = torch.tensor(checksums[layer.name], dtype=torch.float64)
        if not (found.sum(dim=0) - expected).abs().max() <= 1e-5 * expected[1]:
            raise StepError(f"{layer.name} does not read back as it was quantized.", PLEASE_REPORT)


def _compared_batches(samples: Sequence[Sample]) -> list[Sample]:
    """The starts of the first few windows. Those of one shape make one batch, so that each block is read once."""
    if any(map(has_images, samples)):  # cutting one would part its images from their tokens
        return list(samples[:COMPARED_WINDOWS])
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


def _random_sample(model: torch.nn.Module) -> Sample:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.get_text_config().vocab_size, (1, 16), generator=generator)
    if not model.config.is_encoder_decoder:
        return {"input_ids": tokens}
    if model.main_input_name == "input_ids":
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    shape: tuple[int, ...] | None = {"input_values": (1, 16000)}.get(model.main_input_name)
    shape = shape or (1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {model.main_input_name: torch.randn(shape, generator=generator), "decoder_input_ids": tokens}


@torch.no_grad()
def _check_in_transformers(folder: Path, written: Loader, sample: Sample, trust_code: bool) -> None:
    """transformers loads the folder, runs it, and holds the weights that np reads from it."""
    empty, weights, device = written.model, written.weights, written.device
    with loading("the quantized model", folder):
        model, report = auto_class(empty.config).from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=trust_code, output_loading_info=True
        )
    if report["missing_keys"]:
        raise StepError(f"transformers finds no {min(report['missing_keys'])} in the quantized model.", PLEASE_REPORT)
    inputs = {name: (each if has_images(sample) else each[:1]).to(device) for name, each in sample.items()}
    if not decompress(model.to(device), inputs).isfinite().all():
        raise StepError("In transformers, the quantized model's output is not finite.", PLEASE_REPORT)
    held = model.state_dict()
    for name in empty.state_dict():
        # It multiplies experts' integers and scales in the scales' type, which may be bfloat16.
        if name in weights and not held[name].cpu().float().allclose(weights.read(name).float(), rtol=2**-7, atol=1e-7):
            raise StepError(f"transformers misreads {name} in the quantized model.", PLEASE_REPORT)


def _is_copy(copy: StoredTensor, original: StoredTensor) -> bool:
    is_alike = (copy.shape, copy.dtype) == (original.shape, original.dtype)
    return is_alike and all(map(torch.equal, byte_pieces(copy), byte_pieces(original)))
