"""Linear layers as Q/DQ pairs on the input and the weight alone, which OpenVINO runs as INT8 with a float result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from np_cli.machine.instruction_set import this_instruction_set
from np_cli.models.onnx.constants import origin
from np_cli.models.onnx.layers import OnnxLayer
from np_cli.models.onnx.splice import Splicer, integers
from np_cli.quantize.graph.onnx.lower import Lowering
from np_cli.quantize.graph.onnx.lower_linear import IntegerMatmul, add_bias
from np_cli.quantize.graph.qdq import dequantized, qdq_pair
from np_cli.quantize.graph.settings import QuantizeSettings

_ADDED_AXES = {2: [0, 1], 3: [1], 4: []}  # by rank: those that make the tokens an image


def uses_convolutions(settings: QuantizeSettings) -> bool:
    """Without VNNI, OpenVINO's INT8 matmul is no faster than float, and its 1x1 convolution is twice as fast."""
    return settings.techniques.linear_convolutions and (settings.instruction_set or this_instruction_set()).saturates


@dataclass
class OpenVinoLowering(Lowering):
    def write_matmul(self, splicer: Splicer, matmul: IntegerMatmul) -> ir.Value:
        splice, weight, shape = matmul.splice, matmul.weight, matmul.layer.inputs[0].shape
        assert matmul.params is not None
        # Before any transpose: OpenVINO 2026.5 moves a pair up past one, and then smooths every channel as the first.
        source, scales = qdq_pair(splice, matmul.source, matmul.params), weight.scales.squeeze()
        if not (uses_convolutions(self.settings) and shape and len(shape) in _ADDED_AXES):
            return add_bias(
                splice, splice.op("MatMul", source, dequantized(splice, weight.values.T, scales, 1)), matmul.bias
            )
        axes = _ADDED_AXES[len(shape)]
        image = splice.op(
            "Transpose", splice.op("Unsqueeze", source, integers(axes)) if axes else source, perm=[0, 3, 1, 2]
        )
        window = dequantized(splice, weight.values[..., None, None], scales, 0)
        bias = [splice.constant(matmul.bias.astype(np.float32), "bias")] if matmul.bias.any() else []
        result = splice.op("Transpose", splice.op("Conv", image, window, *bias), perm=[0, 2, 3, 1])
        return splice.op("Squeeze", result, integers(axes)) if axes else result

    def finish(self, splicer: Splicer, layers: Sequence[OnnxLayer]) -> None:
        super().finish(splicer, layers)
        for node in list(splicer.model.graph.all_nodes()):
            if node.op_type in ("Conv", "ConvTranspose") and len(node.inputs) > 2:
                _separate_bias(splicer, node)


def _separate_bias(splicer: Splicer, convolution: ir.Node) -> None:
    """In a graph that computes shapes, OpenVINO 2026.5 gets a convolution's own bias wrong before a Q/DQ pair.
    An Add it gets right, and fuses."""
    source, weight, bias = convolution.inputs
    # What is stored comes last, since the graph may reshape it. It serves for np's own nodes, which have no shapes.
    ranks = [len(each.shape) for each in (convolution.outputs[0], weight, origin(weight)) if each and each.shape]
    if bias is None or not ranks:
        return
    splice, along_channels = splicer.before(convolution), integers([1, -1, *[1] * (ranks[0] - 2)])
    product = splice.op(convolution.op_type, source, weight, **convolution.attributes)
    splice.replace([convolution], splice.op("Add", product, splice.op("Reshape", bias, along_channels)))
