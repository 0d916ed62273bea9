"""Exporting a Hugging Face model, and checking the export against the PyTorch model that it came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from np_cli.data.card import ModelCard, Port
from np_cli.data.reader import named_axes
from np_cli.data.samples import Batch, Tensors
from np_cli.data.side_files import read_settings
from np_cli.errors import InputError, first_line
from np_cli.machine.devices import CPU
from np_cli.models.fidelity import MIN_EXPORT_SNR, Fidelity
from np_cli.models.loading import EXPORT_YOURSELF
from np_cli.models.onnx.files import save_graph
from np_cli.models.onnx.placement import placement
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.pretrained import load_module
from np_cli.models.program.conversion import Conversion
from np_cli.models.program.to_onnx import DynamicAxes, capture
from np_cli.progress import Progress

_TRACED_SIZES = (2, 9)  # batch and sequence; the tracer takes a size of 1 for a constant
_CHECKED_SIZES = ((1, 5), (3, 17))
_PIXELS_A_STEP, _FRAMES_A_STEP = 8, 8  # images and sounds grow with those lengths, from well above their strides


@dataclass(frozen=True)
class ExportCheck:
    snr: float
    device: str  # where the ONNX model really ran
    torch_device: str


class Traceable:
    """A Hugging Face model as a module of plain tensors, with inputs to trace it with and to check the result."""

    def __init__(self, folder: Path, card: ModelCard, trust_code: bool, *, with_tokens: bool = False) -> None:
        self.module, self.output_names, refused = load_module(
            folder, card.task, trust_code=trust_code, with_tokens=with_tokens
        )
        self.ports = tuple(port for port in card.inputs if port.name not in refused)
        config = read_settings(folder / "config.json")
        vocabulary = (config.get("text_config") or config).get("vocab_size", 100)
        traced, *self.checked = example_batches(self.ports, card, vocabulary)
        self.example = as_tensors(traced.inputs)
        try:
            with torch.no_grad():
                self.module(**self.example)  # which also finds the outputs of a model with no known task
        except Exception as error:  # whatever the model raises
            problem = f"The model does not run on {', '.join(self.example)} alone: {first_line(error)}"
            raise InputError(problem, EXPORT_YOURSELF, str(folder)) from error

    def expected_outputs(self, device: str = CPU) -> list[tuple[Batch, Tensors]]:
        """Each batch to check with, and what PyTorch makes of it."""
        expected: list[tuple[Batch, Tensors]] = []
        self.module.to(device)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for batch in self.checked:
                outputs = (each.cpu().numpy() for each in self.module(**as_tensors(batch.inputs, device)))
                expected.append((batch, dict(zip(self.output_names, outputs, strict=True))))
        return expected


def export_pretrained(
    source: Path, card: ModelCard, path: Path, convert: Conversion, device: str, trust_code: bool, progress: Progress
) -> ExportCheck:
    progress("Loading the model", 0, 4)
    model = Traceable(source, card, trust_code, with_tokens=True)
    axes: DynamicAxes = {port.name: named_axes(port) for port in model.ports}
    progress("Capturing the model", 1, 4)
    program = capture(model.module, model.example, axes)
    progress("Converting to ONNX", 2, 4)
    save_graph(convert(program, model.output_names, axes), path)
    del program

    progress("Checking the export", 3, 4)
    torch_device = device if torch.cuda.is_available() else CPU
    expected, inputs = model.expected_outputs(torch_device), model.checked[0].inputs
    del model
    fix = "Pin the dynamic axes with the model's `shapes`, or export it yourself and give np the .onnx file."
    snr = Fidelity.of(OnnxSession(path, device), expected).require_match(MIN_EXPORT_SNR, fix)
    return ExportCheck(snr, placement(path, inputs, device).device, torch_device)


def as_tensors(arrays: Tensors, device: str = CPU) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def example_batches(ports: Sequence[Port], card: ModelCard, vocabulary: int) -> Iterator[Batch]:
    """Inputs to trace with, then inputs of other sizes to check with. In a batch of texts, the last is padded."""
    generator = np.random.default_rng(0)
    for rows, length in (_TRACED_SIZES, *_CHECKED_SIZES):
        sizes = {"batch": rows, "sequence": min(length, (card.text and card.text.max_length) or length)}
        sizes |= {"texts": rows + 2, "height": _PIXELS_A_STEP * length + 160, "width": _PIXELS_A_STEP * length + 210}
        if card.audio and len(ports[0].shape or ()) == 2:  # a waveform
            sizes["sequence"] = card.audio.rate * length // 10
        elif card.audio:
            sizes["sequence"] = _FRAMES_A_STEP * length
        shapes = [[sizes[axis] if isinstance(axis, str) else axis or 1 for axis in each.shape or ()] for each in ports]
        shape = shapes[0]
        if card.text is None:
            values = {
                port.name: _values(port, each, vocabulary, generator) for port, each in zip(ports, shapes, strict=True)
            }
            yield Batch(values, shape[0])
            continue
        mask = np.ones(shape, np.int64)
        if length != _CHECKED_SIZES[0][1]:
            mask[-1, (shape[1] + 1) // 2 :] = 0
        mask = mask[:, ::-1].copy() if card.text.pad_left else mask
        ids = np.where(mask, generator.integers(min(5, vocabulary - 1), vocabulary, shape), card.text.pad_id)
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        yield Batch({port.name: arrays[port.name] for port in ports}, shape[0], token_mask=mask.astype(bool))


def _values(port: Port, shape: Sequence[int], vocabulary: int, generator: np.random.Generator) -> np.ndarray:
    if "mask" in port.name:
        return np.ones(shape, port.dtype)
    is_text = port.name == "input_ids"
    return generator.integers(0, vocabulary, shape) if is_text else generator.standard_normal(shape, np.float32)
