"""Quantizing a graph, from file to proven file."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from np_cli.data.samples import Batch, Samples
from np_cli.errors import InputError
from np_cli.formats.schemes import ActivationMode
from np_cli.machine.instruction_set import InstructionSet, this_instruction_set
from np_cli.measure.ruin import Findings
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.onnx.layers import Layer
from np_cli.models.operators import Operator
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.cause import likely_cause
from np_cli.quantize.graph.check import CONVOLUTION_KERNELS, PRODUCT_KERNELS, Proof, prove
from np_cli.quantize.graph.decide import BY_SCHEME, Decided, Unit, match_rules
from np_cli.quantize.graph.kernels import ONE_INPUT_RANGE, Assignment, Assignments, Kernel
from np_cli.quantize.graph.layer_errors import with_errors
from np_cli.quantize.graph.listing import ModuleRow, float_modules, module_rows
from np_cli.quantize.graph.precision import needs_calibration
from np_cli.quantize.graph.quantizer import Quantizer
from np_cli.quantize.graph.sensitivity import Sensitivity, own_precisions, rank_modules
from np_cli.quantize.graph.settings import AutomaticSettings, DamageMetric, QuantizeSettings, RuleKind
from np_cli.quantize.graph.trials import Damage, Trial, measure_damage
from np_cli.search.graph.automatic import (
    AutomaticReport,
    reported_mix,
    search_mix,
)
from np_cli.targets.onnxruntime.prepare import prepare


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
    automatic: AutomaticReport | None
    layers: Sequence[ModuleRow] = ()


@dataclass(frozen=True)
class QuantizeResult:
    summary: QuantizeSummary
    warnings: list[str]
    ruined: Sequence[str] = ()


def quantize_graph(
    source: Path,
    destination: Path,
    settings: QuantizeSettings,
    samples: Samples,
    device: str = "cpu",
    progress: Progress = silent,
    label_names: Sequence[str] = (),
    timed_on: Batch | None = None,
    trace_errors: bool = False,
) -> QuantizeResult:
    """A budget's search times modules on `timed_on`, and by default on a sample.
    `trace_errors` gives each of the summary's layers its error, which takes loading both models once more."""
    require_data(settings, samples)
    progress("Reading the model", 0, 0)
    quantizer, rules, source_opset = _open(source, settings)
    found, mix, fitted_on = None, {}, len(samples)
    if settings.automatic is not None:
        found = search_mix(source, quantizer, settings, samples, label_names, device, progress, timed_on)
        quantizer, mix, fitted_on = found.quantizer, dict(found.mix), found.calibration_samples
    elif not samples.is_random:
        quantizer = quantizer.calibrated([mix], samples, device, progress)
    assignments, lowered = quantizer.assign(mix), quantizer.build(mix, progress=progress)
    save_graph(lowered, destination)

    def errors_by_layer(tried_on: Samples) -> Mapping[Trial[Layer], Damage]:
        return measure_damage(quantizer, own_precisions(quantizer.layers, assignments), tried_on, device, progress)

    proof, findings = prove(source, destination, samples, device, progress)
    instruction_set = settings.quantized_for
    if this_instruction_set().saturates and not instruction_set.saturates:
        overflow = (
            f"These weights are for {instruction_set}. This machine's kernels overflow on them, "
            "so the model measures as less accurate here than it is there."
        )
        findings = Findings(warnings=[*findings.ruined, *findings.warnings, overflow])
    findings = findings.explained(lambda: likely_cause(samples, errors_by_layer))
    warnings = [*findings.warnings, *_speed_warnings(quantizer.layers, assignments, proof, quantizer.model.graph)]
    warnings += idle_rules(quantizer, assignments)
    warnings += found.warnings if found else []
    if lowered.opset_imports.get("") != source_opset:
        warnings.append(f"The opset was raised from {source_opset} to {lowered.opset_imports['']}, for these weights.")
    rows: Sequence[ModuleRow] = module_rows(quantizer, mix, search_pending=False)
    if trace_errors:
        rows = with_errors(rows, quantizer, lowered, samples, device, progress)
    balances = quantizer.calibration.balances.values()
    summary = QuantizeSummary(
        settings.scheme,
        instruction_set,
        fitted_on if quantizer.calibration.statistics else 0,
        dict(Counter(assignment.kernel.value for assignment in assignments.values())),
        left_in_float(quantizer.layers, assignments),
        rules,
        sum(balance.factors is not None for balance in balances),
        sum(balance.outliers.size for balance in balances),
        proof,
        found.report if found else None,
        rows,
    )
    return QuantizeResult(summary, warnings, findings.ruined)


