"""Writing each layer's kernel into a copy of the graph, as the conversions by which ExecuTorch recognizes it."""

import operator as builtin
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # defines the operators
from torch import fx

from np_cli.formats.integer_arrays import IntegerWeight, QuantParams, pack_unsigned, quantize_weight
from np_cli.formats.precision import Precision
from np_cli.models.operators import Operator
from np_cli.models.program.flat import add_constant, set_weights
from np_cli.models.program.running import operator
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.kernels import STATIC_KERNELS, Assignments
from np_cli.quantize.graph.observe import Tap, input_taps, output_tap
from np_cli.quantize.graph.settings import Techniques
from np_cli.quantize.graph.smoothing import NO_SMOOTHING, Smoothing
from np_cli.summaries.graph_quantize import Kernel
from np_cli.targets.xnnpack.layers import ProgramLayer, origin
from np_cli.targets.xnnpack.prepare import drop_unread
from np_cli.targets.xnnpack.weights import round_layer

aten, conversions = torch.ops.aten, torch.ops.quantized_decomposed
QUANTIZE, DEQUANTIZE = conversions.quantize_per_tensor.default, conversions.dequantize_per_tensor.default
STANDS_FOR = "stands_for"  # in a lowered node's meta: the name of the layer's output in the float graph
_INT8 = (-128, 127, torch.int8)
_SAME_LEVELS_ONLY = ("cat", "clamp", "hardtanh", "relu6")  # as integer operators, these cannot change the scale


