"""Reports of hash version 1, as np 0.1 wrote them: whether they are up to date, and whether their models are sound.

Their digest of the settings cannot be computed again, so the `configuration` that they record is compared instead.
Their inputs were hashed by the lists of files below, which therefore never change.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from np_cli.config.hardware import find_hardware
from np_cli.config.recipe import Step
from np_cli.config.steps.mixed_precision_search import SearchChoices
from np_cli.config.steps.roofline import RooflineChoices
from np_cli.data.descriptions import DataSource
from np_cli.data.formats import data_files
from np_cli.measure.metrics import Metric
from np_cli.models.onnx.external_data import external_data_files
from np_cli.models.quality import RUINED_ABOVE_KLD, RUINED_BELOW_DB
from np_cli.models.source import ModelSource, locate_model
from np_cli.report.model import MetricReport, Report, TaskReport
from np_cli.report.step_summaries import read_summary
from np_cli.report.tables import show_metric
from np_cli.runner.configuration import configuration
from np_cli.runner.settings_digest import HASH_VERSION
from np_cli.search.kernels import ExportFormat
from np_cli.summaries.advanced_quantize import AdvancedQuantizeSummary
from np_cli.summaries.graph_quantize import DecoderExport
from np_cli.targets.table import SERVER
from np_cli.workspace.experiment import ExperimentSpec

_ROLES = ("model", "calibration", "evaluation")
_TOKENIZER = ("tokenizer*.json", "vocab.*", "merges.txt", "*.model", "*_tokens*.json")
_BESIDE_A_FILE = ("np_model.json", "preprocessor_config.json", "config.json", "generation_config.json", *_TOKENIZER)
_IN_A_FOLDER = (
    *("config.json", "modules.json", "preprocessor_config.json", "processor_config.json", "generation_config.json"),
    *("chat_template.*", "sentence_bert_config.json", "[0-9]_*/config.json", *_TOKENIZER),
)
_SAFE_WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
_PICKLED_WEIGHTS = ("pytorch_model*.bin", "pytorch_model.bin.index.json")
_SAMPLE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic"),
    *(".heif", ".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".sph", ".m4a", ".aac"),
    *(".wma", ".amr", ".npy", ".npz"),
)
_MODES = ("native", "fp8", "ptpc_fp8", "mxfp4", "mxfp4_fp8", "mxfp6_e2m3")
_LATER_DEFAULTS = (("linear_convolutions", True), ("separate_mlps", False), ("walk", "adaptive"))
_FROM_TABLES = (".hardware.modes", ".hardware.int8_tops", ".hardware.architecture", ".vllm_version", ".target")
_CLASSES = "classes.txt"
_WARNINGS_OF_RUIN = ("badly damage", "pipeline chooses only", "predictions changed a great deal")
_RUINED_BELOW_COSINE = 0.9  # about 6 dB


def is_released(report: Report) -> bool:
    return report.environment.hash_version < HASH_VERSION


def ruin(report: Report, stage: str, steps: Sequence[TaskReport]) -> list[str]:
    """How the stored checks and metrics of a result miss the default requirement, which np 0.1 did not apply."""
    required = (verdict.target_model for entry in report.evaluate for verdict in entry.requirements)
    if not is_released(report) or any(report.is_same(name, stage) for name in required):
        return []
    in_steps = [
        f"{step.id}: {text}"
        for step in steps
        for text in step.warnings
        if any(words in text for words in _WARNINGS_OF_RUIN) and "random inputs" not in text
    ]
    return in_steps + [
        f"{entry.id}: {stage} is ruined: its {metric.label} is {show_metric(metric, metric.value)}."
        for entry in report.evaluate
        for metric in entry.metrics
        if report.is_same(metric.target_model, stage) and _shows_ruin(metric)
    ]


def took_machines_instruction_set(report: Report, steps: Sequence[TaskReport]) -> bool:
    """Whether a step quantized for VNNI or ARM unasked: np 0.1's default was the instruction set that it ran on."""
    return is_released(report) and any(
        step.summary.get("instruction_set") in ("VNNI", "ARM")
        and report.configuration.get(f"{step.id}.instruction_set") != step.summary["instruction_set"]
        for step in steps
    )


def language_model_faults(report: Report, steps: Sequence[TaskReport]) -> Iterator[str]:
    """What np 0.1 is known to have got wrong in the language model that these steps made."""
    if not is_released(report):
        return
    if any(isinstance(read_summary(task), DecoderExport) for task in report.tasks):
        yield "np 0.1 made this graph, which computes a left-padded batch wrongly."
    elif steps and isinstance(summary := read_summary(steps[-1]), AdvancedQuantizeSummary):
        if dropped := [name for name in summary.unused_tensors if name.endswith(".weight")]:
            yield f"np 0.1 left {len(dropped)} of the model's weights out of this checkpoint, such as {dropped[0]}."
        has_signed_scales = any(label.startswith("W4-A8") for label in summary.precisions)
        if report.configuration["target"] != SERVER.name and (has_signed_scales or summary.rules):
            yield f"np 0.1 did not check this checkpoint for {SERVER.title}, which may load it and compute it wrongly."


