"""Routed experts. The tokens are sorted by expert, so each expert is an ordinary linear layer on its own rows.

An expert that gets no row costs a few microseconds, and its weights are not read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import onnx_ir as ir
import torch

from np_cli.models.checkpoint.names import StoredRows, stored_rows
from np_cli.models.onnx.splice import integers
from np_cli.targets.onnxruntime.decoder.tracing.operators import linear
from np_cli.targets.onnxruntime.decoder.tracing.traced import Matrix, Traced, unexportable
from np_cli.targets.onnxruntime.decoder.tracing.tracer import Tracer
from np_cli.targets.onnxruntime.decoder.tracing.writer import Writer
from np_cli.targets.onnxruntime.decoder.weights import LazyModel


@dataclass(frozen=True)
class Projection:
    expert: int
    name: str
    rows: Matrix
    bias: torch.Tensor | None


def run_experts(
    tracer: Tracer, module: torch.nn.Module, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """What transformers calls in place of its own loop over experts."""
    if module.has_post_expert_norm:
        raise unexportable(tracer.scopes[-1], "has a norm for each expert")

    def project(rows: torch.Tensor, parameter: str) -> torch.Tensor:
        with tracer.paused():
            layers = _projections(tracer, module, parameter)
        width = sum(layer.rows.shape[0] for layer in layers if layer.expert == 0)
        return tracer.record(tracer.random(len(rows), width), _project, rows, chosen, layers, fresh=True)

    rows = tracer.record(tracer.random(chosen.numel(), hidden.shape[-1]), _dispatch, hidden, chosen, fresh=True)
    rows = (
        module._apply_gate(project(rows, "gate_up_proj"))
        if module.has_gate
        else module.act_fn(project(rows, "up_proj"))
    )
    rows = project(rows, "down_proj")
    returned = tracer.record(tracer.random(*rows.shape), _collect, rows, chosen, fresh=True)
    return (returned.view(*chosen.shape, -1) * weights[..., None]).sum(dim=1)


def _projections(tracer: Tracer, module: torch.nn.Module, parameter: str) -> list[Projection]:
    source, scope, stacked = tracer.source, tracer.scopes[-1], getattr(module, parameter)
    name, (outputs, inputs) = f"{scope}.{parameter}", stacked.shape[1:][:: -1 if module.is_transposed else 1]
    pieces = [] if module.is_transposed else stored_rows(source.model, name)
    whole = [StoredRows(f"{scope}.{expert}.{parameter}", expert, slice(0, outputs)) for expert in range(len(stacked))]
    biases = tracer.real(getattr(module, f"{parameter}_bias")) if module.has_bias else None
    return [
        Projection(
            piece.expert or 0,
            piece.name,
            Matrix(
                f"{piece.name}.weight",
                (piece.rows.stop - piece.rows.start, inputs),
                partial(_read, source, name, piece, module.is_transposed),
            ),
            None if biases is None else biases[piece.expert, piece.rows],
        )
        for piece in pieces or whole
    ]


def _read(source: LazyModel, parameter: str, piece: StoredRows, transposed: bool) -> np.ndarray:
    expert = source.read(parameter)[piece.expert].numpy()
    return (expert.T if transposed else expert)[piece.rows]


def _argsort(w: Writer, numbers: ir.Value) -> ir.Value:
    return w.node("TopK", [numbers, w.op("Shape", numbers)], 2, largest=0)[1]


def _order(w: Writer, chosen: Traced) -> ir.Value:
    """Each pair of a token and one of its experts, sorted by expert."""
    return w.once(("order", chosen), lambda: _argsort(w, w.op("Reshape", chosen, integers([-1]))))


def _dispatch(w: Writer, result: Traced, hidden: Traced, chosen: Traced) -> ir.Value:
    return w.op("Gather", hidden, w.op("Div", _order(w, chosen), chosen.shape[-1]))


def _collect(w: Writer, result: Traced, rows: Traced, chosen: Traced) -> ir.Value:
    return w.op("Gather", rows, _argsort(w, _order(w, chosen)))


def _project(w: Writer, result: Traced, rows: Traced, chosen: Traced, layers: Sequence[Projection]) -> ir.Value:
    experts = layers[-1].expert + 1

    def counts() -> ir.Value:
        hits = w.op("Equal", w.op("Reshape", w.value(chosen, torch.int64), integers([-1, 1])), integers(range(experts)))
        return w.op("ReduceSum", w.op("Cast", hits, to=ir.DataType.INT64), integers([0]), keepdims=0)

    shares, results = w.node("Split", [rows, w.once(("counts", chosen), counts)], experts, axis=0), []
    for expert, own in groupby(layers, lambda layer: layer.expert):
        matmuls = []
        for layer in own:
            w.scope = layer.name
            matmuls.append(linear(w, result, shares[expert], layer.rows, layer.bias))
        w.scope = result.scope
        results.append(w.op("Concat", *matmuls, axis=-1) if matmuls[1:] else matmuls[0])
    return w.op("Concat", *results, axis=0)