class ProgramLowering:
    """Copies nodes in order into a new graph, and lowers the layers among them."""

    def __init__(
        self,
        layers: Sequence[ProgramLayer],
        assignments: Assignments,
        inputs: Calibration,
        outputs: Calibration,
        techniques: Techniques,
    ) -> None:
        self.graph = fx.Graph()
        self._layers = layers
        self._assignments, self._techniques = assignments, techniques
        self._inputs, self._outputs = inputs, outputs
        self._lowered = {layer.head: layer for layer in layers if assignments[layer.key].kernel is not Kernel.FLOAT}
        self._floats: dict[fx.Node, fx.Node] = {}
        self._integers: dict[fx.Node, fx.Node] = {}  # the outputs of static kernels, on their `_grids`
        self._converted: dict[tuple[fx.Node, QuantParams | None], fx.Node] = {}  # each done once, for all its readers
        self._grids = self._output_grids()

    def take_input(self, node: fx.Node) -> None:
        self._floats[node] = self.graph.placeholder(f"input_{len(self._floats)}")

    def write(self, nodes: Iterable[fx.Node], progress: Progress = silent) -> None:
        done = 0
        for node in nodes:
            if layer := self._lowered.get(node):
                first = next(reversed(self.graph.nodes))
                self._lower(layer)
                while (first := first.next).op != "root":
                    first.meta.setdefault("nn_module_stack", node.meta.get("nn_module_stack", {}))
                progress("Quantizing weights", done := done + 1, len(self._lowered))
            elif node not in self._floats and node not in self._integers:
                self._floats[node] = self.graph.node_copy(node, self._read)

    def finish(self, outputs: Sequence[fx.Node]) -> fx.Graph:
        self.graph.output(tuple(map(self._read, outputs)))
        for layer in self._layers:
            (self._integers.get(layer.output) or self._floats[layer.output]).meta[STANDS_FOR] = layer.output.name
        drop_unread(self.graph)
        return self.graph

    def _output_grids(self) -> dict[fx.Node, QuantParams]:
        static = [layer for layer in self._lowered.values() if self._assignments[layer.key].kernel in STATIC_KERNELS]
        grids = {
            layer.output: self._outputs.quant_params(output_tap(layer), layer, self._precision(layer))
            for layer in static
        }
        for layer in reversed(static):
            for node in layer.inputs if layer.operator is Operator.CONCAT else ():
                grids[origin(node, grids)] = grids[layer.output]
        return grids

    def _precision(self, layer: ProgramLayer) -> Precision:
        precision = self._assignments[layer.key].precision
        assert precision is not None
        return precision

    def _lower(self, layer: ProgramLayer) -> None:
        kernel = self._assignments[layer.key].kernel
        if kernel is Kernel.EMBEDDING:
            self._floats[layer.output] = self._embedding(layer)
        elif kernel is Kernel.INTEGER_OPERATOR:
            result = self.graph.node_copy(layer.head, lambda node: self._static_input(layer, node, NO_SMOOTHING)[0])
            self._integers[layer.output] = self._quantize(self._clamped(layer, result), self._grids[layer.output])
        else:
            self._weighted(layer, is_static=kernel in STATIC_KERNELS)

    def _weighted(self, layer: ProgramLayer, *, is_static: bool) -> None:
        source = layer.inputs[0]
        before = self._inputs.smoothing(input_taps(layer)[0]) if layer.operator is Operator.LINEAR else NO_SMOOTHING
        after, grids = NO_SMOOTHING, None
        if is_static:
            after = self._outputs.smoothing(output_tap(layer))
            operand, grid = self._static_input(layer, source, before)
            grids = grid, self._grids[layer.output]
        else:
            is_linear = layer.operator is Operator.LINEAR
            operand = self._input_by_token(source, before) if is_linear else self._input_by_image(source)
        weight, bias = round_layer(layer, self._precision(layer), self._inputs, self._techniques, before, after, grids)
        operands = self._weight(layer, weight), self._constant(bias)
        result = self.graph.node_copy(layer.head, lambda node: operand)
        set_weights(result, *operands)
        if not grids:
            self._floats[layer.output] = self._clamped(layer, result)
            return
        integers = self._quantize(self._clamped(layer, result), grids[1])
        if after.factors is None:
            self._integers[layer.output] = integers
            return
        shape = [1] * layer.output.meta["val"].ndim
        shape[layer.channel_axis] = -1
        factors = after.factors.reshape(shape)
        self._floats[layer.output] = self._call(aten.mul.Tensor, self._dequantize(integers), self._constant(factors))

    def _static_input(self, layer: ProgramLayer, node: fx.Node, smoothing: Smoothing) -> tuple[fx.Node, QuantParams]:
        is_plain = smoothing.factors is None
        if is_plain and (given := origin(node, self._integers)):
            grid = self._grids[given]
        else:
            grid = self._inputs.quant_params(Tap(node.name, layer.channel_axis), layer, self._precision(layer))
        if is_plain and node in self._integers:
            return self._dequantize(self._integers[node]), grid
        if (node, grid) not in self._converted:
            self._converted[node, grid] = self._quantize(self._smoothed(node, smoothing), grid)
        return self._dequantize(self._converted[node, grid]), grid

    def _input_by_token(self, node: fx.Node, smoothing: Smoothing) -> fx.Node:
        if (node, None) not in self._converted:
            source = self._smoothed(node, smoothing)
            levels = self._pair(conversions.choose_qparams_per_token_asymmetric.default, source, torch.int8)
            self._converted[node, None] = self._call(conversions.quantize_per_token.default, source, *levels, *_INT8)
        integers = self._converted[node, None]
        return self._call(conversions.dequantize_per_token.default, integers, *integers.args[1:], torch.float32)

    def _input_by_image(self, node: fx.Node) -> fx.Node:
        """ExecuTorch 1.5 gives wrong results if two convolutions share this conversion. It also misplaces the change
        to channels-last before one, so an identity that needs that layout goes first."""
        source = self._read(node)
        if not _is_channels_last(node):
            source = self._call(aten.prelu.default, source, self._constant(np.ones(node.meta["val"].shape[1], "f4")))
        levels = self._pair(conversions.choose_qparams.tensor, source, -128, 127, 2.0**-24, torch.int8)
        integers = self._call(conversions.quantize_per_tensor.tensor, source, *levels, *_INT8)
        return self._call(conversions.dequantize_per_tensor.tensor, integers, *levels, *_INT8)

    def _smoothed(self, node: fx.Node, smoothing: Smoothing) -> fx.Node:
        source = self._read(node)
        if smoothing.factors is not None:
            return self._call(aten.mul.Tensor, source, self._constant(1 / smoothing.factors))
        if operator(node) in _SAME_LEVELS_ONLY and all(each in self._integers for each in node.all_input_nodes):
            # Between two conversions, ExecuTorch would take it for an integer operator.
            return self._call(aten.mul.Tensor, source, self._constant(np.ones(1, np.float32)))
        return source

    def _weight(self, layer: ProgramLayer, weight: IntegerWeight) -> fx.Node:
        element = weight.format.element
        values, levels = self._constant(layer.as_weight(weight.values)), (element.lowest, element.highest, torch.int8)
        if size := weight.format.group_size:
            scales, zeros = self._constant(weight.scales), self._constant(np.zeros_like(weight.scales))
            expand = conversions.dequantize_per_channel_group.default
            return self._call(expand, values, scales, zeros, *levels, size, torch.float32)
        by_row = np.broadcast_to(weight.scales[:, 0], len(weight.values))  # the dynamic kernels know no other
        scales, zeros = self._constant(by_row), self._constant(np.zeros(len(by_row), np.int64))
        axis = int(layer.operator is Operator.CONV_TRANSPOSE)
        return self._call(conversions.dequantize_per_channel.default, values, scales, zeros, axis, *levels)

    def _embedding(self, layer: ProgramLayer) -> fx.Node:
        """In core operators, which every build of the runtime has. Only the rows that are looked up are expanded."""
        precision, indices = self._precision(layer), self._read(layer.inputs[0])
        table = quantize_weight(layer.rows(), precision.weights, precision.weight_range)

        def rows_of(array: np.ndarray, picked: fx.Node = indices) -> fx.Node:
            return self._call(aten.embedding.default, self._constant(array), picked)

        scales = rows_of(np.broadcast_to(table.scales, (len(table.values), table.scales.shape[1])))
        if table.format.bits == 8:
            return self._call(aten.mul.Tensor, self._call(aten.to.dtype, rows_of(table.values), torch.float32), scales)
        pairs = np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1).astype(np.float32) - 8
        packed = self._call(aten.to.dtype, rows_of(pack_unsigned(table.values, 4)), torch.int64)
        levels = self._call(aten.flatten.using_ints, rows_of(pairs, packed), -2)
        groups = self._call(aten.unflatten.int, levels, -1, [table.scales.shape[1], -1])
        scaled = self._call(aten.mul.Tensor, groups, self._call(aten.unsqueeze.default, scales, -1))
        return self._call(aten.flatten.using_ints, scaled, -2)

    def _clamped(self, layer: ProgramLayer, result: fx.Node) -> fx.Node:
        return self.graph.node_copy(layer.output, lambda node: result) if layer.nodes[1:] else result

    def _read(self, node: fx.Node) -> fx.Node:
        """In float. Each reader of integers has a conversion of its own, which an integer kernel absorbs."""
        return self._dequantize(self._integers[node]) if node in self._integers else self._floats[node]

    def _quantize(self, node: fx.Node, grid: QuantParams) -> fx.Node:
        return self._call(QUANTIZE, node, float(grid.scale), int(grid.zero_point) - 128, *_INT8)

    def _dequantize(self, integers: fx.Node) -> fx.Node:
        return self._call(DEQUANTIZE, integers, *integers.args[1:])

    def _constant(self, array: np.ndarray) -> fx.Node:
        return add_constant(self.graph, torch.from_numpy(np.array(array, order="C")))

    def _call(self, target: object, *args: object) -> fx.Node:
        return self.graph.call_function(target, args)

    def _pair(self, target: object, *args: object) -> list[fx.Node]:
        both = self._call(target, *args)
        return [self._call(builtin.getitem, both, index) for index in (0, 1)]


def _is_channels_last(node: fx.Node) -> bool:
    """Whether XNNPACK surely holds it so."""
    while operator(node) in ("add", "hardtanh", "relu", "relu6"):
        node = node.args[0]
    return operator(node) in ("conv2d", "max_pool2d")
