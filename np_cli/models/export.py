"""Exporting a Hugging Face model, and proving the export against the PyTorch model that it came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from np_cli.data.card import ModelCard, Port
from np_cli.data.reader import named_axes
from np_cli.data.samples import Batch
from np_cli.data.side_files import read_settings
from np_cli.errors import StepError
from np_cli.machine.devices import CPU
from np_cli.models.fidelity import Fidelity
from np_cli.models.onnx.files import save_graph
from np_cli.models.onnx.placement import placement
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.pretrained import load_module
from np_cli.models.program.conversion import Conversion
from np_cli.models.program.to_onnx import DynamicAxes, capture
from np_cli.progress import Progress

MIN_EXPORT_SNR = 50.0
_TRACED_SIZES = (2, 9)  # batch and sequence; the tracer takes a size of 1 for a constant
_CHECKED_SIZES = ((1, 5), (3, 17))
_PIXELS_A_STEP, _FRAMES_A_STEP = 8, 8  # images and sounds grow with those lengths, from well above their strides


@dataclass(frozen=True)
class ExportCheck:
    snr: float
    device: str  # where the ONNX model really ran
    torch_device: str


def export_pretrained(
    source: Path,
    card: ModelCard,
    path: Path,
    convert: Conversion,
    device: str,
    trust_code: bool,
    progress: Progress,
) -> ExportCheck:
    assert card.task
    progress("Loading the model", 0, 4)
    module, output_names, accepted = load_module(source, card.task, trust_code=trust_code)
    ports = [port for port in card.inputs if port.name in accepted]
    vocabulary = read_settings(source / "config.json").get("vocab_size", 100)
    traced, *checked = example_batches(ports, card, vocabulary)
    axes: DynamicAxes = {port.name: named_axes(port) for port in ports}
    progress("Capturing the model", 1, 4)
    program = capture(module, _tensors(traced, CPU), axes)
    progress("Converting to ONNX", 2, 4)
    save_graph(convert(program, output_names, axes), path)
    del program

    progress("Checking the export", 3, 4)
    torch_device = device if torch.cuda.is_available() else CPU
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        module.to(torch_device)
        expected = [[each.cpu().numpy() for each in module(**_tensors(batch, torch_device))] for batch in checked]
    del module
    session, fidelity = OnnxSession(path, device), Fidelity()
    for batch, outputs in zip(checked, expected, strict=True):
        fidelity.update(dict(zip(output_names, outputs, strict=True)), session.run(batch.inputs), batch)
    fix = "Pin the dynamic axes with the model's `shapes`, or export it yourself and give np the .onnx file."
    snr = require_match(fidelity, MIN_EXPORT_SNR, fix)
    return ExportCheck(snr, placement(path, checked[0].inputs, device).device, torch_device)


def require_match(fidelity: Fidelity, min_snr: float, fix: str, subject: str = "The ONNX export") -> float:
    """Returns the worst output's SNR."""
    name, worst = min(fidelity.results().items(), key=lambda pair: pair[1].snr)
    if worst.snr < min_snr:
        finding = worst.problem or f"its SNR is {worst.snr:.1f} dB, under {min_snr:g}"
        raise StepError(f"{subject} does not match the PyTorch model at '{name}': {finding}.", fix)
    return worst.snr


def _tensors(batch: Batch, device: str) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).to(device) for name, array in batch.inputs.items()}


def example_batches(ports: Sequence[Port], card: ModelCard, vocabulary: int) -> Iterator[Batch]:
    """Inputs to trace with, then inputs of other sizes to check with. In a batch of texts, the last is padded."""
    generator = np.random.default_rng(0)
    for rows, length in (_TRACED_SIZES, *_CHECKED_SIZES):
        sizes = {"batch": rows, "sequence": min(length, (card.text and card.text.max_length) or length)}
        sizes |= {"height": _PIXELS_A_STEP * length + 160, "width": _PIXELS_A_STEP * length + 210}
        if card.audio and len(ports[0].shape or ()) == 2:  # a waveform
            sizes["sequence"] = card.audio.rate * length // 10
        elif card.audio:
            sizes["sequence"] = _FRAMES_A_STEP * length
        shape = [sizes[axis] if isinstance(axis, str) else axis or 1 for axis in ports[0].shape or ()]
        if card.text is None:
            masks = {port.name: np.ones(shape[:2], port.dtype) for port in ports[1:]}
            yield Batch({ports[0].name: generator.standard_normal(shape, np.float32), **masks}, shape[0])
            continue
        mask = np.ones(shape, np.int64)
        if length != _CHECKED_SIZES[0][1]:
            mask[-1, (shape[1] + 1) // 2 :] = 0
        mask = mask[:, ::-1].copy() if card.text.pad_left else mask
        ids = np.where(mask, generator.integers(min(5, vocabulary - 1), vocabulary, shape), card.text.pad_id)
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        yield Batch({port.name: arrays[port.name] for port in ports}, shape[0], token_mask=mask.astype(bool))
