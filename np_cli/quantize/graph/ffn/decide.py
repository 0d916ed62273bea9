"""The precision of each FFN, and the rounding of each edge."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from np_cli.errors import SettingError
from np_cli.formats.ranges import STEPS, Range
from np_cli.models.onnx.modules import members
from np_cli.quantize.graph.decide import RuleMatcher, describe_rule
from np_cli.quantize.graph.ffn.layers import Linear, MatMuls
from np_cli.quantize.graph.ffn.listing import filter_layers, matching
from np_cli.quantize.graph.ffn.measure import ActivationRange
from np_cli.quantize.graph.ffn.pairs import BFLOAT16, FLOAT, Rounding, input_rounding
from np_cli.quantize.graph.ffn.parameters import parameter
from np_cli.quantize.graph.ffn.settings import FfnPrecision, FfnSettings, Residual
from np_cli.quantize.graph.ffn.stream import ResidualAdd
from np_cli.quantize.graph.ffn.wiring import TRANSPARENT, Edge, source, upstream
from np_cli.quantize.graph.settings import Rule, RuleKind

# The coarsest INT8 step that `auto` accepts, as a share of a typical value. Errors in the stream add up over
# every later layer; those on the way into a norm reach one.
CARRYING_STEP = 1 / 4
NORMALIZING_STEP = 1 / 2
# With nothing measured, the stream's narrowest tensor is taken to be bell-shaped, and typical values at most 1.
_RANGE_OVER_TYPICAL = 16
_WIDE = {FfnPrecision.BF16: BFLOAT16, FfnPrecision.FP32: FLOAT}


def choose_layers(
    layers: Sequence[Linear], settings: FfnSettings
) -> tuple[dict[Linear, FfnPrecision], dict[str, list[str]]]:
    """The FFNs to convert, and those that each rule matched. A rule also reaches FFNs that the filter leaves out."""
    ffns = [layer for layer in layers if layer.bias]
    chosen = dict.fromkeys(filter_layers(ffns, settings.layer_filter, "FFN"), settings.precision)
    matcher, matched = RuleMatcher(member for layer in ffns for member in members(layer.head)), {}
    for each in sorted(settings.rules, key=lambda each: list(RuleKind).index(each.kind)):
        rule = Rule(each.kind, each.pattern, None)
        reached = [layer for layer in ffns if matcher.matches(rule, None, members(layer.head))]
        if not reached:
            error = matcher.unmatched(rule)
            fix = str(error.fix).replace("np modules ls", "np ffn list")
            raise SettingError(f"`{rule.pattern}` under {rule.kind} matches no FFN.", fix, key=error.key)
        chosen |= dict.fromkeys(reached, each.precision)
        matched[describe_rule(rule)] = [layer.name for layer in reached]
    return chosen, matched


def choose_joins(joins: Sequence[ResidualAdd], settings: FfnSettings) -> list[ResidualAdd]:
    return matching({join: join.node for join in joins}, settings.residual_filter, "residual_filter", "residual Add")


@dataclass(frozen=True)
class EdgePlan:
    """`precisions` and `joins` hold only what computes in float32 in the main graph, where activations can be seen."""

    matmuls: MatMuls
    precisions: Mapping[Linear, FfnPrecision]
    joins: Sequence[ResidualAdd]
    named: Sequence[ResidualAdd]  # those that `residual` applies to
    residual: Residual

    def to_measure(self) -> list[ir.Value]:
        edges = [layer.input for layer, precision in self.precisions.items() if precision is FfnPrecision.INT8]
        edges += [edge for join in self.joins for edge in (*join.carrying, *join.normalizing)]
        return list(dict.fromkeys(input_rounding(edge.value).source for edge in edges))

    def decide(self, spreads: Mapping[ir.Value, ActivationRange], *, calibrating: bool) -> dict[Edge, Rounding]:
        """Edges that are left out stay as they are."""
        edges: dict[Edge, Rounding] = {}
        for join in self.joins:
            edges |= self._stream(join, spreads)
        if self.residual is Residual.AUTO and self.named:
            edges |= {edge: FLOAT for edge in self._scores() if _present(edge).is_8_bit}
        for layer, precision in self.precisions.items():
            if precision is FfnPrecision.INT8:
                if spread := spreads.get(input_rounding(layer.input.value).source):
                    edges[layer.input] = Rounding.covering("int8", spread.for_int8)
                continue
            if calibrating or _present(layer.input) != FLOAT:
                edges[layer.input] = _WIDE[precision]
            if layer.into_bias and _present(layer.into_bias) != FLOAT:
                edges[layer.into_bias] = _WIDE[precision]
        return edges

    def _stream(self, join: ResidualAdd, spreads: Mapping[ir.Value, ActivationRange]) -> dict[Edge, Rounding]:
        written = {self.precisions[layer] for layer in join.layers if layer in self.precisions}
        mode = self.residual if join in self.named else Residual.KEEP
        stays_integer = any(
            self.precisions.get(layer, layer.weight.parameter.precision) == FfnPrecision.INT8 for layer in join.layers
        )
        typical = spreads[join.output].typical if join.output in spreads else self._estimated_typical(join)
        edges = {}
        for edge in (*join.carrying, *join.normalizing):
            carries, spread = edge in join.carrying, spreads.get(input_rounding(edge.value).source)
            rounding = _present(edge)
            if spread and FfnPrecision.INT8 in written:
                rounding = Rounding.covering("int8", spread.for_int8)
            if mode is Residual.AUTO and written and not stays_integer and rounding != FLOAT:
                rounding = BFLOAT16 if FfnPrecision.BF16 in written else FLOAT
            elif mode is Residual.AUTO and _too_coarse(rounding, spread, typical, carries=carries):
                rounding = BFLOAT16
            elif carries and mode not in (Residual.AUTO, Residual.KEEP):
                rounding = _forced(mode, edge, spread, join)
            if mode is not Residual.KEEP or rounding != _present(edge):
                edges[edge] = rounding
        if mode is Residual.AUTO:  # an outlier comes in as an update, so another tool's pairs there are as coarse
            for edge in (*_edges_into(join.update, self._ends), *(() if join.first else join.skip)):
                if _too_coarse(_present(edge), None, typical, carries=True):
                    edges[edge] = BFLOAT16
        return edges

    def _estimated_typical(self, join: ResidualAdd) -> float:
        stream = [each for each in self.joins if (each.first or each) is (join.first or join)]
        widths = [span.width for each in stream if (span := recorded_range(each))]
        return min([1.0, *(width / _RANGE_OVER_TYPICAL for width in widths)])

    def _scores(self) -> list[Edge]:
        """The edges from the matmul of queries and keys, through the mask and Softmax, to that with the values."""
        mixing = {node.outputs[0] for node in self.matmuls.at_run_time}
        ends = mixing | self._ends
        paths = [_edges_into(Edge(node, 0), ends) for node in self.matmuls.at_run_time]
        return [edge for path in paths if any(source(each.value) in mixing for each in path) for edge in path]

    @cached_property
    def _ends(self) -> set[ir.Value]:
        return {layer.head.outputs[0] for layer in self.matmuls.layers} | {join.output for join in self.joins}


def recorded_range(join: ResidualAdd) -> Range | None:
    """The range of an Add's output, from the scale of any pair that reads it."""
    roundings = [input_rounding(edge.value) for edge in (*join.normalizing, *join.carrying)]
    return next((each.rounding.range for each in roundings if each.rounding.range), None)