def _shows_ruin(metric: MetricReport) -> bool:
    """A run need not have stored the SNR or the KLD, so the other metrics count where they leave no doubt."""
    if metric.random_inputs:
        return False
    if metric.value is None:
        return "NaN" in (metric.note or "")
    match Metric(metric.name):
        case Metric.SNR:
            return metric.value < RUINED_BELOW_DB
        case Metric.COSINE:
            return metric.value < _RUINED_BELOW_COSINE
        case Metric.AGREEMENT:
            return metric.value < 0.5
        case Metric.KLD:
            return metric.value > RUINED_ABOVE_KLD
        case Metric.PERPLEXITY:
            return metric.value > (metric.source_value or math.inf) * math.exp(RUINED_ABOVE_KLD)
    return metric.is_score and metric.value < (metric.source_value or -math.inf) / 2


def has_same_settings(report: Report, trial: ExperimentSpec) -> bool:
    then, now = _comparable(report.configuration), _comparable(configuration(_as_released(trial)))
    if report.environment.files == {name: digest for name, digest in trial.files.items() if "/" not in name}:
        # Only a registration can have changed, and a default of np's that has changed since is not the user's doing.
        return _of_inputs(then) == _of_inputs(now)
    return then == now and _rules(then) == _rules(now) and _has_same_tasks(report, trial)


def file_lists(source: ModelSource | DataSource) -> Iterator[dict[str, Path]]:
    """Each list that a run may have hashed: a model's depended on `--trust-code`, and on whether weights were read."""
    if isinstance(source, DataSource):
        yield _data_files(source)
        return
    path = Path(source.path)
    for code in ((), ("*.py",)):
        tokenizer = _tokenizer_files(source, code)
        if not path.is_dir():
            yield _graph_files(source) | _matching(path.parent, *_BESIDE_A_FILE, *code) | tokenizer
            continue
        weights = _matching(path, *_SAFE_WEIGHTS) or _matching(path, *_PICKLED_WEIGHTS)
        yield _matching(path, "config.json", *code) | tokenizer
        yield _matching(path, *_IN_A_FOLDER, *code) | weights | tokenizer


def _as_released(trial: ExperimentSpec) -> ExperimentSpec:
    """A step's defaults did not depend on whether it is the last, nor a search's format on its modes."""

    def released(step: Step) -> Step:
        choices, stated = step.choices, dict(step.choices) | {key: each for key, each in step.detail if each}
        if isinstance(choices, SearchChoices) and not stated["export_format"]:
            choices = choices.model_copy(update={"export_format": ExportFormat.QUARK})
        if isinstance(choices, RooflineChoices) and stated["hardware"] and not stated["modes"]:
            modes = tuple(mode for mode in find_hardware(stated["hardware"]).modes if mode in _MODES)
            choices = choices.model_copy(update={"modes": modes})
        return replace(step, resolved=step.kind.resolve(choices, step.detail, trial.project.target))

    return replace(trial, recipe=replace(trial.recipe, steps=tuple(map(released, trial.recipe.steps))))


def _comparable(settings: Mapping[str, Any]) -> dict[str, object]:
    """Without the words that describe a default, paths, whose contents are compared, and later keys' defaults."""
    settings = {
        key: value
        for key, value in settings.items()
        if not (key.endswith(_FROM_TABLES) or (key.rpartition(".")[2], value) in _LATER_DEFAULTS)
    }

    def is_left_out(value: object) -> bool:
        return isinstance(value, str) and (value.startswith("default (") or Path(value).is_absolute())

    named = {role: True for role in _ROLES if role in settings}
    return {key: value for key, value in settings.items() if not is_left_out(value)} | named


def _of_inputs(settings: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if key.partition(".")[0] in _ROLES}


def _rules(settings: Mapping[str, object]) -> list[str]:
    """In their order, since the last match wins."""
    return [key for key in settings if ".mixed_precision." in key]


def _has_same_tasks(report: Report, trial: ExperimentSpec) -> bool:
    then = {metric.task for entry in report.evaluate for metric in entry.metrics if metric.task}
    now = {each.task.name for entry in trial.recipe.evaluations for each in entry.metrics or () if each.task}
    return then == now or not report.evaluate


def _data_files(source: DataSource) -> dict[str, Path]:
    if not source.path.is_dir():
        return {source.path.name: source.path}
    files = data_files(source).items()
    return {name: file for name, file in files if name == _CLASSES or file.suffix.lower() in _SAMPLE_SUFFIXES}


def _graph_files(source: ModelSource) -> dict[str, Path]:
    path = Path(source.path)
    files = {"model": path} | (external_data_files(path) if path.suffix.lower() in (".onnx", ".onnxtxt") else {})
    for component, graph in source.components.items():
        files[f"components/{component}"] = Path(graph)
        files |= {f"components/{component}/{key}": file for key, file in external_data_files(Path(graph)).items()}
    return files


def _tokenizer_files(source: ModelSource, code: tuple[str, ...]) -> dict[str, Path]:
    if not (path := locate_model(replace(source, weights=False)).tokenizer):
        return {}
    found = {"file": path} if path.is_file() else _matching(path, "config.json", *_TOKENIZER, *code)
    return {f"tokenizer/{key}": file for key, file in found.items()}


def _matching(folder: Path, *patterns: str) -> dict[str, Path]:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}
