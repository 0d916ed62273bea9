"""The quantizer of a PyTorch program, for XNNPACK."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from torch import fx

from np_cli.data.samples import Batch, Samples, Tensors
from np_cli.formats.precision import Precision
from np_cli.measure.ruin import Findings
from np_cli.models.program.flat import copy_graph, is_float32
from np_cli.models.session import Runnable
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.calibrate import Calibration
from np_cli.quantize.graph.decide import decide
from np_cli.quantize.graph.kernels import CONVOLUTIONS, MATMULS, STATIC_KERNELS, Assignment, Assignments
from np_cli.quantize.graph.layer_errors import output_snrs
from np_cli.quantize.graph.observe import Activations, Tap, output_tap
from np_cli.quantize.graph.quantizer import Lowered, Mix, Quantizer
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.quantize.graph.trials import LayerOption, Options, OutputError
from np_cli.summaries.graph_quantize import Delegation, Kernel
from np_cli.targets.xnnpack import equalize, kernels, trials
from np_cli.targets.xnnpack.capture import Captured
from np_cli.targets.xnnpack.layers import ProgramLayer, find_layers, float_modules
from np_cli.targets.xnnpack.lower import QUANTIZE, STANDS_FOR, ProgramLowering
from np_cli.targets.xnnpack.prepare import drop_unread, prepare
from np_cli.targets.xnnpack.pte import check_quantized, open_result, to_pte
from np_cli.targets.xnnpack.serialize import Serialized
from np_cli.targets.xnnpack.smoothing import smooth_inputs, smooth_outputs


@dataclass(frozen=True)
class ProgramQuantizer(Quantizer[ProgramLayer]):
    source: Captured
    graph: fx.Graph  # prepared, and still in float
    output_calibration: Calibration = field(default_factory=Calibration)  # `calibration` is of the layers' inputs
    # The last mix that was lowered, since a budget's confirmation has usually lowered the result already.
    _last: list[tuple[Mix, fx.Graph, Serialized]] = field(default_factory=list, init=False)

    @classmethod
    def open(cls, folder: Path, settings: QuantizeSettings) -> Self:
        source = Captured.read(folder)
        graph = copy_graph(prepare(source.graph, settings.techniques))[0]  # every later copy has the same names
        layers = find_layers(graph)
        others = float_modules(graph, layers)
        return cls(settings, layers, others, decide(layers, others, settings), source, graph)

    def kernel_for(self, layer: ProgramLayer, precision: Precision) -> Assignment:
        return kernels.kernel_for(layer, precision, self.calibration.statistics)

    def keep_joins_between_convolutions(self, assigned: dict[str, Assignment]) -> None:
        kernels.keep_joins_between_convolutions(self.layers, assigned)

    def copy(self) -> Self:
        graph = copy_graph(self.graph)[0]
        return replace(self, graph=graph, layers=find_layers(graph))

    def equalizable(self, convolutions: Sequence[ProgramLayer]) -> Mapping[ProgramLayer, Sequence[ProgramLayer]]:
        return equalize.equalizable(convolutions)

    def rescaled(self, pairs: Sequence[tuple[ProgramLayer, np.ndarray, Sequence[ProgramLayer]]]) -> Self:
        for pair in pairs:
            equalize.rescale(*pair)
        drop_unread(self.graph)
        return self

    def observed_taps(self, layer: ProgramLayer, assignment: Assignment) -> list[Tap]:
        return kernels.taps(layer, assignment.kernel)

    def uses_gptq(self, layer: ProgramLayer) -> bool:
        return not layer.shares_weight

    def observing(
        self, taps: Collection[Tap], samples: Samples, progress: Progress
    ) -> AbstractContextManager[Activations]:
        return nullcontext(
            Activations(self.source.session(self.graph, {tap.tensor for tap in taps}), samples, progress)
        )

    def smoothed(self, calibration: Calibration, wanted: Sequence[Assignments], activations: Activations) -> Self:
        def running_on(kinds: Collection[Kernel]) -> list[ProgramLayer]:
            layers = self.layers if self.settings.techniques.smoothing else ()
            return [layer for layer in layers if any(each[layer.key].kernel in kinds for each in wanted)]

        before = smooth_inputs(running_on(MATMULS), calibration.statistics)
        after = smooth_outputs(running_on(STATIC_KERNELS), calibration.statistics)
        of_inputs, of_outputs = calibration.smoothed([before, after], activations)
        return replace(self, calibration=of_inputs, output_calibration=of_outputs)

    def measure_errors(
        self, options: Options[ProgramLayer], samples: Samples, progress: Progress
    ) -> Mapping[LayerOption[ProgramLayer], OutputError]:
        return trials.measure_errors(
            self, self.source.session(self.graph), self._build_alone, options, samples, progress
        )

    def measure_seconds(
        self, options: Options[ProgramLayer], batch: Batch, progress: Progress
    ) -> Mapping[LayerOption[ProgramLayer], float]:
        return trials.measure_seconds(
            self, self.source.session(self.graph), self._build_alone, options, batch, progress
        )

    def open_source(self) -> Runnable:
        return self.source.session()

    def open_mix(self, mix: Mix) -> Runnable:
        return self.source.session(self._build(mix))

    def open_lowered(self, mix: Mix, progress: Progress) -> Runnable:
        return open_result(self._serialized(mix, progress)[1].content)

    def lower(self, mix: Mix, destination: Path, samples: Samples, progress: Progress) -> Lowered:
        graph, pte = self._serialized(mix, progress)
        session = open_result(pte.content)
        check, findings = check_quantized(self.source, self.source.session(graph), session, samples, progress)
        destination.write_bytes(pte.content)
        complete = partial(
            replace,
            smoothed_inputs=len(self.calibration.smoothings),
            smoothed_outputs=len(self.output_calibration.smoothings),
            largest_shapes=session.largest_shapes,
            delegation=pte.delegation,
            not_delegated=pte.not_delegated,
        )
        findings += Findings(warnings=list(_kernel_warnings(self.assign(mix), pte.delegation)))
        return Lowered(check, findings, self._output_snrs(graph, samples, progress), complete)

    def _lowering(self, layers: Sequence[ProgramLayer], mix: Mix) -> ProgramLowering:
        return ProgramLowering(
            layers, self.assign(mix), self.calibration, self.output_calibration, self.settings.techniques
        )

    def _build(self, mix: Mix, progress: Progress = silent) -> fx.Graph:
        lowering = self._lowering(self.layers, mix)
        for node in self.graph.find_nodes(op="placeholder"):
            lowering.take_input(node)
        lowering.write((node for node in self.graph.nodes if node.op != "output"), progress)
        return lowering.finish(self.graph.output_node().args[0])

    def _build_alone(self, layer: ProgramLayer, precision: Precision | None) -> fx.Graph:
        """One layer with weights, from its input to its output."""
        lowering = self._lowering([layer], {layer.key: precision})
        lowering.take_input(layer.inputs[0])
        lowering.write([*layer.head.all_input_nodes, *layer.nodes])
        return lowering.finish([layer.output])

    def _serialized(self, mix: Mix, progress: Progress) -> tuple[fx.Graph, Serialized]:
        if not self._last or self._last[0][0] != mix:
            graph = self._build(mix, progress)
            progress("Lowering to XNNPACK", 0, 0)
            self._last[:] = [(mix, graph, to_pte(self.source, graph))]
        return self._last[0][1:]

    def _output_snrs(self, lowered: fx.Graph, samples: Samples, progress: Progress) -> dict[str, float | None]:
        """Emulated in PyTorch, since XNNPACK keeps its inner tensors to itself."""
        nodes = {node.meta[STANDS_FOR]: node for node in lowered.nodes if STANDS_FOR in node.meta}
        layers = [each for each in self.layers if each.weight and is_float32(each.output) and each.output_name in nodes]
        session = _Dequantizing(self.source, lowered, {each.output_name: nodes[each.output_name] for each in layers})
        by_tap = output_snrs(
            partial(self.observing, progress=progress),
            lambda _, traced: nullcontext(Activations(session, traced, progress)),
            list(map(output_tap, layers)),
            samples,
        )
        return {layer.key: by_tap[output_tap(layer)] for layer in layers}


class _Dequantizing:
    """Gives some nodes of a lowered graph in float, under the names that they have in the float graph."""

    def __init__(self, source: Captured, lowered: fx.Graph, nodes: Mapping[str, fx.Node]) -> None:
        self._nodes, self._session = nodes, source.session(lowered, {node.name for node in nodes.values()})

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        found, results = self._session.run(inputs), {}
        for name, node in self._nodes.items():
            scale, zero_point = node.args[1:3] if node.target is QUANTIZE else (1, 0)
            results[name] = (found[node.name].astype(np.float32) - zero_point) * scale
        return results


def _kernel_warnings(assignments: Assignments, delegation: Delegation) -> Iterator[str]:
    for reason, count in Counter(
        each.reason for each in assignments.values() if each.reason and each.precision
    ).items():
        yield f"{count} layers have 8-bit weights, since {reason}."
    planned = sum(each.kernel in (*MATMULS, *CONVOLUTIONS) for each in assignments.values())
    if (ran := delegation.integer_products) < planned:
        yield f"XNNPACK runs only {ran} of {planned} layers on integer kernels: expect it to be slow."
