"""Each module with its precision, and what chose it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from np_cli.engines.graph.modules import Member, members
from np_cli.engines.graph.quantize.decide import BY_SCHEME
from np_cli.engines.graph.quantize.kernels import Assignment, Kernel
from np_cli.engines.graph.quantize.layers import Layer
from np_cli.engines.graph.quantize.quantizer import Mix, Quantizer


@dataclass(frozen=True)
class ModuleRow:
    id: int
    name: str
    operator: str
    shape: tuple[int, ...] | None  # of its weight
    precision: str
    chosen_by: str


def module_rows(quantizer: Quantizer, mix: Mix, *, search_pending: bool) -> list[ModuleRow]:
    others, assignments = float_modules(quantizer.model, quantizer.layers), quantizer.assign(mix)
    rows = {
        member: ModuleRow(*member, operator, None, "float", "no integer kernel") for member, operator in others.items()
    }
    for layer in sorted(
        quantizer.layers, key=lambda each: each.weight is not None
    ):  # one with weights has the last word
        assignment, choice = assignments[layer.key], quantizer.decisions[layer.key]
        chosen_by = choice.chosen_by
        if layer.key in mix:
            chosen_by = "automatic"
        elif choice.precision is not None and assignment.reason:
            chosen_by = assignment.reason
        elif search_pending and layer.weight and chosen_by == BY_SCHEME:
            chosen_by = "scheme, until the search has run"
        for member, shape in _shapes(layer).items():
            rows[member] = ModuleRow(*member, layer.operator, shape, _label(assignment), chosen_by)
    return [rows[member] for member in sorted(rows)]


def float_modules(model: ir.Model, layers: Sequence[Layer]) -> dict[Member, str]:
    """The modules that are always in float, such as norms, with their operators."""
    in_layers = {member for layer in layers for member in layer.members}
    nodes = model.graph.all_nodes()
    return {member: node.op_type for node in nodes for member in members(node) if member not in in_layers}


def _shapes(layer: Layer) -> Mapping[Member, tuple[int, ...] | None]:
    shape = layer.weight.shape if layer.weight else None
    own = {member: (shape[0], part.width) for part in layer.parts for member in part.members} if shape else {}
    return {member: own.get(member, shape) for member in layer.members}


def _label(assignment: Assignment) -> str:
    if assignment.precision is None:
        return "float"
    weights_only = assignment.kernel in (Kernel.STORED, Kernel.LOOKUP)
    return f"W{assignment.precision.scheme.bits}-A16" if weights_only else str(assignment.precision)
