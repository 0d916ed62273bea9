"""Each module with its precision and what chose it, and the modules that stay in float."""

from collections import Counter, defaultdict

from np_cli.models.layers import AnyLayer, Layer, Member
from np_cli.models.onnx.layers import ALREADY_QUANTIZED
from np_cli.models.operators import Operator
from np_cli.quantize.graph.decide import BY_SCHEME, Decision
from np_cli.quantize.graph.kernels import WEIGHTS_ONLY, Assignment, Assignments
from np_cli.quantize.graph.precision import precision_name
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.summaries.graph_quantize import Kernel, LeftInFloat, ModuleRow


def module_rows(quantizer: Quantizer[AnyLayer], mix: Mix, *, search_pending: bool = False) -> list[ModuleRow]:
    assignments = quantizer.assign(mix)
    rows: dict[Member, ModuleRow] = {
        member: ModuleRow(*member, operator, None, "float", "no integer kernel")
        for member, operator in quantizer.float_modules.items()
    }
    for layer in sorted(quantizer.layers, key=lambda each: each.has_weight):  # a layer with weights has the last word
        assignment = assignments[layer.key]
        precision = precision_name(assignment.precision, quantizer.settings.kernels)
        if assignment.precision and assignment.kernel in WEIGHTS_ONLY:
            precision = f"W{assignment.precision.weights.bits}-A16"
        chosen_by = _chooser(layer, quantizer.decisions[layer.key], assignment, search_pending=search_pending)
        for (head, *fused), shape in layer.listed_modules.items():
            rows[head] = ModuleRow(
                *head, layer.operator, shape, precision, "automatic" if layer.key in mix else chosen_by
            )
            for member in fused:  # such as a batch norm or a Relu, which run inside the layer's kernel
                rows[member] = ModuleRow(*member, "fused", None, precision, f"part of module {head.id}")
    for member, kept in quantizer.kept.items():
        rows[member] = ModuleRow(*member, kept.operator, kept.shape, kept.scheme, ALREADY_QUANTIZED)
    return [rows[member] for member in sorted(rows)]


def kernel_counts(quantizer: Quantizer[AnyLayer], assignments: Assignments) -> dict[str, int]:
    counts = Counter(assignment.kernel.value for assignment in assignments.values())
    counts -= Counter({Kernel.FLOAT.value: len(quantizer.kept)})
    return dict(counts + Counter(f"kept as {module.scheme}" for module in quantizer.kept.values()))


def left_in_float(quantizer: Quantizer[AnyLayer], assignments: Assignments) -> list[LeftInFloat]:
    kept = {member.name for member in quantizer.kept}
    groups: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for layer in quantizer.layers:
        assignment = assignments[layer.key]
        if assignment.reason and assignment.kernel in (Kernel.FLOAT, Kernel.WEIGHT_ONLY) and layer.name not in kept:
            groups[assignment.reason, _state_of_weights(layer, assignment)][layer.name] = None
    return [LeftInFloat(reason, weights, list(names)) for (reason, weights), names in groups.items()]


def _state_of_weights(layer: Layer, assignment: Assignment) -> str:
    if assignment.kernel is Kernel.WEIGHT_ONLY:
        return "integer"
    return "unchanged" if layer.has_weight or layer.operator in (Operator.LINEAR, Operator.CONV) else "none"


def _chooser(layer: Layer, decision: Decision, assignment: Assignment, *, search_pending: bool) -> str:
    """What gave a layer the precision that it has."""
    if decision.precision is not None and assignment.reason:
        return assignment.reason
    is_free = layer.has_weight and decision.chosen_by == BY_SCHEME
    return "scheme, until the search has run" if search_pending and is_free else decision.chosen_by
