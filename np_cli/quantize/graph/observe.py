"""Running the float graph on samples, and streaming its inner tensors into statistics."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Batch, Samples, count_rows
from np_cli.models.layers import Layer
from np_cli.models.onnx.blocks import open_graph, temporary_file
from np_cli.models.session import Runnable
from np_cli.progress import Progress

WINDOWS_A_SAMPLE = 199


class Listener(Protocol):
    def update(self, rows: np.ndarray, /) -> None:
        """Takes one sample as [positions, channels]."""


@dataclass(frozen=True)
class Tap:
    tensor: str
    channel_axis: int  # -1 for a linear layer's input, 1 around a convolution
    window: tuple[int, ...] | None = None  # if given, a row is a whole window, and only some windows are taken


def input_taps(layer: Layer) -> list[Tap]:
    return [Tap(name, layer.channel_axis) for name in layer.input_names]


def output_tap(layer: Layer) -> Tap:
    return Tap(layer.output_name, layer.channel_axis)


@dataclass(frozen=True)
class Activations:
    """A session in which the tapped tensors are outputs. One batch's activations are alive at a time."""

    session: Runnable
    samples: Samples
    progress: Progress

    def run(self, listeners: Mapping[Tap, Sequence[Listener]], activity: str) -> None:
        done = 0
        self.progress(activity, done, len(self.samples))
        for batch in self.samples.batches():
            tensors = self.session.run(batch.inputs)
            for tap, waiting in listeners.items():
                for rows in _by_sample(tensors[tap.tensor], tap, batch):
                    for listener in waiting:
                        listener.update(rows)
            del tensors
            self.progress(activity, done := done + batch.size, len(self.samples))


@contextmanager
def observing(
    model: ir.Model, taps: Collection[Tap], samples: Samples, device: str, progress: Progress
) -> Iterator[Activations]:
    """Opens an ONNX graph with the tapped tensors as further outputs."""
    progress("Loading the float model", 0, 0)
    tapped = model.clone()
    values = ir.convenience.create_value_mapping(tapped.graph)
    for name in dict.fromkeys(tap.tensor for tap in taps):
        if not values[name].is_graph_output():
            values[name].type = values[name].type or ir.TensorType(ir.DataType.FLOAT)
            tapped.graph.outputs.append(values[name])
    with temporary_file(tapped) as path:
        yield Activations(open_graph(path, device), samples, progress)


def _by_sample(tensor: np.ndarray, tap: Tap, batch: Batch) -> Iterator[np.ndarray]:
    """Each sample as [positions, channels], without padding, so that the batch size does not shape the result."""
    if not tensor.size:
        return
    if tap.channel_axis == 1 and tensor.ndim > 2:
        tensor = np.moveaxis(tensor, 1, -1)
    if tap.window is not None:
        yield from (_windows(sample, tap.window) for sample in tensor[: batch.size])
        return
    tensor, real = np.atleast_2d(tensor), batch.token_mask
    slots = count_rows(batch.inputs)
    if real is not None and slots != len(tensor) and tensor.shape[:2] == real.shape[::-1]:
        tensor = tensor.swapaxes(0, 1)  # torch's own attention puts tokens first
    if len(tensor) % slots:  # its first axis does not follow the batch
        yield tensor.reshape(-1, tensor.shape[-1])
        return
    for index, rows in enumerate(tensor.reshape(slots, -1, tensor.shape[-1])[: batch.size]):
        if real is None or len(rows) != real.shape[1] or real[index].all():
            yield rows
        elif real[index].any():
            yield rows[real[index]]


def _windows(sample: np.ndarray, window: tuple[int, ...]) -> np.ndarray:
    """Evenly spaced windows of [*positions, channels], each flattened with its channels last."""
    padding = [(0, max(0, size - length)) for size, length in zip(window, sample.shape, strict=False)]
    padded = np.pad(sample, [*padding, (0, 0)]) if any(map(any, padding)) else sample
    views = np.lib.stride_tricks.sliding_window_view(padded, (*window, sample.shape[-1]))
    places = views.shape[: len(window)]
    chosen = np.unique(np.linspace(0, math.prod(places) - 1, WINDOWS_A_SAMPLE).astype(int))
    return views[np.unravel_index(chosen, places)].reshape(len(chosen), -1)
