"""A data set bound to a model folder: opening it, drawing from it, and joining its samples into batches."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np

from np_cli.data.arrays import ArrayReader
from np_cli.data.audio import AudioReader
from np_cli.data.card import ModelCard, read_card
from np_cli.data.descriptions import SPEECH_TASKS, Columns, DataSource, Task
from np_cli.data.formats import DataFormat, list_files
from np_cli.data.images import ImageReader
from np_cli.data.reader import Sample, SampleReader, fixed_size
from np_cli.data.retrieval import RetrievalReader
from np_cli.data.samples import Batch, count_rows
from np_cli.data.texts import Encoder, TextReader
from np_cli.errors import InputError, SettingError
from np_cli.progress import Progress, silent

MAX_SPLIT_CALIBRATION = 256
_WAITING_BYTES = 2**28  # samples that wait for others of their shape


def open_samples(
    source: DataSource, model_folder: Path, *, batch_size: int | None = None, labelled: bool = False, seed: int = 0
) -> "DataSet":
    """Without `labelled`, labels are not read at all. By default a batch is one sample, or the model's fixed size."""
    card = read_card(model_folder)
    kind, files = list_files(source.path)
    if kind is not DataFormat.TABLE and source.columns != Columns():
        raise InputError(f"`columns` applies to tables, and this holds {kind}.", "Remove it.", str(source.path))
    if labelled:
        _require_scorable(card, kind, files)
    reader: SampleReader
    encoder, groups = None, list[tuple[int, ...]]()
    if kind is DataFormat.IMAGES:
        reader = ImageReader(source, files, card, model_folder, labelled)
    elif kind is DataFormat.AUDIO:
        reader = AudioReader(files, card, model_folder, source.path if labelled else None)
    elif kind is DataFormat.ARRAYS:
        reader = ArrayReader(source, files, card, model_folder, labelled)
    elif kind is DataFormat.RETRIEVAL:
        reader = RetrievalReader(files, encoder := Encoder(card.inputs, card.text, model_folder))
        groups = reader.groups
    else:
        encoder = Encoder(card.inputs, card.text, model_folder)
        reader = TextReader(source, card, model_folder, encoder, labelled)
    if not len(reader):
        raise InputError("The data set holds no samples.", "Add some, or check the path.", str(source.path))

    fixed = next((size for port in card.inputs if (size := fixed_size(port, 0))), None)
    if batch_size is not None and (batch_size < 1 or batch_size > (fixed or batch_size)):
        problem = f"The model's batch axis is fixed at {fixed}" if batch_size > 0 else "A batch needs a sample"
        fix = f"Set `batch_size: {fixed or 1}`, or use a model with a dynamic batch axis."
        raise SettingError(f"{problem}, so `batch_size` cannot be {batch_size}.", fix, key=("batch_size",))
    padder = encoder if card.text and card.text.padding_is_exact else None
    size = batch_size or fixed or 1
    indices, warnings = range(len(reader)), tuple(reader.warnings)
    return DataSet(source.path, card, reader, indices, size, fixed, padder, seed, warnings, groups)


def _require_scorable(card: ModelCard, kind: DataFormat, files: Sequence[Path]) -> None:
    without = "use metrics that need no labels, such as SNR."
    if (card.task is Task.EMBEDDINGS or kind is DataFormat.RETRIEVAL) and not (
        kind is DataFormat.RETRIEVAL and len(files) > 2 and card.task in (Task.EMBEDDINGS, None)
    ):
        fix = f"Give an embedding model a folder with corpus.jsonl, queries.jsonl and qrels/test.tsv, or {without}"
        raise InputError("Embeddings have no classes, and are scored against relevant documents alone.", fix)
    is_speech = card.task in SPEECH_TASKS
    if is_speech != (kind is DataFormat.AUDIO) or card.task in (
        Task.OBJECT_DETECTION,
        Task.TEXT_TO_TEXT,
        Task.IMAGE_TO_TEXT,
    ):
        problem = "np reads no boxes or target texts as labels, and transcripts only beside a speech model's sounds."
        raise InputError(problem, f"Instead, {without}")


