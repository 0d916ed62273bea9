"""Quantizing a graph, from file to proven file."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from np_cli.data.samples import Samples
from np_cli.engines.graph.files import load_graph, save_graph
from np_cli.engines.graph.modules import Member, members
from np_cli.engines.graph.quantize.calibrate import Calibration, calibrate
from np_cli.engines.graph.quantize.decide import decide, match_rules
from np_cli.engines.graph.quantize.kernels import ONE_INPUT_RANGE, Assignment, Assignments, Kernel, assign_kernels
from np_cli.engines.graph.quantize.layers import Layer, find_layers
from np_cli.engines.graph.quantize.lower import lower
from np_cli.engines.graph.quantize.lower_weights import Target
from np_cli.engines.graph.quantize.precision import needs_calibration
from np_cli.engines.graph.quantize.prepare import prepare
from np_cli.engines.graph.quantize.proof import CONVOLUTION_KERNELS, PRODUCT_KERNELS, Proof, prove
from np_cli.engines.graph.quantize.settings import Operator, QuantizeSettings
from np_cli.errors import InputError
from np_cli.numerics.schemes import ActivationMode
from np_cli.progress import Progress, silent
from np_cli.runtimes.instruction_set import InstructionSet, this_instruction_set


@dataclass(frozen=True)
class LeftInFloat:
    reason: str
    weights: str  # "unchanged", "integer" where only the arithmetic is in float, or "none"
    modules: list[str]


@dataclass(frozen=True)
class QuantizeSummary:
    scheme: str
    instruction_set: InstructionSet
    calibration_samples: int
    modules: dict[str, int]  # how many run on each kind of kernel
    left_in_float: list[LeftInFloat]
    rules: dict[str, list[str]]  # the modules that each rule matched
    smoothed_inputs: int
    outlier_channels: int
    check: Proof


@dataclass(frozen=True)
class QuantizeResult:
    summary: QuantizeSummary
    warnings: list[str]


@dataclass(frozen=True)
class ModuleRow:
    id: int
    name: str
    operator: str
    shape: tuple[int, ...] | None  # of its weight
    precision: str
    chosen_by: str


def quantize_graph(
    source: Path,
    destination: Path,
    settings: QuantizeSettings,
    samples: Samples,
    device: str = "cpu",
    progress: Progress = silent,
) -> QuantizeResult:
    if samples.is_random and needs_calibration(settings):
        fix = "Give the project a `calibration` set, or use `scheme: W8-A8_dynamic`, which needs none."
        raise InputError(f"{settings.scheme} fixes its ranges on real samples, and there are none.", fix)
    progress("Reading the model", 0, 0)
    model = load_graph(source)
    source_opset = model.opset_imports.get("")
    model = prepare(model, settings)
    layers = find_layers(model)
    rules = match_rules(layers, list(_other_modules(model, layers)), settings)
    decisions = decide(layers, settings)

    assignments = assign_kernels(model.graph, layers, decisions, {}, portable=settings.portable)
    calibration = Calibration()
    if not samples.is_random:
        calibration = calibrate(model, layers, assignments, settings.techniques, samples, device, progress)
        assignments = assign_kernels(model.graph, layers, decisions, calibration.statistics, portable=settings.portable)
    instruction_set = settings.instruction_set or this_instruction_set()
    target = Target(instruction_set.saturates, settings.portable, settings.techniques)
    lowered = lower(model, assignments, calibration, target, progress)
    save_graph(lowered, destination)

    proof, warnings = prove(source, destination, samples, device, progress)
    warnings += _speed_warnings(layers, assignments, proof, model.graph)
    if lowered.opset_imports.get("") != source_opset:
        warnings.append(f"The opset was raised from {source_opset} to {lowered.opset_imports['']}, for these weights.")
    if this_instruction_set().saturates and not instruction_set.saturates:
        warnings.append(
            f"These weights are for {instruction_set}. This machine's kernels overflow on them, "
            "so the model measures as less accurate here than it is there."
        )
    summary = QuantizeSummary(
        settings.scheme,
        instruction_set,
        len(samples) if calibration.statistics else 0,
        dict(Counter(assignment.kernel.value for assignment in assignments.values())),
        _left_in_float(layers, assignments),
        rules,
        sum(balance.factors is not None for balance in calibration.balances.values()),
        sum(balance.outliers.size for balance in calibration.balances.values()),
        proof,
    )
    return QuantizeResult(summary, warnings)


def list_modules(source: Path, settings: QuantizeSettings) -> list[ModuleRow]:
    """Each module's precision as far as it is known before calibration, which may yet leave some in float."""
    model = prepare(load_graph(source), settings)
    layers = find_layers(model)
    others = _other_modules(model, layers)
    match_rules(layers, list(others), settings)
    decisions = decide(layers, settings)
    assignments = assign_kernels(model.graph, layers, decisions, {}, portable=settings.portable)
    rows = {
        member: ModuleRow(*member, operator, None, "float", "no integer kernel") for member, operator in others.items()
    }
    for layer in sorted(layers, key=lambda layer: layer.weight is not None):  # of a fused module, its weighted layer
        assignment, shape = assignments[layer.key], layer.weight.shape if layer.weight else None
        chosen_by = decisions[layer.key].chosen_by
        if decisions[layer.key].precision is not None and assignment.reason:
            chosen_by = assignment.reason
        for member in layer.members:
            rows[member] = ModuleRow(*member, layer.operator, shape, _precision_label(assignment), chosen_by)
    return [rows[member] for member in sorted(rows)]


