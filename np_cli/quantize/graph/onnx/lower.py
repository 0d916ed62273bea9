"""Rewriting a float graph to run on the kernels that its layers were assigned."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass, RemoveUnusedNodesPass

from np_cli.formats.precision import Precision
from np_cli.models.onnx.layers import OnnxLayer, find_layers
from np_cli.models.onnx.opset import raise_opset
from np_cli.models.onnx.sharing import has_bodies, store_once
from np_cli.models.onnx.splice import Splicer
from np_cli.models.operators import Operator
from np_cli.progress import Progress
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.kernels import PER_TENSOR_MATMULS, Assignment, Assignments
from np_cli.quantize.graph.observe import input_taps
from np_cli.quantize.graph.onnx.lower_linear import IntegerMatmul, lower_matmuls, lower_per_token_matmul
from np_cli.quantize.graph.onnx.lower_weights import (
    for_int8_kernels,
    lower_embedding,
    lower_recurrent_weights,
    lower_weight_only,
)
from np_cli.quantize.graph.qdq import lower_convolutions
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.summaries.graph_quantize import Kernel

INT4_OPSET = 21


@dataclass
class Lowering(ABC):
    """In standard ONNX. A target adds how it wants an integer matmul, and any operators of its own."""

    model: ir.Model
    assignments: Assignments
    calibration: Calibration
    settings: QuantizeSettings

    def lowered(self, progress: Progress) -> ir.Model:
        """A new model. The float one is left as it is, so that a search can lower it again."""
        model, assignments, calibration = self.model.clone(), self.assignments, self.calibration
        layers, splicer = find_layers(model), Splicer(model)
        # Planned first, because lowering a layer detaches its nodes.
        work = [(layer, assignments[layer.key]) for layer in layers if layer.weight is not None]
        readers: defaultdict[tuple[ir.Value, ir.Graph | None], list[OnnxLayer]] = defaultdict(list)
        for layer, assignment in work:
            if assignment.kernel in PER_TENSOR_MATMULS:
                readers[layer.inputs[0], layer.head.graph].append(layer)
        sharing_input = {group[0]: group for group in readers.values()}
        tied = _tied_embeddings(work, calibration)

        for done, (layer, assignment) in enumerate(work):
            progress("Quantizing weights", done, len(work))
            if assignment.precision is None or layer.head.graph is None:
                continue
            if assignment.kernel in PER_TENSOR_MATMULS:
                write = partial(self.write_matmul, splicer)
                lower_matmuls(splicer, sharing_input[layer], assignments, calibration, self.settings, write)
            else:
                precision = (
                    for_int8_kernels(assignment.precision, self.settings) if layer in tied else assignment.precision
                )
                self.lower_layer(splicer, layer, assignment.kernel, precision)
        self.finish(splicer, layers)

        RemoveUnusedNodesPass()(model)
        sources = [layer.weight.source for layer, _ in work if layer.weight is not None]
        if len(set(sources)) < len(sources):  # a shared weight stays shared where its copies came out equal
            DeduplicateHashedInitializersPass()(model)
        if tied or has_bodies(model):
            store_once(model)
        has_int4 = any(value.dtype is ir.DataType.INT4 for value in model.graph.initializers.values())
        return raise_opset(model, INT4_OPSET) if has_int4 else model

    @abstractmethod
    def write_matmul(self, splicer: Splicer, matmul: IntegerMatmul) -> ir.Value | None:
        """As `WriteMatmul` says."""

    def lower_layer(self, splicer: Splicer, layer: OnnxLayer, kernel: Kernel, precision: Precision) -> None:
        splice = splicer.before(layer.head, layer.name)
        match kernel:
            case Kernel.PER_TOKEN_MATMUL:
                lower_per_token_matmul(splice, layer, precision, self.settings, partial(self.write_matmul, splicer))
            case Kernel.EMBEDDING:
                lower_embedding(splice, layer, precision)
            case Kernel.WEIGHT_ONLY if layer.operator is Operator.RECURRENT:
                lower_recurrent_weights(splice, layer, precision)
            case Kernel.WEIGHT_ONLY:
                lower_weight_only(splice, layer, precision)

    def finish(self, splicer: Splicer, layers: Sequence[OnnxLayer]) -> None:
        """Lowers the convolutions, which are all that is left."""
        lower_convolutions(splicer, layers, self.assignments, self.calibration, self.settings)


def _tied_embeddings(work: Sequence[tuple[OnnxLayer, Assignment]], calibration: Calibration) -> set[OnnxLayer]:
    """The tables that equal the weight of an uncalibrated INT8 head. Rounded as that is, they share its integers."""
    heads = [
        (layer, assignment.precision.weights)
        for layer, assignment in work
        if assignment.precision
        and assignment.kernel in (*PER_TENSOR_MATMULS, Kernel.PER_TOKEN_MATMUL)
        and input_taps(layer)[0] not in calibration.statistics
    ]
    return {
        table
        for table, assignment in work
        if assignment.precision and assignment.kernel is Kernel.EMBEDDING
        for head, format in heads
        if format == assignment.precision.weights
        and sorted(head.weight_shape or ()) == sorted(table.weight_shape or ())
        if np.array_equal(head.rows(), table.rows())
    }
