"""Each of a program's modules with its precision, and what chose it."""

from np_cli.models.program.flat import constant
from np_cli.quantize.graph.kernels import Kernel
from np_cli.quantize.graph.listing import ModuleRow, chooser
from np_cli.quantize.graph.quantizer import Mix
from np_cli.targets.xnnpack.layers import float_modules
from np_cli.targets.xnnpack.quantizer import ProgramQuantizer


def module_rows(quantizer: ProgramQuantizer, mix: Mix, *, search_pending: bool = False) -> list[ModuleRow]:
    others, assignments = float_modules(quantizer.graph, quantizer.layers), quantizer.assign(mix)
    rows = [ModuleRow(*member, operator, None, "float", "no integer kernel") for member, operator in others.items()]
    for layer in quantizer.layers:
        assignment, choice = assignments[layer.key], quantizer.decisions[layer.key]
        chosen_by = chooser(layer, choice, assignment, mix, search_pending=search_pending)
        label = assignment.precision.scheme.value if assignment.precision else "float"
        if assignment.precision and assignment.kernel is Kernel.LOOKUP:
            label = f"W{assignment.precision.weights.bits}-A16"
        head, *joined = layer.members
        shape = tuple(constant(layer.weight).shape) if layer.weight else None
        rows.append(ModuleRow(*head, layer.operator, shape, label, chosen_by))
        rows += (ModuleRow(*member, "fused", None, label, f"part of module {head.id}") for member in joined)
    return sorted(rows, key=lambda row: row.id)
