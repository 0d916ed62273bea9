"""Opening the samples that a job names."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from np_cli.data.card import read_card
from np_cli.data.dataset import DataSet, open_samples
from np_cli.data.descriptions import ALL_SAMPLES
from np_cli.data.formats import has_labels
from np_cli.data.labels import NoLabelsError
from np_cli.data.random_inputs import model_samples
from np_cli.data.samples import Samples
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import token_windows
from np_cli.errors import InputError
from np_cli.measure.metrics import default_metrics
from np_cli.steps.jobs import SEED, Data, Labels, Part, StepJob

TOO_FEW_TO_CONFIRM = "There is too little data to choose a winner on one part and confirm it on another."


def open_data(data: Data, model: Path, *, labelled: bool = False) -> DataSet:
    batch_size = None if data.batch_size == 1 else data.batch_size
    whole = open_samples(data.source, model, batch_size=batch_size, labelled=labelled, seed=SEED)
    part = whole if data.part is Part.WHOLE else whole.split(is_halved=data.is_halved)[data.part is Part.EVALUATION]
    if data.fold is None:
        return part
    if len(part) < 2:
        raise InputError(TOO_FEW_TO_CONFIRM, "Add samples.", str(data.source.path))
    first, second = halves = [half.take(data.fold.most_samples) for half in part.deal(2)]
    if data.fold.index is None:
        return replace(part, indices=sorted([*first.indices, *second.indices]))
    return halves[data.fold.index]


def open_with_labels(data: Data, model: Path, labels: Labels) -> tuple[DataSet, bool, list[str]]:
    """The samples, whether they are labelled, and warnings. Labels that a default metric would use must be valid."""
    warnings = []
    if labels is Labels.NEEDED or (labels is Labels.WELCOME and _scores_labels(data, model)):
        try:
            samples = open_data(data, model, labelled=True)
            return samples, True, list(samples.warnings)
        except NoLabelsError as error:
            if labels is Labels.NEEDED:
                raise
            warnings.append(f"Accuracy is not measured, since the labels cannot be used. {error}")
    samples = open_data(data, model)
    return samples, False, [*warnings, *samples.warnings]


def _scores_labels(data: Data, model: Path) -> bool:
    """Whether a default metric would read labels, and the data set has them."""
    task = read_card(model).task
    return any(metric.needs_labels for metric in default_metrics(task, labelled=True)) and has_labels(data.source, task)


def random_data(model: Path) -> Samples:
    return model_samples(model, SEED)


def step_samples(job: StepJob[Any], *, labelled: bool = False) -> DataSet | None:
    if job.data is None:
        return None
    samples = open_data(job.data, job.input_model, labelled=labelled)
    return samples if job.num_samples == ALL_SAMPLES else samples.take(job.num_samples)


def step_windows(job: StepJob[Any], length: int, count: int) -> np.ndarray | None:
    """A language model's text, as [windows, tokens]."""
    if job.data is None:
        return None
    return token_windows(job.data.source, TextTokenizer(job.input_model), length, count, job.data.part.value)