@dataclass(frozen=True)
class DataSet:
    path: Path
    card: ModelCard
    reader: SampleReader
    indices: Sequence[int]
    batch_size: int
    fixed_batch: int | None
    padder: Encoder | None  # None where padding could change results; then only samples of one shape share a batch
    seed: int
    warnings: tuple[str, ...] = ()  # about how the data was read
    groups: Sequence[Sequence[int]] = ()  # samples that are drawn together: a query and its relevant documents

    is_random = False

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, count: int) -> "DataSet":
        if count >= len(self):
            return self
        if self.groups:  # they would be lost among a large corpus, so each is drawn with two loose samples
            grouped, loose = self._shuffled()
            units = chain(*zip_longest(grouped, loose[::2], loose[1::2], fillvalue=()))
            return replace(self, indices=sorted(islice(chain(*units), count)))
        return replace(self, indices=sorted(random.Random(self.seed).sample(self.indices, count)))

    def deal(self, folds: int) -> list["DataSet"]:
        units = [*chain(*self._shuffled())]
        return [replace(self, indices=sorted(chain(*units[fold::folds]))) for fold in range(folds)]

    def _shuffled(self) -> tuple[list[Sequence[int]], list[Sequence[int]]]:
        """The groups, and each other sample alone, in a seeded order."""
        generator, free, grouped = random.Random(self.seed), set(self.indices), list[Sequence[int]]()
        for group in generator.sample(self.groups, len(self.groups)):
            if group[0] in free:
                grouped.append([index for index in group if index in free])
                free.difference_update(group)
        return grouped, [[index] for index in generator.sample(self.indices, len(self)) if index in free]

    def split(self, *, is_halved: bool = False) -> tuple["DataSet", "DataSet"]:
        """A quarter or a half, up to 256 samples, for calibration, and the rest for evaluation."""
        if len(self) < 2:
            fix = "Add samples, or give both `calibration` and `evaluation`."
            raise InputError("One sample cannot be split into two sets.", fix, str(self.path))
        evaluation, calibration = self.holding_back(
            min(max(1, len(self) // (2 if is_halved else 4)), MAX_SPLIT_CALIBRATION)
        )
        return calibration, evaluation

    def holding_back(self, count: int) -> tuple["DataSet", "DataSet"]:
        """All the others, and the samples that `take` gives."""
        taken = self.take(count)
        return replace(self, indices=sorted(set(self.indices) - set(taken.indices))), taken

    def check(self, progress: Progress = silent) -> None:
        """Reads every sample, so that a bad one stops the run before any heavy work."""
        done = 0
        for samples in self._groups():
            self._batch(samples)
            done += len(samples)
            progress("Checking samples", done, len(self))

    def batches(self) -> Iterator[Batch]:
        return map(self._batch, self._groups())

    def _groups(self) -> Iterator[list[Sample]]:
        waiting: dict[object, list[Sample]] = {}
        waiting_bytes = 0
        for sample in self.reader.read(self.indices):
            if sample.is_whole_run:
                yield [sample]
                continue
            arrays = (array for array in (*sample.inputs.values(), sample.label) if array is not None)
            shapes = None if self.padder else tuple(array.shape for array in arrays)
            waiting.setdefault(shapes, []).append(sample)
            waiting_bytes += _bytes(sample)
            is_full = len(waiting[shapes]) == self.batch_size
            if is_full or (waiting_bytes > _WAITING_BYTES and len(waiting) > 1):
                group = waiting.pop(shapes if is_full else next(iter(waiting)))
                waiting_bytes -= sum(map(_bytes, group))
                yield group
        yield from waiting.values()

    def _batch(self, samples: list[Sample]) -> Batch:
        if samples[0].is_whole_run:
            return self._whole_run(samples[0])
        size = len(samples)
        if self.padder and size > 1:
            length = max(np.size(sample.token_mask) for sample in samples if sample.token_mask is not None)
            samples = [self.padder.padded(sample, length) for sample in samples]
        filled = samples + [samples[-1]] * ((self.fixed_batch or size) - size)
        masks = [sample.token_mask for sample in filled if sample.token_mask is not None]
        labels = [sample.label for sample in samples if sample.label is not None]
        token_mask = np.stack(masks) if len(masks) == len(filled) else None
        if token_mask is not None:
            token_mask[size:] = False
        return Batch(
            inputs={name: np.stack([sample.inputs[name] for sample in filled]) for name in samples[0].inputs},
            size=size,
            labels=np.stack(labels) if labels else None,
            token_mask=token_mask,
            token_outputs=frozenset(self.card.text.token_outputs) if self.card.text else None,
            label_mapping={name: number for sample in samples for name, number in sample.label_mapping.items()},
            references=[sample.reference for sample in samples],
            unscored=self.card.unscored_outputs,
        )

    def _whole_run(self, sample: Sample) -> Batch:
        if self.batch_size not in (1, self.fixed_batch):
            problem = f"The sample already has every axis of the model, so `batch_size` cannot be {self.batch_size}."
            raise SettingError(problem, "Set `batch_size: 1`.", sample.where, key=("batch_size",))
        rows = count_rows(sample.inputs)
        labels = None if sample.label is None else np.atleast_1d(sample.label)
        return Batch(sample.inputs, rows, labels, sample.token_mask, label_mapping=sample.label_mapping)


def _bytes(sample: Sample) -> int:
    return sum(array.nbytes for array in sample.inputs.values())
