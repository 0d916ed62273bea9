"""Each module with its precision, and what chose it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from np_cli.models.onnx.layers import Layer
from np_cli.models.onnx.modules import Member, members
from np_cli.quantize.graph.decide import BY_SCHEME, Choice, Unit
from np_cli.quantize.graph.kernels import Assignment, Kernel
from np_cli.quantize.graph.precision import precision_name
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.quantize.graph.settings import KernelSupport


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
    # One with weights has the last word.
    for layer in sorted(quantizer.layers, key=lambda each: each.weight is not None):
        assignment = assignments[layer.key]
        chosen_by = chooser(layer, quantizer.decisions[layer.key], assignment, mix, search_pending=search_pending)
        for (head, *joined), shape in _shapes(layer).items():
            rows[head] = ModuleRow(*head, layer.operator, shape, _label(assignment), chosen_by)
            for member in joined:  # such as a batch norm or a Relu, which run inside the layer's kernel
                rows[member] = ModuleRow(*member, "fused", None, _label(assignment), f"part of module {head.id}")
    return [rows[member] for member in sorted(rows)]


def chooser(layer: Unit, choice: Choice, assignment: Assignment, mix: Mix, *, search_pending: bool) -> str:
    """What gave a layer the precision that it has."""
    if layer.key in mix:
        return "automatic"
    if choice.precision is not None and assignment.reason:
        return assignment.reason
    is_free = layer.weight and choice.chosen_by == BY_SCHEME
    return "scheme, until the search has run" if search_pending and is_free else choice.chosen_by


def float_modules(model: ir.Model, layers: Sequence[Layer]) -> dict[Member, str]:
    """The modules that are always in float, such as norms, with their operators."""
    in_layers = {member for layer in layers for member in layer.members}
    nodes = model.graph.all_nodes()
    return {member: node.op_type for node in nodes for member in members(node) if member not in in_layers}


def _shapes(layer: Layer) -> Mapping[tuple[Member, ...], tuple[int, ...] | None]:
    """The weight's shape, by the modules that share it. Joined layers are listed apart."""
    shape = layer.weight.shape if layer.weight else None
    own = {part.members: (shape[0], part.width) for part in layer.parts if part.members} if shape else {}
    return own or ({layer.members: shape} if layer.members else {})


def _label(assignment: Assignment) -> str:
    if assignment.precision is None:
        return "float"
    weights_only = assignment.kernel in (Kernel.STORED, Kernel.LOOKUP)
    return (
        f"W{assignment.precision.weights.bits}-A16"
        if weights_only
        else precision_name(assignment.precision, KernelSupport())
    )
