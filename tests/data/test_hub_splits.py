"""Folders in the hub's layout. The datasets library's own slices are the oracle."""

import io

import datasets
import huggingface_hub
import numpy as np
import pyarrow.parquet
import pytest
import soundfile

from np_cli.data.descriptions import DataSource
from np_cli.data.formats import DataFormat, list_files
from np_cli.data.hub_splits import HubSplit, fetched
from np_cli.data.label_files import read_transcripts
from np_cli.data.rows import class_label_names, open_rows
from np_cli.errors import InputError
from np_cli.workspace.experiment import load_project
from np_cli.workspace.layout import find_workspace
from tests.experiments import np as np_command
from tests.tiny_models import write_image, write_linear

CARD = """---
configs:
- config_name: films
  data_files: [{split: train, path: films/train-*}, {split: test, path: films/test-*}]
- config_name: books
  data_files: [{split: train, path: books/*}]
---
"""


@pytest.fixture(autouse=True)
def _own_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def write_table(path, columns, features):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, schema=datasets.Features(features).arrow_schema), path)


@pytest.fixture
def reviews(tmp_path):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}
    shards = {"films/train-0": range(70), "films/train-1": range(70, 100), "films/test-0": range(5), "books/a": [7]}
    for name, rows in shards.items():
        columns = {"text": [f"{name} {row}" for row in rows], "label": [row % 2 for row in rows]}
        write_table(tmp_path / "reviews" / f"{name}.parquet", columns, features)
    (tmp_path / "reviews" / "README.md").write_text(CARD)
    return tmp_path / "reviews"


def copy_of(folder, split, subset=None):
    return fetched(HubSplit(str(folder), split, subset), DataSource(folder)).path


def rows_of(path):
    return [values for _, values in open_rows(path, ())[1]()]


@pytest.mark.parametrize("split", ["test", "train[:8]", "train[65:75]", "train[-3:]", "train[10%:25%]", "test[:512]"])
def test_a_split_holds_the_rows_that_the_datasets_library_gives(reviews, split):
    copy = copy_of(reviews, split, "films")
    assert rows_of(copy) == datasets.load_dataset(str(reviews), "films", split=split).to_list()
    assert class_label_names(copy, "label") == ["bad", "good"]


def test_a_changed_folder_is_read_again(reviews):
    assert len(rows_of(copy_of(reviews, "train", "books"))) == 1
    (reviews / "books" / "b.parquet").write_bytes((reviews / "books" / "a.parquet").read_bytes())
    assert len(rows_of(copy_of(reviews, "train", "books"))) == 2


@pytest.mark.parametrize(
    ("split", "subset"),
    [
        ("train", None),
        ("tset", "films"),
        (None, "films"),
        ("test[9:]", "films"),
        ("test[20:30]", "films"),
        ("train[:2.5%]", "films"),
    ],
)
def test_each_refusal_names_a_setting_that_works(reviews, split, subset):
    with pytest.raises(InputError) as raised:
        copy_of(reviews, split, subset)
    key, value = next(part for part in raised.value.fix.split("`") if ": " in part).split(": ")
    assert rows_of(copy_of(reviews, **{"split": split, "subset": subset} | {key: value}))


def test_the_flags_name_both_splits(reviews, tmp_path):
    write_linear(tmp_path / "model.onnx", np.eye(2))
    flags = "--calibration reviews --calibration-split train[:9] --evaluation reviews --evaluation-split test"
    made = np_command(tmp_path, "projects", "create", "p", "--model", "model.onnx", *flags.split(), "--subset", "films")
    assert made.status == 0, made.err
    project = load_project(tmp_path / "projects" / "p", find_workspace(tmp_path))
    assert [len(rows_of(each.source.path)) for each in (project.calibration, project.evaluation)] == [9, 5]


def test_images_go_into_a_folder_for_each_class(tmp_path):
    files = [write_image(tmp_path / f"{seed}.png", seed=seed).read_bytes() for seed in range(3)]
    columns = {"img": [{"bytes": each, "path": None} for each in files], "label": [1, 0, 1]}
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "../dog", "a/b", "a_b"])}
    write_table(tmp_path / "pets/data/train-00000-of-00001.parquet", columns, features)
    kind, found = list_files(copy := copy_of(tmp_path / "pets", "train"))
    assert kind is DataFormat.IMAGES and (copy / "classes.txt").read_text().splitlines() == [
        "cat",
        "__dog",
        "a_b (2)",
        "a_b (3)",
    ]
    assert {file.read_bytes(): file.parent.name for file in found} == dict(
        zip(files, ["__dog", "cat", "__dog"], strict=True)
    )


def test_sounds_keep_their_transcripts(tmp_path):
    soundfile.write(sound := io.BytesIO(), np.zeros(800), 8000, format="FLAC")
    columns = {"audio": [{"bytes": sound.getvalue(), "path": "a.flac"}], "text": ["HELLO"]}
    features = {"audio": datasets.Audio(), "text": datasets.Value("string")}
    write_table(tmp_path / "speech/data/test-00000-of-00001.parquet", columns, features)
    kind, found = list_files(copy := copy_of(tmp_path / "speech", "test"))
    assert kind is DataFormat.AUDIO and list(read_transcripts(copy, found).values()) == ["HELLO"]
