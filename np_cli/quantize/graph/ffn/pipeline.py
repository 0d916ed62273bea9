"""Quantizing a model's FFNs, from file to checked file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.formats.ranges import Range
from np_cli.machine.instruction_set import DEFAULT_INSTRUCTION_SET
from np_cli.models.onnx.files import load_graph, save_graph, weight_bytes
from np_cli.models.onnx.splice import Splicer
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.ffn.check import check_result
from np_cli.quantize.graph.ffn.decide import EdgePlan, choose_joins, choose_layers, recorded_range
from np_cli.quantize.graph.ffn.destination import Output, check_destination, needs_external_data
from np_cli.quantize.graph.ffn.layers import Linear, MatMuls, find_matmuls
from np_cli.quantize.graph.ffn.measure import ActivationRange, measure, unrounded
from np_cli.quantize.graph.ffn.pairs import choose_domains, input_rounding, set_rounding
from np_cli.quantize.graph.ffn.parameters import type_name
from np_cli.quantize.graph.ffn.scaffolding import expose_outputs, remove_idle, restore_clamps
from np_cli.quantize.graph.ffn.settings import FfnPrecision, FfnSettings, Residual
from np_cli.quantize.graph.ffn.stream import ResidualAdd, find_joins
from np_cli.quantize.graph.ffn.summary import FfnResult
from np_cli.quantize.graph.ffn.weights import convert_weights, growth
from np_cli.quantize.graph.ffn.wiring import Edge
from np_cli.quantize.graph.qdq import modernize
from np_cli.summaries.ffn_quantize import FfnSummary, ResidualRow


def quantize_ffns(
    source: Path,
    destination: Path,
    settings: FfnSettings,
    samples: Samples | None = None,
    device: str = "cpu",
    progress: Progress = silent,
) -> FfnResult:
    """`samples` are real ones. Without them, no activation gets a new range."""
    if settings.activations and samples is None:
        fix = "Give the project a `calibration` set, or write `activations: false`."
        raise SettingError("Activations are quantized on real samples, and there are none.", fix, key=("activations",))
    calibration = None if settings.activations is False else samples
    progress("Reading the model", 0, 0)
    model = load_graph(source)
    check_destination(source, destination)
    source_opset, model = model.opset_imports.get(""), modernize(model)
    splicer = Splicer(model)
    scaffolding = expose_outputs(model, splicer)
    matmuls = find_matmuls(model)
    chosen, rules = choose_layers(matmuls.layers, settings)
    precisions = {layer: precision for layer, precision in chosen.items() if not _is_replaceable(layer)}
    plan = _plan_edges(model, matmuls, precisions, settings)
    size = weight_bytes(model) + sum(growth(*each) for each in precisions.items())
    needs_external_data(settings.external_data, size)  # refuses `off` before any work

    scaffolding += restore_clamps(model, splicer)
    # A model that needs repair is no standard to hold the result to.
    reference = unrounded(model) if any(recorded_range(join) for join in plan.joins) else None
    instruction_set = settings.instruction_set or DEFAULT_INSTRUCTION_SET
    with_integers = {
        layer
        for layer in precisions
        if (calibration and layer in plan.precisions) or input_rounding(layer.input.value).rounding.is_8_bit
    }
    converted = convert_weights(splicer, precisions, with_integers if instruction_set.saturates else set(), progress)
    # Measured on the converted weights, so that a second run sees what the first saw.
    spreads = measure(model, plan.to_measure(), calibration, device, progress) if calibration else {}
    residuals = _convert_edges(splicer, plan, spreads, calibrating=calibration is not None)
    inputs = Counter(map(_input_precision, precisions))
    warnings = _warnings(matmuls, chosen, precisions, plan, settings, calibrating=calibration is not None)
    _tidy(model, scaffolding)
    size = max(size, weight_bytes(model))  # a weight with other readers is now there twice
    external_data = needs_external_data(settings.external_data, size)
    if model.opset_imports.get("") != source_opset:
        warnings.append(f"The opset was raised from {source_opset} to {model.opset_imports['']}, for these precisions.")

    with Output(destination, source, force=True).staged() as path:
        progress("Writing the model", 0, 0)
        save_graph(model, path, external_data=external_data)
        check, findings = check_result(reference or source, path, model, inputs["int8"], samples, device, progress)
    summary = FfnSummary(
        dict(Counter(precision.value for precision in precisions.values())),
        converted,
        dict(inputs),
        residuals,
        sum(layer.bias is None for layer in matmuls.layers),
        len(matmuls.at_run_time),
        rules,
        len(calibration) if calibration and spreads else 0,
        instruction_set,
        external_data,
        check,
    )
    return FfnResult(summary, [*warnings, *findings.warnings], findings.ruined)


def check_rules(source: Path, settings: FfnSettings) -> None:
    """Raises SettingError for a rule that matches nothing. Filters wait, as they may name nodes yet to be made."""
    choose_layers(find_matmuls(modernize(load_graph(source))).layers, FfnSettings(rules=settings.rules))


def _plan_edges(
    model: ir.Model, matmuls: MatMuls, precisions: Mapping[Linear, FfnPrecision], settings: FfnSettings
) -> EdgePlan:
    found = find_joins(model.graph, matmuls.layers)
    joins = [join for join in found if all(layer.is_observable_in(model) for layer in join.layers)]
    observable = {layer: precision for layer, precision in precisions.items() if layer.is_observable_in(model)}
    return EdgePlan(matmuls, observable, joins, choose_joins(joins, settings), settings.residual)


def _convert_edges(
    splicer: Splicer, plan: EdgePlan, spreads: Mapping[ir.Value, ActivationRange], *, calibrating: bool
) -> list[ResidualRow]:
    reaches = [_largest(join, spreads) for join in plan.joins]  # before the pairs that record them go
    for edge, rounding in plan.decide(spreads, calibrating=calibrating).items():
        set_rounding(splicer, edge, rounding)
    return [
        ResidualRow(join.name, largest, _precision_of(join.carrying), _precision_of(join.normalizing))
        for join, largest in zip(plan.joins, reaches, strict=True)
    ]


def _tidy(model: ir.Model, scaffolding: Sequence[ir.Node]) -> None:
    RemoveUnusedNodesPass()(model)
    remove_idle(scaffolding)
    RemoveUnusedNodesPass()(model)
    choose_domains(model)
    RemoveUnusedOpsetsPass()(model)


def _is_replaceable(layer: Linear) -> bool:
    return any(each.parameter.source.is_graph_input() for each in (layer.weight, layer.bias) if each)


def _largest(join: ResidualAdd, spreads: Mapping[ir.Value, ActivationRange]) -> float | None:
    span: Range | None = spreads[join.output].extremes if join.output in spreads else recorded_range(join)
    return span and max(-span.low, span.high)


def _input_precision(layer: Linear) -> str:
    now = input_rounding(layer.input.value)
    return now.rounding.name if now.roundings else type_name(layer.weight.parameter.dtype)


def _precision_of(edges: Sequence[Edge]) -> str | None:
    return ", ".join(sorted({input_rounding(edge.value).rounding.name for edge in edges})) or None


def _warnings(
    matmuls: MatMuls,
    chosen: Mapping[Linear, FfnPrecision],
    precisions: Mapping[Linear, FfnPrecision],
    plan: EdgePlan,
    settings: FfnSettings,
    *,
    calibrating: bool,
) -> list[str]:
    warnings = []
    if not chosen:
        unbiased = f" Its {len(matmuls.layers)} linear layers have no bias." if matmuls.layers else ""
        warnings.append(f"The model has no FFN.{unbiased} graph_quantize handles layers of other kinds.")
    if left := [layer.name for layer in chosen if layer not in precisions]:
        why = "their weights are also graph inputs, which a caller may replace"
        warnings.append(f"{len(left)} FFNs, such as {left[0]}, were left as they were: {why}.")
    integer = [layer for layer, precision in precisions.items() if precision is FfnPrecision.INT8]
    if calibrating and (
        left := [each.name for each in integer if not input_rounding(each.input.value).rounding.is_8_bit]
    ):
        why = "they are not float32, lie inside an If or a Loop, or were not finite"
        warnings.append(f"The inputs of {len(left)} FFNs, such as {left[0]}, stay in float: {why}.")
    if not plan.joins and settings.residual not in (Residual.AUTO, Residual.KEEP):
        warnings.append(f"The model has no float32 residual stream, so none became {settings.residual}.")
    return warnings
