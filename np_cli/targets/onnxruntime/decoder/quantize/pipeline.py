"""Quantizing a decoder graph, from folder to proven folder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from np_cli.data.card import MODEL_FILE
from np_cli.errors import InputError, SettingError, StepError
from np_cli.machine.instruction_set import InstructionSet, this_instruction_set
from np_cli.models.onnx.blocks import fits_in_memory
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.onnx.layers import ALREADY_QUANTIZED
from np_cli.models.quality import RUINED_ABOVE_KLD
from np_cli.progress import Progress, silent
from np_cli.quantize.graph.decide import match_rules
from np_cli.quantize.graph.kernels import Assignments, Kernel
from np_cli.quantize.graph.layer_errors import with_errors
from np_cli.quantize.graph.listing import ModuleRow, float_modules, module_rows
from np_cli.quantize.graph.pipeline import LeftInFloat, idle_rules, left_in_float, require_data
from np_cli.quantize.graph.quantizer import Mix
from np_cli.quantize.graph.sensitivity import Sensitivity, rank_modules
from np_cli.quantize.graph.settings import DamageMetric, QuantizeSettings
from np_cli.quantize.settings import ActivationSettings
from np_cli.search.graph.automatic import (
    AutomaticReport,
    reported_mix,
    search_mix,
)
from np_cli.targets.onnxruntime.decoder.folder import copy_all_but_graph, start_token
from np_cli.targets.onnxruntime.decoder.integers import quantized_modules
from np_cli.targets.onnxruntime.decoder.kept import powerless_rules, rows_with
from np_cli.targets.onnxruntime.decoder.proof import Expected, Origin, Proof, prove, random_text, written_text
from np_cli.targets.onnxruntime.decoder.quantize.diagnosis import likely_cause
from np_cli.targets.onnxruntime.decoder.quantize.quantizer import UNSMOOTHED, DecoderQuantizer
from np_cli.targets.onnxruntime.decoder.quantize.samples import TokenSamples
from np_cli.targets.onnxruntime.decoder.running import open_decoder
from np_cli.targets.onnxruntime.decoder.session import DecoderSession
from np_cli.targets.onnxruntime.prepare import prepare

_BUDGET_METRICS = ("AGREEMENT", "COSINE", "KLD", "KURTOSIS", "MAE", "MSE", "PCTL_MAX", "SNR", "WORST_CHANNEL_SNR")
_EXACT = {Kernel.BLOCK_PRODUCT, Kernel.LOOKUP, Kernel.STORED}  # on any processor
_WRITTEN_WINDOWS = 16
_CURE = "Quantize the blocks with `advanced_quantize` first, or use W8-A8_dynamic."


@dataclass(frozen=True)
class DecoderSummary:
    scheme: str
    instruction_set: InstructionSet
    calibration_samples: int
    modules: dict[str, int]  # how many layers this step put on each kind of kernel
    kept: dict[str, int]  # the modules that were quantized already, by scheme
    tied_weights: str | None  # how a tied head and embedding are stored
    left_in_float: list[LeftInFloat]
    rules: dict[str, list[str]]
    check: Proof
    automatic: AutomaticReport | None
    layers: Sequence[ModuleRow] = ()


@dataclass(frozen=True)
class DecoderResult:
    summary: DecoderSummary
    warnings: list[str]
    ruined: list[str]  # how the output check, on real text, misses the default requirement


def quantize_decoder(
    source: Path,
    destination: Path,
    settings: QuantizeSettings,
    windows: np.ndarray | None = None,
    device: str = "cpu",
    progress: Progress = silent,
    *,
    trace_errors: bool = False,
) -> DecoderResult:
    """`windows` is the calibration text, as [windows, tokens].

    `trace_errors` gives each layer of a float graph its error, which takes loading both models once more."""
    progress("Reading the model", 0, 0)
    quantizer, rules = _open(source, settings)
    samples = _samples(quantizer, windows)
    require_data(settings, samples)
    found, mix, fits = None, {}, fits_in_memory(source / MODEL_FILE)
    if settings.automatic is not None:
        found = search_mix(source / MODEL_FILE, quantizer, settings, samples, (), device, progress, samples.one_token())
        assert isinstance(found.quantizer, DecoderQuantizer)
        quantizer, mix = found.quantizer, dict(found.mix)
    elif windows is not None:
        quantizer = quantizer.calibrated([mix], samples, device, progress)
    elif fits and quantizer.needs_head_inputs(mix):
        progress("Writing text for the head, since there is no calibration data", 0, 0)
        written = written_text(DecoderSession(source, device), start_token(source), _WRITTEN_WINDOWS, seed=1)
        quantizer = quantizer.with_head_inputs(replace(samples, windows=written), device, progress)
    copy_all_but_graph(source, destination)
    built = quantizer.build(mix, progress=progress)
    save_graph(built, destination / MODEL_FILE)

    progress("Checking the result", 0, 0)
    proof = _prove(source, destination, windows, device)
    assigned = quantizer.assign(mix)
    fresh = {key: each for key, each in assigned.items() if each.kernel is not Kernel.FLOAT}
    rows: Sequence[ModuleRow] = _rows(quantizer, mix, search_pending=False)
    if trace_errors and fits and windows is not None and not quantized_modules(quantizer.model):
        rows = with_errors(rows, quantizer, built, samples, device, progress)
    calibrated_on = found.calibration_samples if found else len(samples)
    if not quantizer.calibration.statistics:  # at most the head has read some
        calibrated_on = min(calibrated_on, len(quantizer.head_inputs.examples))
    summary = DecoderSummary(
        settings.scheme,
        settings.quantized_for,
        calibrated_on,
        dict(Counter(each.kernel.value for each in fresh.values())),
        dict(Counter(module.scheme for module in quantized_modules(quantizer.model).values())),
        quantizer.table and ("once" if quantizer.is_stored_once(assigned) else "twice"),
        [group for group in left_in_float(quantizer.layers, assigned) if _is_news(group)],
        rules,
        proof,
        found.report if found else None,
        rows,
    )
    warnings = idle_rules(quantizer, assigned) + _warnings(quantizer, assigned, settings, summary)
    ruined: list[str] = []
    if proof.is_ruined:
        figure = f"Quantizing has ruined the model: {proof}, where up to {RUINED_ABOVE_KLD} is usable."
        is_certain = proof.text is Origin.CALIBRATION and not _overflows_here(summary)
        (ruined if is_certain else warnings).append(f"{figure} {likely_cause(assigned, rows)}")
    return DecoderResult(summary, warnings + (found.warnings if found else []), ruined)


def list_modules(source: Path, settings: QuantizeSettings, automatic: Mapping[str, str] | None) -> list[ModuleRow]:
    """`automatic` is what a finished search reported."""
    quantizer = _open(source, settings)[0]
    mix = {} if automatic is None else reported_mix(quantizer.free_layers, settings, automatic)
    return _rows(quantizer, mix, search_pending=settings.automatic is not None and automatic is None)


def analyze_sensitivity(
    source: Path,
    settings: QuantizeSettings,
    windows: np.ndarray | None,
    metric: DamageMetric,
    num_samples: int,
    device: str = "cpu",
    progress: Progress = silent,
) -> Sensitivity:
    """At the precisions that the scheme and the manual rules give. Without data, on text that the model writes."""
    progress("Reading the model", 0, 0)
    quantizer = _open(source, settings)[0]
    samples = _samples(quantizer, windows)
    require_data(replace(settings, automatic=None), samples)
    if windows is None:
        samples = replace(
            samples, windows=written_text(DecoderSession(source, device), start_token(source), num_samples)
        )
    else:
        quantizer = quantizer.calibrated([{}], samples, device, progress)
    return rank_modules(quantizer, samples.take(num_samples), metric, device, progress)


def refuse_unhonoured(settings: QuantizeSettings) -> None:
    if settings.portable:
        problem = "A language model's graph keeps its KV cache in GroupQueryAttention, which only ONNX Runtime has."
        raise SettingError(problem, "Set `portable: false`.", key=("portable",))
    if not settings.techniques.fused_attention:
        problem = "A language model's attention is fused when it is exported, since that kernel keeps the KV cache."
        raise SettingError(problem, "Set `fused_attention: true`.", key=("techniques", "fused_attention"))
    for limit in settings.budget:
        if limit.metric not in _BUDGET_METRICS:
            key = ("automatic_mixed_precision", "budget", str(limit.metric))
            problem = f"The search compares a language model's logits, and cannot measure {limit.metric}."
            raise SettingError(problem, "Write a budget such as {KLD: 0.05} or {AGREEMENT: 0.9}.", key=key)


def _open(source: Path, settings: QuantizeSettings) -> tuple[DecoderQuantizer, dict[str, list[str]]]:
    refuse_unhonoured(settings)
    quantizer = DecoderQuantizer.of(prepare(load_graph(source / MODEL_FILE), settings), settings)
    return quantizer, match_rules(quantizer.layers, list(float_modules(quantizer.model, quantizer.layers)), settings)


def _rows(quantizer: DecoderQuantizer, mix: Mix, *, search_pending: bool) -> list[ModuleRow]:
    return rows_with(quantized_modules(quantizer.model), module_rows(quantizer, mix, search_pending=search_pending))


def _samples(quantizer: DecoderQuantizer, windows: np.ndarray | None) -> TokenSamples:
    tokens = np.zeros((0, 0), np.int64) if windows is None else windows
    return TokenSamples.of(quantizer.model, tokens, is_random=windows is None)


def _prove(source: Path, result: Path, windows: np.ndarray | None, device: str) -> Proof:
    session = open_decoder(source, device)
    if windows is not None:
        expected = Expected.of(session.logits, Origin.CALIBRATION, windows)
    elif isinstance(session, DecoderSession):
        expected = Expected.of(session.logits, Origin.WRITTEN, written_text(session, start_token(source)))
    else:
        expected = Expected.of(session.logits, Origin.RANDOM, random_text(session.vocabulary, session.context))
    del session
    try:
        proof = prove(expected, open_decoder(result, device))
    except InputError as error:
        raise StepError(f"The quantized model was discarded. {error.problem}", "This is a fault in np.") from error
    if not proof.is_finite:
        raise StepError("The quantized model was discarded: its logits are not finite.", _CURE)
    return proof


def _overflows_here(summary: DecoderSummary) -> bool:
    has_full_range = not summary.instruction_set.saturates and bool(set(summary.modules) - _EXACT)
    return has_full_range and this_instruction_set().saturates


def _is_news(group: LeftInFloat) -> bool:
    return group.weights != "none" and group.reason != ALREADY_QUANTIZED


def _warnings(
    quantizer: DecoderQuantizer, assigned: Assignments, settings: QuantizeSettings, summary: DecoderSummary
) -> list[str]:
    warnings = []
    if not summary.modules:
        warnings.append("Nothing was quantized, so the model is no smaller or faster. The summary gives the reasons.")
    if summary.tied_weights == "twice":
        warnings.append("The tied head and embedding have different precisions, so their weight is stored twice.")
    wishes = (settings.activation, *(rule.override.activation for rule in settings.rules if rule.override))
    asked = any(each != ActivationSettings() for each in wishes)
    if asked and quantizer.head and assigned[quantizer.head].reason == UNSMOOTHED:
        warnings.append(f"The `activation` settings do not reach the head: {UNSMOOTHED}.")
    warnings += powerless_rules(quantized_modules(quantizer.model), summary.rules)
    if _overflows_here(summary):
        warnings.append(
            f"These weights are for {summary.instruction_set}, and this machine's kernels overflow on them."
        )
    return warnings
