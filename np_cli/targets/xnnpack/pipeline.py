"""From a program folder to a proven .pte, in float or quantized."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import fx

from np_cli.data.random_inputs import card_inputs, random_samples
from np_cli.data.samples import Samples
from np_cli.formats.precision import Precision
from np_cli.models.program.flat import export_graph
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.cause import likely_cause
from np_cli.quantize.graph.check import OutputChecks
from np_cli.quantize.graph.decide import match_rules
from np_cli.quantize.graph.kernels import Assignments, Kernel
from np_cli.quantize.graph.layer_errors import LayerRow
from np_cli.quantize.graph.listing import ModuleRow
from np_cli.quantize.graph.pipeline import LeftInFloat, idle_rules, left_in_float, require_data
from np_cli.quantize.graph.quantizer import Mix
from np_cli.quantize.graph.sensitivity import Sensitivity, own_precisions, rank_damages
from np_cli.quantize.graph.settings import DamageMetric, QuantizeSettings
from np_cli.quantize.graph.trials import Damage, Trial
from np_cli.search.graph.automatic import (
    AutomaticReport,
    Bench,
    Hands,
    choose_mix,
    precisions_to_try,
    reported_mix,
)
from np_cli.targets.xnnpack.capture import Captured
from np_cli.targets.xnnpack.kernels import PRODUCTS
from np_cli.targets.xnnpack.layer_errors import with_errors
from np_cli.targets.xnnpack.layers import float_modules
from np_cli.targets.xnnpack.listing import module_rows
from np_cli.targets.xnnpack.proof import open_result, prove, prove_float
from np_cli.targets.xnnpack.quantizer import ProgramQuantizer
from np_cli.targets.xnnpack.serialize import Delegation, serialize
from np_cli.targets.xnnpack.trials import measure_damage, measure_time


@dataclass(frozen=True)
class FloatResult:
    export_snr: float  # against the program, in PyTorch
    largest_shapes: dict[str, tuple[int, ...]]
    delegation: Delegation


@dataclass(frozen=True)
class ProgramSummary:
    scheme: str
    calibration_samples: int
    modules: dict[str, int]  # how many run on each kind of kernel
    left_in_float: list[LeftInFloat]
    rules: dict[str, list[str]]  # the modules that each rule matched
    smoothed_inputs: int
    smoothed_outputs: int
    largest_shapes: dict[str, tuple[int, ...]]
    delegation: Delegation
    check: OutputChecks
    automatic: AutomaticReport | None
    layers: list[LayerRow]


@dataclass(frozen=True)
class ProgramResult:
    summary: ProgramSummary
    warnings: list[str]
    ruined: Sequence[str]


def lower_float(folder: Path, destination: Path, progress: Progress = silent) -> FloatResult:
    progress("Lowering to XNNPACK", 0, 0)
    source = Captured.read(folder)
    program = export_graph(source.graph, source.examples, source.bounds)
    content, delegation = serialize(program, source.card.inputs, source.card.outputs)
    progress("Checking the export", 0, 0)
    session = open_result(content)
    other_sizes = random_samples(card_inputs(folder), 1).batches()
    snr = prove_float(source, session, [source.example_batch(), *(other_sizes if source.card.text else ())])
    destination.write_bytes(content)
    return FloatResult(snr, session.largest_shapes, delegation)


def quantize_program(
    folder: Path,
    destination: Path,
    settings: QuantizeSettings,
    samples: Samples,
    progress: Progress = silent,
) -> ProgramResult:
    require_data(settings, samples)
    progress("Reading the model", 0, 0)
    quantizer, rules = _open(folder, settings)
    source, hands = quantizer.source, Hands.of(samples, settings)
    precisions = precisions_to_try(settings) if settings.automatic else []
    if static := next((precision for precision in precisions if precision and precision.is_static), None):
        quantizer = quantizer.joining_at(static)
    if not samples.is_random:
        quantizer = quantizer.calibrated(list(map(quantizer.uniform, precisions)) or [{}], hands.fitting, progress)

    @lru_cache(maxsize=1)  # a budget's confirmation has usually built the result already
    def lowered(mix: tuple[tuple[str, Precision | None], ...]) -> tuple[fx.Graph, bytes, Delegation]:
        graph = quantizer.build(dict(mix), progress)
        progress("Lowering to XNNPACK", 0, 0)
        program = export_graph(graph, source.examples, source.bounds)
        return graph, *serialize(program, source.card.inputs, source.card.outputs)

    mix: Mix = {}
    automatic, warnings = None, list[str]()
    if settings.automatic:
        bench = Bench(
            quantizer.free_layers,
            lambda options, tried_on: measure_damage(quantizer, options, tried_on, progress),
            lambda options, batch: measure_time(quantizer, options, batch, progress),
            source.session,
            lambda mix: source.session(quantizer.build(mix)),
            lambda mix: open_result(lowered(tuple(mix.items()))[1]),
        )
        mix, automatic, warnings = choose_mix(bench, settings, hands, source.card.labels, progress)
    graph, content, delegation = lowered(tuple(mix.items()))
    session, assignments = open_result(content), quantizer.assign(mix)

    def errors_by_layer(tried_on: Samples) -> Mapping[Trial[Any], Damage]:
        return measure_damage(quantizer, own_precisions(quantizer.layers, assignments), tried_on, progress)

    proof, findings = prove(source, source.session(graph), session, samples, progress)
    findings = findings.explained(lambda: likely_cause(samples, errors_by_layer))
    destination.write_bytes(content)

    observed = quantizer.observed
    summary = ProgramSummary(
        settings.scheme,
        len(hands.fitting) if observed.inputs.statistics else 0,
        dict(Counter(assignment.kernel.value for assignment in assignments.values())),
        left_in_float(quantizer.layers, assignments),
        rules,
        len(observed.inputs.balances),
        len(observed.outputs.balances),
        session.largest_shapes,
        delegation,
        proof,
        automatic,
        with_errors(module_rows(quantizer, mix), quantizer, graph, samples, progress),
    )
    own_warnings = [*_kernel_warnings(assignments, delegation), *idle_rules(quantizer, assignments)]
    return ProgramResult(summary, [*findings.warnings, *own_warnings, *warnings], findings.ruined)


def list_modules(folder: Path, settings: QuantizeSettings, automatic: Mapping[str, str] | None) -> list[ModuleRow]:
    """As far as it is known before calibration. `automatic` is what a finished search reported."""
    quantizer = _open(folder, settings)[0]
    mix = {} if automatic is None else reported_mix(quantizer.free_layers, settings, automatic)
    return module_rows(quantizer, mix, search_pending=settings.automatic is not None and automatic is None)


def analyze_sensitivity(
    folder: Path,
    settings: QuantizeSettings,
    samples: Samples,
    metric: DamageMetric,
    num_samples: int,
    progress: Progress = silent,
) -> Sensitivity:
    """At the precisions that the scheme and the manual rules give, emulated in PyTorch."""
    require_data(replace(settings, automatic=None), samples)
    progress("Reading the model", 0, 0)
    quantizer = _open(folder, settings)[0]
    if not samples.is_random:
        quantizer = quantizer.calibrated([{}], samples, progress)
    tried_on, source = samples.take(num_samples), quantizer.source
    damages = measure_damage(quantizer, own_precisions(quantizer.layers, quantizer.assign({})), tried_on, progress)
    return rank_damages(damages, metric, source.session(), source.session(quantizer.build({})), tried_on)


def _open(folder: Path, settings: QuantizeSettings) -> tuple[ProgramQuantizer, dict[str, list[str]]]:
    quantizer = ProgramQuantizer.of(Captured.read(folder), settings)
    return quantizer, match_rules(quantizer.layers, list(float_modules(quantizer.graph, quantizer.layers)), settings)


def _kernel_warnings(assignments: Assignments, delegation: Delegation) -> list[str]:
    if all(each.kernel is Kernel.FLOAT for each in assignments.values()):
        return ["Nothing was quantized, so the model is no smaller or faster. The step's summary gives the reasons."]
    widened = Counter(each.reason for each in assignments.values() if each.reason and each.precision)
    warnings = [f"{count} layers have 8-bit weights, since {reason}." for reason, count in widened.items()]
    if delegation.integer_products < (planned := sum(each.kernel in PRODUCTS for each in assignments.values())):
        ran = delegation.integer_products
        warnings.append(f"XNNPACK runs only {ran} of {planned} layers on integer kernels: expect it to be slow.")
    return warnings