def _precision_label(assignment: Assignment) -> str:
    if assignment.precision is None:
        return "float"
    scheme = assignment.precision.scheme
    return f"W{scheme.bits}-A16" if assignment.kernel in (Kernel.STORED, Kernel.LOOKUP) else scheme.value


def _other_modules(model: ir.Model, layers: Sequence[Layer]) -> dict[Member, str]:
    """The modules that are always in float, with their operators."""
    in_layers = {member for layer in layers for member in layer.members}
    return {
        member: node.op_type for node in model.graph.all_nodes() for member in members(node) if member not in in_layers
    }


def _left_in_float(layers: Sequence[Layer], assignments: Assignments) -> list[LeftInFloat]:
    groups: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for layer in layers:
        assignment = assignments[layer.key]
        if assignment.reason and assignment.kernel in (Kernel.FLOAT, Kernel.STORED):
            weighted = layer.weight is not None or layer.operator in (Operator.LINEAR, Operator.CONV)
            weights = "integer" if assignment.kernel is Kernel.STORED else "unchanged" if weighted else "none"
            groups[assignment.reason, weights][layer.name] = None
    return [LeftInFloat(*key, list(names)) for key, names in groups.items()]


def _speed_warnings(layers: Sequence[Layer], assignments: Assignments, proof: Proof, graph: ir.Graph) -> list[str]:
    weighted = [layer for layer in layers if layer.weight is not None]
    if all(assignments[layer.key].kernel is Kernel.FLOAT for layer in weighted):
        return ["Nothing was quantized, so the model is no smaller or faster. The step's summary gives the reasons."]
    warnings = []
    stored = Counter(
        each.reason
        for each in assignments.values()
        if each.kernel is Kernel.STORED
        and each.precision
        and each.precision.scheme.activations is not ActivationMode.FLOAT
    )
    for reason, count in stored.items():
        warnings.append(f"{count} of {len(weighted)} layers are smaller but still compute in float: {reason}.")
    planned = Counter(assignments[layer.key].kernel for layer in weighted if layer.head.graph is graph)
    products = sum(planned[kernel] for kernel in (*ONE_INPUT_RANGE, Kernel.TOKEN_PRODUCT, Kernel.BLOCK_PRODUCT))
    for kind, expected, names in (
        ("linear layers", products, PRODUCT_KERNELS),
        ("convolutions", planned[Kernel.INTEGER_CONVOLUTION], CONVOLUTION_KERNELS),
    ):
        if (ran := sum(proof.integer_kernels.get(name, 0) for name in names)) < expected:
            warnings.append(
                f"The runtime runs only {ran} of {expected} {kind} on integer kernels: expect it to be slow."
            )
    return warnings