def _too_coarse(rounding: Rounding, spread: ActivationRange | None, typical: float, *, carries: bool) -> bool:
    """`typical` stands in where the tensor itself was not measured."""
    if not rounding.is_8_bit or rounding.range is None:
        return False
    span, typical = (spread.extremes, spread.typical) if spread else (rounding.range, typical)
    return span.with_zero().width / STEPS > typical * (CARRYING_STEP if carries else NORMALIZING_STEP)


def _forced(mode: Residual, edge: Edge, spread: ActivationRange | None, join: ResidualAdd) -> Rounding:
    if mode is not Residual.INT16:
        return _WIDE[FfnPrecision(mode.value)]
    if spread is None and _present(edge).name == "int16":
        return _present(edge)
    now = input_rounding(edge.value)
    siblings = [
        input_rounding(each.value) for each in (edge, *join.normalizing, *(layer.input for layer in join.layers))
    ]
    recorded = next(
        (each.rounding.range for each in siblings if each.source is now.source and each.rounding.range), None
    )
    if (span := spread.extremes if spread else recorded) is None:
        problem = f"INT16 needs the range of {join.name}, which the model does not record."
        raise SettingError(problem, "Give calibration data, or choose bf16, which needs none.", key=("residual",))
    return Rounding.covering("int16", span)


def _edges_into(last: Edge, ends: Set[ir.Value]) -> list[Edge]:
    """An edge and those that lead to it from the nearest of `ends`. Constants are left out."""
    nodes = [value.producer() for value in upstream(last.value, ends.__contains__) if value not in ends]
    inside = [node for node in nodes if node is not None and node.op_type not in TRANSPARENT]
    return [
        last,
        *(Edge(node, at) for node in inside for at, each in enumerate(node.inputs) if each and not parameter(each)),
    ]


def _present(edge: Edge) -> Rounding:
    return input_rounding(edge.value).rounding