def list_modules(
    source: Path, settings: QuantizeSettings, automatic: Mapping[str, str] | None = None
) -> list[ModuleRow]:
    """As far as it is known before calibration, which may yet leave some modules in float.
    `automatic` is what a finished search reported."""
    quantizer = _open(source, settings)[0]
    mix = {} if automatic is None else reported_mix(quantizer.free_layers, settings, automatic)
    return module_rows(quantizer, mix, search_pending=settings.automatic is not None and automatic is None)


def check_names(source: Path, settings: QuantizeSettings) -> None:
    """Finds the names and ids that no module has."""
    _open(source, names_alone(settings))


def names_alone(settings: QuantizeSettings) -> QuantizeSettings:
    """What can be checked before the earlier steps have run, which may change what a module is, and so can be."""
    rules = [replace(rule, override=None) for rule in settings.rules if rule.kind is not RuleKind.BY_OPERATOR]
    return replace(settings, rules=tuple(rules), automatic=None)


def analyze_sensitivity(
    source: Path,
    settings: QuantizeSettings,
    samples: Samples,
    metric: DamageMetric = DamageMetric.SNR,
    num_samples: int = AutomaticSettings.num_samples,
    device: str = "cpu",
    progress: Progress = silent,
) -> Sensitivity:
    """At the precisions that the scheme and the manual rules give."""
    require_data(replace(settings, automatic=None), samples)
    progress("Reading the model", 0, 0)
    quantizer = _open(source, settings)[0]
    if not samples.is_random:
        quantizer = quantizer.calibrated([{}], samples, device, progress)
    return rank_modules(quantizer, samples.take(num_samples), metric, device, progress)


def require_data(settings: QuantizeSettings, samples: Samples) -> None:
    if samples.is_random and needs_calibration(settings):
        needy = "Automatic mixed precision" if settings.automatic else settings.scheme
        fix = "Give the project a `calibration` set, or use `scheme: W8-A8_dynamic` alone, which needs none."
        raise InputError(f"{needy} needs real samples, and there are none.", fix)


def _open(source: Path, settings: QuantizeSettings) -> tuple[Quantizer, dict[str, list[str]], int | None]:
    """The prepared model, the modules that each rule matched, and the file's opset."""
    model = load_graph(source)
    opset = model.opset_imports.get("")
    quantizer = Quantizer.of(prepare(model, settings), settings)
    others = list(float_modules(quantizer.model, quantizer.layers))
    return quantizer, match_rules(quantizer.layers, others, settings), opset


def left_in_float(layers: Sequence[Unit], assignments: Assignments) -> list[LeftInFloat]:
    groups: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for layer in layers:
        assignment = assignments[layer.key]
        if assignment.reason and assignment.kernel in (Kernel.FLOAT, Kernel.STORED):
            weighted = layer.weight is not None or layer.operator in (Operator.LINEAR, Operator.CONV)
            weights = "integer" if assignment.kernel is Kernel.STORED else "unchanged" if weighted else "none"
            groups[assignment.reason, weights][layer.name] = None
    return [LeftInFloat(*key, list(names)) for key, names in groups.items()]


def idle_rules(quantizer: Decided, assignments: Assignments) -> list[str]:
    """For each override whose modules all stayed in float."""
    chosen: defaultdict[str, list[Assignment]] = defaultdict(list)
    for key, choice in quantizer.decisions.items():
        if choice.precision is not None and choice.chosen_by != BY_SCHEME:
            chosen[choice.chosen_by].append(assignments[key])
    return [
        f"The override under `{rule}` has no effect, as its modules stay in float: {assigned[0].reason}."
        for rule, assigned in chosen.items()
        if all(each.kernel is Kernel.FLOAT for each in assigned)
    ]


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
        and each.precision.activation_mode is not ActivationMode.FLOAT
    )
    for reason, count in stored.items():
        warnings.append(f"{count} of {len(weighted)} layers are smaller but still compute in float: {reason}.")
    planned = Counter(assignments[layer.key].kernel for layer in weighted if layer.head.graph is graph)
    products = sum(planned[kernel] for kernel in (*ONE_INPUT_RANGE, Kernel.TOKEN_PRODUCT, Kernel.BLOCK_PRODUCT))
    for kind, expected, names in (
        ("linear layers", products, PRODUCT_KERNELS),
        ("convolutions", planned[Kernel.INTEGER_CONVOLUTION], CONVOLUTION_KERNELS),
    ):
        if proof.lists_kernels and (ran := sum(proof.integer_kernels.get(name, 0) for name in names)) < expected:
            warnings.append(
                f"The runtime runs only {ran} of {expected} {kind} on integer kernels: expect it to be slow."
            )
    return warnings
