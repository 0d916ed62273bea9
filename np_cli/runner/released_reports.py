"""Reports of hash version 1, as np 0.1 wrote them: telling whether their settings and inputs are still the same.

Their digest of the settings cannot be computed again, so the `configuration` that they record is compared instead.
Their inputs were hashed by the lists of files below, which therefore never change.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from np_cli.data.descriptions import DataSource
from np_cli.data.formats import data_files
from np_cli.models.onnx.external_data import external_data_files
from np_cli.models.source import ModelSource, locate_model
from np_cli.report.model import Report
from np_cli.runner.configuration import configuration
from np_cli.workspace.experiment import Experiment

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
_CLASSES = "classes.txt"


def has_same_settings(report: Report, trial: Experiment) -> bool:
    then, now = _comparable(report.configuration), _comparable(configuration(_as_released(trial)))
    if report.environment.files == {name: digest for name, digest in trial.files.items() if "/" not in name}:
        # Only a registration can have changed, and a default of np's that has changed since is not the user's doing.
        return not then or _of_inputs(then) == _of_inputs(now)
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


def _as_released(trial: Experiment) -> Experiment:
    """A step's defaults did not depend on whether it is the last."""
    target = trial.project.target
    steps = (
        replace(step, resolved=step.kind.resolve(step.choices, step.detail, target)) for step in trial.recipe.steps
    )
    return replace(trial, recipe=replace(trial.recipe, steps=tuple(steps)))


def _comparable(settings: Mapping[str, Any]) -> dict[str, object]:
    """Without the words that describe a default, and without paths, whose contents are compared."""

    def is_left_out(value: object) -> bool:
        return isinstance(value, str) and (value.startswith("default (") or Path(value).is_absolute())

    named = {role: True for role in _ROLES if role in settings}
    return {key: value for key, value in settings.items() if not is_left_out(value)} | named


def _of_inputs(settings: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if key.partition(".")[0] in _ROLES}


def _rules(settings: Mapping[str, object]) -> list[str]:
    """In their order, since the last match wins."""
    return [key for key in settings if ".mixed_precision." in key]


def _has_same_tasks(report: Report, trial: Experiment) -> bool:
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
