"""The adapters of a language model's graph: its export, graph_optimize, graph_quantize, and what looks into them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.data.descriptions import ALL_SAMPLES
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import token_windows
from np_cli.models.quality import describe_kld
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.optimize.settings import OptimizeSettings
from np_cli.quantize.graph.pipeline import names_alone
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.steps.checkpoints import model_folder
from np_cli.steps.jobs import Context, ExportJob, ModulesJob, Outcome, SensitivityJob, StepJob
from np_cli.steps.quantizing import highlights, refuse_components, unmet_budget
from np_cli.targets.onnxruntime.decoder.folder import adopt
from np_cli.targets.onnxruntime.decoder.optimize import optimize_decoder
from np_cli.targets.onnxruntime.decoder.proof import LENGTH, WINDOWS
from np_cli.targets.onnxruntime.decoder.quantize.pipeline import (
    analyze_sensitivity,
    list_modules,
    quantize_decoder,
    refuse_unhonoured,
)

MOST_WINDOWS = 64  # when `num_samples` is -1: a text has no natural number of samples


def export(job: ExportJob, context: Context) -> Outcome:
    if isinstance(job.model, ModelSource) and model_kind(job.model.path) is ModelKind.ONNX:
        adopt(Path(job.model.path), context.output)
        return Outcome()
    from np_cli.targets.onnxruntime.decoder.export import export_decoder  # only this needs torch

    folder = model_folder(job.model, context)
    result = export_decoder(folder, context.output, trust_code=context.trust_code, progress=context.progress)
    proof = result.summary.check_with_integer_activations or result.summary.check
    return Outcome(asdict(result.summary), result.warnings, [f"Against the checkpoint: {proof}"])


def optimize(job: StepJob[OptimizeSettings], context: Context) -> Outcome:
    windows, handlers = _windows(job, LENGTH, WINDOWS), job.settings.pattern_handlers
    result = optimize_decoder(job.input_model, context.output, handlers, windows, job.device, context.progress)
    return Outcome(asdict(result.summary), result.warnings, [result.summary.highlight()])


def quantize(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    refuse_components(job.settings)
    windows = _calibration(job)
    result = quantize_decoder(
        job.input_model, context.output, job.settings, windows, job.device, context.progress, trace_errors=True
    )
    summary = result.summary
    lines = highlights(summary)
    lines += (f"Kept {count} modules as they were, in {scheme}" for scheme, count in summary.kept.items())
    lines.append(f"Against its input: {summary.check}, which is {describe_kld(summary.check.kld)}")
    if job.num_samples == ALL_SAMPLES and windows is not None and len(windows) == MOST_WINDOWS:
        lines.append(f"Read the text's first {MOST_WINDOWS} windows; `num_samples` asks for more")
    return Outcome(asdict(summary), result.warnings, lines, unmet_budget(summary.automatic), result.ruined)


def check_rules(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    """Refuses what no decoder honours, and names and ids that no module has, before any heavy work."""
    refuse_components(job.settings)
    refuse_unhonoured(job.settings)
    list_modules(job.input_model, names_alone(job.settings), None)
    return Outcome()


def modules(job: ModulesJob, context: Context) -> Outcome:
    refuse_components(job.settings)
    return Outcome({"modules": [asdict(row) for row in list_modules(job.input_model, job.settings, job.search_result)]})


def sensitivity(job: SensitivityJob, context: Context) -> Outcome:
    step = job.step
    refuse_components(step.settings)
    found = analyze_sensitivity(
        step.input_model, step.settings, _calibration(step), job.metric, job.samples, step.device, context.progress
    )
    return Outcome({**asdict(found), "random_inputs": step.data is None})


def _calibration(job: StepJob[QuantizeSettings]) -> np.ndarray | None:
    count = MOST_WINDOWS if job.num_samples == ALL_SAMPLES else job.num_samples
    return _windows(job, job.settings.sequence_length or LENGTH, count)


def _windows(job: StepJob[Any], length: int, count: int) -> np.ndarray | None:
    if job.data is None:
        return None
    return token_windows(job.data.source, TextTokenizer(job.input_model), length, count, job.data.part.value)
