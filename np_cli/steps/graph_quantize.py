"""The adapters of graph_quantize and of the commands that look into it, for one graph, a program or a decoder."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from np_cli.data.card import MODEL_FILE, copy_companions, read_card
from np_cli.data.descriptions import ALL_SAMPLES, Task
from np_cli.data.samples import Samples
from np_cli.errors import SettingError
from np_cli.machine.devices import CPU
from np_cli.models.decoder import LENGTH, TokenSamples
from np_cli.quantize.graph.driver import quantize, require_data
from np_cli.quantize.graph.quantizer import Quantizer
from np_cli.quantize.graph.sensitivity import analyze_sensitivity
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.search.graph.automatic import MixSearch
from np_cli.steps.jobs import Context, ModulesJob, Outcome, SensitivityJob, StepJob
from np_cli.steps.quantizing import (
    check_names,
    highlights,
    list_modules,
    quantizing_samples,
    refuse_windows,
    unmet_budget,
)
from np_cli.steps.samples import step_windows
from np_cli.summaries.stored import as_stored
from np_cli.targets.graphs import PROGRAM_FILE
from np_cli.targets.lookup import decoder_backend, graph_support

MOST_WINDOWS = 64  # when `num_samples` is -1: a text has no natural number of samples


def run(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    context.progress("Reading the model", 0, 0)
    quantizer, samples = _open(job.input_model, job.settings, job.target, job.device), _samples(job)
    is_text = isinstance(samples, TokenSamples)
    timed_on = samples.one_token() if isinstance(samples, TokenSamples) and len(samples) else None
    search = MixSearch(read_card(job.input_model).labels, timed_on)
    result = quantize(quantizer, context.output / graph_support(job.target).file, samples, search, context.progress)
    copy_companions(job.input_model, context.output)
    lines = highlights(result, job.target)
    if is_text and job.num_samples == ALL_SAMPLES and len(samples) == MOST_WINDOWS:
        lines.append(f"Read the text's first {MOST_WINDOWS} windows; `num_samples` asks for more")
    summary = result.summary
    return Outcome(as_stored(summary), result.warnings, lines, unmet_budget(summary.automatic), result.ruined)


def check_rules(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    """Refuses what this model cannot honour, before any heavy work."""
    check_names(lambda settings: _open(job.input_model, settings, job.target), job.settings)
    return Outcome()


def modules(job: ModulesJob, context: Context) -> Outcome:
    rows = list_modules(_open(job.input_model, job.settings, job.target), job.search_result)
    return Outcome({"modules": [asdict(row) for row in rows]})


def sensitivity(job: SensitivityJob, context: Context) -> Outcome:
    context.progress("Reading the model", 0, 0)
    step = replace(job.step, settings=replace(job.step.settings, automatic=None))
    quantizer, samples = _open(step.input_model, step.settings, step.target, step.device), _samples(step)
    require_data(step.settings, samples)
    found = analyze_sensitivity(quantizer, samples, job.metric, job.samples, context.progress)
    return Outcome({**asdict(found), "random_inputs": samples.is_random})


def _open(folder: Path, settings: QuantizeSettings, target: str, device: str = CPU) -> Quantizer[Any]:
    for component in settings.components:
        problem = f"The model is one graph, so it has no component `{component.name}`."
        raise SettingError(problem, "Move these settings up to the step.", key=("components", component.name))
    if _is_decoder(folder):
        return decoder_backend(target).open_quantizer(folder / MODEL_FILE, settings, device)
    refuse_windows(settings)
    graphs = graph_support(target)
    return graphs.runtime.open_quantizer(folder / (PROGRAM_FILE if graphs.programs else MODEL_FILE), settings, device)


def _samples(job: StepJob[QuantizeSettings]) -> Samples:
    if not _is_decoder(job.input_model):
        return quantizing_samples(job)
    count = MOST_WINDOWS if job.num_samples == ALL_SAMPLES else job.num_samples
    return TokenSamples.of(job.input_model, step_windows(job, job.settings.sequence_length or LENGTH, count))


def _is_decoder(folder: Path) -> bool:
    return read_card(folder).task is Task.TEXT_GENERATION
