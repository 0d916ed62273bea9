"""The adapter of advanced_quantize, and of the commands that look into it."""

import math
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from np_cli.data.descriptions import ALL_SAMPLES
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import spread_windows, token_windows
from np_cli.errors import SettingError
from np_cli.models.checkpoint.reading import read_config
from np_cli.models.checkpoint.vision_language import image_samples, shows_images
from np_cli.models.components.describe import encoder_samples
from np_cli.quantize.llm.estimate import estimate_costs
from np_cli.quantize.llm.hessians import HELD_OUT
from np_cli.quantize.llm.output_check import COMPARED_WINDOWS
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.plan import LayerPlan, plan_layers
from np_cli.quantize.llm.settings import DEFAULT_SEQUENCE_LENGTH, Algorithm, LlmSettings
from np_cli.quantize.llm.streams import Sample
from np_cli.search.tensor_types import offers_for, quantize_by_scheme, quantize_within
from np_cli.steps.checkpoints import model_folder
from np_cli.steps.jobs import CheckpointJob, Context, Data, Outcome, Part
from np_cli.summaries.stored import as_stored

Job = CheckpointJob[LlmSettings]

_LENGTH = ("parameters", "calibration", "sequence_length")
_FEW_TOKENS = 2048


@dataclass(frozen=True)
class _Samples:
    calibration: list[Sample]
    held_out: list[Sample] = field(default_factory=list)  # for the output check
    warnings: list[str] = field(default_factory=list)


def run(job: Job, context: Context) -> Outcome:
    folder = model_folder(job.model, context)
    found = _samples(job, job.data, folder, context) if job.data else _Samples([])
    options: dict[str, Any] = {"resume": context.resume, "trust_code": context.trust_code, "progress": context.progress}
    options["held_out"] = found.held_out
    arguments = folder, context.output, job.settings, found.calibration
    settings, unmet = job.settings, list[str]()
    if settings.target.tensor_types and job.devices:
        _plan(job, context)  # it refuses several GPUs
    if settings.chooses_types:
        result, unmet = quantize_within(*arguments, device=job.device, **options)
    elif settings.target.tensor_types and settings.precision and settings.algorithm is not Algorithm.RTN:
        result = quantize_by_scheme(*arguments, device=job.device, **options)
    else:
        result = quantize_checkpoint(*arguments, device=job.device, devices=job.devices, **options)
    matched = [f"by_name {rule.pattern} matched {len(rule.matched)}" for rule in result.summary.rules]
    highlights = result.highlights + matched
    return Outcome(as_stored(result.summary), found.warnings + result.warnings, highlights, unmet, result.ruined)


def check(job: Job, context: Context) -> Outcome:
    """Finds the rules that match nothing, and the mixes that could not be loaded. No weight is read."""
    plan = _plan(job, context)
    if job.settings.chooses_types:
        offers_for(plan, job.settings)
    return Outcome()


def estimate(job: Job, context: Context) -> Outcome:
    """It takes the text to be long enough for the windows that are asked for."""
    plan, length = _plan(job, context), job.settings.sequence_length or DEFAULT_SEQUENCE_LENGTH
    windows = job.num_samples
    if windows == ALL_SAMPLES:
        samples = job.data and _samples(job, job.data, plan.folder, context).calibration
        windows = sum(len(next(iter(sample.values()))) for sample in samples or ())
    return Outcome(asdict(estimate_costs(plan, job.settings, max(windows, 1), length, job.devices or (job.device,))))


def modules(job: Job, context: Context) -> Outcome:
    found = _plan(job, context)
    rules = {name: f"by_name {match.pattern}" for match in found.assignment.matches for name in match.matched}
    rows = []
    for number, layer in enumerate(found.layers):
        is_free = layer.name in found.quantized and layer.name not in rules
        otherwise = "scheme" if layer.block or is_free else "it is outside the blocks"
        if is_open := is_free and job.settings.chooses_types:
            otherwise = "budget" if job.settings.max_bytes is None else "max_size"
        row = {
            "id": number,
            "name": layer.name,
            "operator": "LINEAR",
            "shape": layer.shape,
            "precision": "chosen as it runs" if is_open else found.label(layer),
            "chosen_by": layer.obstacle or rules.get(layer.name, otherwise),
        }
        rows.append({"component": layer.component} | row if layer.component else row)
    return Outcome({"modules": rows})


def _plan(job: Job, context: Context) -> LayerPlan:
    return plan_layers(model_folder(job.model, context), job.settings, len(job.devices) or 1, context.trust_code)


def _samples(job: Job, data: Data, folder: Path, context: Context) -> _Samples:
    if read_config(folder).get("is_encoder_decoder"):
        return _Samples(_encoder_inputs(job, data, folder, context))
    if shows_images(folder, data.source):
        shape = job.num_samples, job.settings.sequence_length or DEFAULT_SEQUENCE_LENGTH
        return _Samples(list(image_samples(folder, data.source, *shape, data.part.value, context.trust_code)))
    return _windows(job, data, folder, context)


def _windows(job: Job, data: Data, folder: Path, context: Context) -> _Samples:
    tokenizer, asked = TextTokenizer(folder, trust_code=context.trust_code), job.settings.sequence_length
    if asked and tokenizer.max_length and asked > tokenizer.max_length:
        problem = f"The model reads at most {tokenizer.max_length} tokens."
        raise SettingError(problem, "Use shorter windows, and more of them.", key=_LENGTH)
    wanted = data.source, tokenizer, asked or DEFAULT_SEQUENCE_LENGTH, job.num_samples
    if job.settings.needs_calibration:
        windows, others = spread_windows(*wanted, COMPARED_WINDOWS, data.part.value)
    else:
        windows, others = (found := token_windows(*wanted, data.part.value)), found[:0]
    warnings = []
    if job.settings.needs_calibration and windows.size < _FEW_TOKENS:
        warnings.append(f"Calibration saw only {windows.size} tokens, and may have been fitted to their accidents.")
    # Each device needs some batches to hold out.
    batch_size = min(data.batch_size, math.ceil(len(windows) / HELD_OUT / (len(job.devices) or 1)))
    batches: list[Sample] = [{"input_ids": batch} for batch in torch.from_numpy(windows).split(batch_size)]
    return _Samples(batches, [{"input_ids": window[None]} for window in torch.from_numpy(others)], warnings)


def _encoder_inputs(job: Job, data: Data, folder: Path, context: Context) -> list[Sample]:
    """One at a time, since padding would count as data."""
    if job.settings.sequence_length:
        raise SettingError("An encoder reads whole samples, not windows of a text.", "Remove it.", key=_LENGTH)
    with tempfile.TemporaryDirectory() as scratch:
        samples = encoder_samples(folder, data.source, Path(scratch), trust_code=context.trust_code)
        if data.part is Part.CALIBRATION:
            samples = samples.split(is_halved=data.is_halved)[0]
        if job.num_samples != ALL_SAMPLES:
            samples = samples.take(job.num_samples)
        return [{name: torch.tensor(each) for name, each in batch.inputs.items()} for batch in samples.batches()]
