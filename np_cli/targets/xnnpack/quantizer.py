"""A prepared and calibrated program, from which any mix of precisions can be built."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import fx

from np_cli.data.samples import Samples
from np_cli.formats.precision import Precision
from np_cli.models.operators import Operator
from np_cli.models.program.flat import copy_graph
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.decide import BY_SCHEME, Choice, Decisions, decide
from np_cli.quantize.graph.kernels import Assignments, Kernel
from np_cli.quantize.graph.quantizer import Mix
from np_cli.quantize.graph.settings import QuantizeSettings, Techniques
from np_cli.targets.xnnpack.calibrate import Observed, calibrate, is_shared
from np_cli.targets.xnnpack.capture import Captured
from np_cli.targets.xnnpack.equalize import equalize_convolutions
from np_cli.targets.xnnpack.kernels import assign_kernels
from np_cli.targets.xnnpack.layers import Layer, find_layers
from np_cli.targets.xnnpack.lower import Writer
from np_cli.targets.xnnpack.prepare import drop_unread, prepare


@dataclass(frozen=True)
class ProgramQuantizer:
    source: Captured
    graph: fx.Graph
    layers: Sequence[Layer]
    decisions: Decisions
    techniques: Techniques
    observed: Observed = field(default_factory=Observed)

    @classmethod
    def of(cls, source: Captured, settings: QuantizeSettings) -> "ProgramQuantizer":
        graph = copy_graph(prepare(source.graph, settings.techniques))[0]  # every later copy has the same names
        layers = find_layers(graph)
        return cls(source, graph, layers, decide(layers, settings), settings.techniques)

    @property
    def free_layers(self) -> list[Layer]:
        """Those with weights that no rule has fixed."""
        free = (layer for layer in self.layers if self.decisions[layer.key].chosen_by == BY_SCHEME)
        return [layer for layer in free if layer.weight and not layer.obstacle]

    def uniform(self, precision: Precision | None) -> Mix:
        return {layer.key: precision for layer in self.free_layers}

    def joining_at(self, precision: Precision) -> "ProgramQuantizer":
        """With another precision for the Adds and pools between convolutions, where no rule has fixed it."""
        joins = [each for each in self.layers if not each.weight and self.decisions[each.key].chosen_by == BY_SCHEME]
        return replace(self, decisions={**self.decisions, **{each.key: Choice(precision, BY_SCHEME) for each in joins}})

    def calibrated(self, mixes: Sequence[Mix], samples: Samples, progress: Progress) -> "ProgramQuantizer":
        """Ready for these mixes, and for any that gives each layer its precision from one of them."""
        wanted, graph = [self.assign(mix) for mix in mixes], copy_graph(self.graph)[0]
        layers, open_tapped = find_layers(graph), partial(self.source.session, graph)
        if self.techniques.smoothing:
            kernels = (Kernel.INTEGER_CONVOLUTION, Kernel.DYNAMIC_CONVOLUTION)
            integer = [layer for layer in layers if any(each[layer.key].kernel in kernels for each in wanted)]
            convolutions = [layer for layer in integer if layer.operator is Operator.CONV and not is_shared(layer)]
            equalize_convolutions(open_tapped, convolutions, samples, progress)
            drop_unread(graph)
        observed = calibrate(open_tapped, layers, wanted, self.techniques, samples, progress)
        return replace(self, graph=graph, layers=layers, observed=observed)

    def assign(self, mix: Mix) -> Assignments:
        searched = {key: Choice(precision, "the automatic search") for key, precision in mix.items()}
        return assign_kernels(self.layers, {**self.decisions, **searched}, self.observed.inputs.statistics)

    def build(self, mix: Mix, progress: Progress = silent) -> fx.Graph:
        writer = Writer(self.layers, self.assign(mix), self.observed, self.techniques)
        for node in self.graph.find_nodes(op="placeholder"):
            writer.take_input(node)
        writer.write((node for node in self.graph.nodes if node.op != "output"), progress)
        return writer.finish(self.graph.output_node().args[0])

    def build_alone(self, layer: Layer, assignments: Assignments) -> fx.Graph:
        """One layer with weights, from its input to its output."""
        writer = Writer([layer], assignments, self.observed, self.techniques)
        writer.take_input(layer.inputs[0])
        writer.write([*layer.head.all_input_nodes, *layer.nodes])
        return writer.finish([layer.output])
