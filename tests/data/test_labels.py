import json
import re
from unicodedata import normalize

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from np_cli.data.card import ModelCard, Port, Tokenizing, write_card
from np_cli.data.class_names import label_names
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import NO_COLUMN, Columns, DataSource, ImagePreprocess, Task
from np_cli.data.labels import NoLabelsError
from np_cli.errors import InputError
from np_cli.steps.jobs import Data, Labels
from np_cli.steps.samples import open_with_labels
from tests.tiny_models import write_image

MOODS = ("NEGATIVE", "NEUTRAL", "POSITIVE")
CLASSES = [2, 0, 1, 2]
ONE_HOT = np.eye(3)[CLASSES]
WORDS = ["[UNK]", "a", "b", "query", "passage"]


@pytest.fixture
def model(tmp_path):
    """Writes the card of a model that reads texts or arrays, or else images."""

    def write(names=MOODS, scores=("N", 3), images=False, task=None, **config):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps(config))
        port = Port("x", "float32", ("N", 3, 8, 8)) if images else Port("ids", "int64", ("N", "T"))
        names = label_names(config["id2label"], scores[-1]) if "id2label" in config else names
        text = Tokenizing(padding_is_exact=True, token_outputs=("logits",) * (scores[1] == "T"))
        outputs = (Port("logits", "float32", scores),)
        write_card(ModelCard((port,), outputs, task, names, ImagePreprocess(8), text=None if images else text), folder)
        return folder

    return write


@pytest.fixture
def data(tmp_path):
    """Writes labels in a format, with inputs beside them."""

    def write(kind, labels, feature=None, text="a"):
        path = tmp_path / f"data.{kind}"
        rows = [{"text": text, "label": label} for label in (labels.tolist() if hasattr(labels, "shape") else labels)]
        ids = np.ones((len(rows), 3), np.int64)
        if kind == "npz":
            np.savez(path, ids=ids, label=labels)
        elif kind == "npy":
            path.mkdir()
            np.save(path / "ids.npy", ids)
            np.save(path / "label.npy", labels)
        elif kind == "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        elif kind == "csv":
            path.write_text("text,label\n" + "".join(f'{text},"{label}"\n' for label in labels))
        elif kind == "parquet":
            metadata = feature and {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), path)
        else:
            for index, label in enumerate(labels):
                write_image(path / str(label) / f"{index}.png")
        return path

    return write


def read(folder, path, **description):
    batches = open_samples(DataSource(path, **description), folder, labelled=True, batch_size=2).batches()
    return [label for batch in batches for label in batch.labels.tolist()]


def class_label(*names):
    return {"names": names, "_type": "ClassLabel"}


def proposed(error, key):
    return yaml.safe_load(re.search(rf"{key}: \{{.*\}}", error.fix)[0])[key]


@pytest.mark.parametrize("kind", ["npz", "npy", "jsonl", "parquet", "csv"])
@pytest.mark.parametrize("vectors", [ONE_HOT, ONE_HOT.astype(int), ONE_HOT * 0.9 + 0.1 / 3, ONE_HOT * 0.1 + 0.3])
def test_one_hot_smoothed_and_soft_labels_are_their_class(model, data, kind, vectors):
    assert read(model(), data(kind, vectors)) == CLASSES


@pytest.mark.parametrize(("scores", "names"), [(("N", 3, 1, 1), ()), (("N", "C"), ()), (("N", 3), ("1", "2", "3"))])
def test_one_hot_labels_fit_any_classifier(model, data, scores, names):
    assert read(model(names, scores), data("npz", ONE_HOT[:, None].astype(bool))) == CLASSES


@pytest.mark.parametrize("kind", ["npz", "jsonl"])
def test_multi_label_targets_stay_a_decision_for_each_class(model, data, kind):
    targets = np.array([[0, 0, 1], [0, 0, 0], [1, 1, 0]])
    assert read(model(), data(kind, targets)) == targets.tolist()
    assert read(model(problem_type="multi_label_classification"), data(kind, ONE_HOT)) == ONE_HOT.tolist()


def test_a_label_for_each_token_is_not_one_hot(model, data):
    tagger = model(scores=("N", "T", 3))
    assert read(tagger, data("npz", ONE_HOT)) == ONE_HOT.tolist()
    assert read(tagger, data("npz", np.array([[[0, 0, 1], [0, 1, 0], [0, 0, 0]]]))) == [[2, 1, -100]]
    assert read(tagger, data("jsonl", [[[0, 0, 1], [0, 1, 0]]], text="a b")) == [[2, 1]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [([0, 0, 0], "has no class"), ([0.5, 0.5, 0], "equally likely"), ([3, -1, 0], "no probabilities"), (1, "3 values")],
)
def test_an_ambiguous_vector_is_named(model, data, odd, message):
    with pytest.raises(InputError, match=f"jsonl:2.*{message}"):
        read(model(), data("jsonl", [[0, 1, 0], odd]))


@pytest.mark.parametrize(
    ("own", "names", "expected"),
    [
        (("positive", "neutral", "negative"), MOODS, [2, 1, 0]),
        (("pos", "neg", "neu"), MOODS, [2, 0, 1]),
        (("bad", "fine", "good"), MOODS, [0, 1, 2]),
        (("pos", "neg", "neu"), ("LABEL_0", "LABEL_1", "LABEL_2"), [0, 1, 2]),
        (("1", "2", "3"), (), [0, 1, 2]),
        (("1", "10", "2"), ("1", "2", "10"), [0, 2, 1]),
        (("neg", "pos"), MOODS, [0, 2]),
    ],
)
def test_parquets_class_names_say_what_its_numbers_mean(model, data, own, names, expected):
    assert read(model(names), data("parquet", [*range(len(own)), -1], class_label(*own))) == [*expected, -100]


@pytest.mark.parametrize("wrap", [lambda feature: {"feature": feature, "_type": "Sequence"}, lambda feature: [feature]])
def test_parquets_class_names_apply_to_each_word(model, data, wrap):
    path = data("parquet", [[0, 1, 0], [2, -1, 0]], wrap(class_label("O", "B-LOC", "B-PER")), text=["a", "b", "a"])
    assert read(model(("O", "B-PER", "B-LOC"), ("N", "T", 3)), path) == [[0, 2, 0], [1, -100, 0]]


def test_class_names_that_partly_contradict_the_model_need_a_map(model, data):
    path = data("parquet", [0, 1, 2], class_label("positive", "meh", "bad"))
    with pytest.raises(InputError, match="'meh' is not among") as caught:
        read(model(), path)
    assert proposed(caught.value, "label_map") == {"positive": 2, "meh": "<class>", "bad": "<class>"}
    assert read(model(), path, label_map={"meh": 1, "bad": 0}) == [2, 1, 0]
    assert read(model(), path, label_map={"0": 2, "1": 0, "2": 1}) == [2, 0, 1]


@pytest.mark.parametrize(
    ("ids", "count", "expected"),
    [
        ("123", 3, ("a", "b", "c")),
        ("123", None, ("a", "b", "c")),
        ("123", 4, ("LABEL_0", "a", "b", "c")),
        ("025", 3, ("a", "b", "c")),
        ("023", 4, ("a", "LABEL_1", "b", "c")),
        ("210", 3, ("c", "b", "a")),
    ],
)
def test_id2label_may_count_from_one_or_have_gaps(ids, count, expected):
    assert label_names(dict(zip(ids, "abc", strict=True)), count) == expected


@pytest.mark.parametrize(
    ("labels", "expected"), [(["c", "a"], [2, 0]), ([1, 2], [0, 1]), ([3, 1, 2], [2, 0, 1]), ([0, 2], [0, 2])]
)
def test_numbers_follow_an_id2label_that_counts_from_one(model, data, labels, expected):
    assert read(model(id2label={"1": "a", "2": "b", "3": "c"}), data("csv", labels)) == expected


@pytest.mark.parametrize("kind", ["npz", "csv", "images"])
def test_data_may_count_from_one(model, data, kind):
    assert read(model(images=kind == "images"), data(kind, [1, 2, 3, 3])) == [0, 1, 2, 2]


@pytest.mark.parametrize(("names", "labels"), [(MOODS, [-1, 0, 1]), (MOODS, [1, 2, 3]), (("1", "2", "3"), [0, 1])])
def test_a_proposed_map_assumes_no_number_when_one_is_in_doubt(model, data, names, labels):
    with pytest.raises(InputError) as caught:
        read(model(names), data("csv", labels))
    assert proposed(caught.value, "label_map") == {str(label): "<class>" for label in labels}


@pytest.mark.parametrize("kind", ["csv", "npz", "images"])
@pytest.mark.parametrize(("in_model", "in_data"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_composed_and_decomposed_names_are_one(model, data, kind, in_model, in_data):
    folder = model([normalize(in_model, name) for name in ("rosé", "grün", "blå")], images=kind == "images")
    path = data(kind, [normalize(in_data, name) for name in ("Blå", "rosé", "vért")])
    assert read(folder, path, label_map={normalize(in_model, "vért"): 1}) == [2, 0, 1]


@pytest.mark.parametrize(
    ("listing", "folders", "expected"),
    [
        ("blues\ngreen\nred", ["blues", "green", "red"], [2, 1, 0]),
        ("n1 blue\nn2 green\nn3 red", ["n1", "n3"], [2, 0]),
        ("blue\ngreen\nred", ["0", "2"], [2, 0]),
        (normalize("NFD", "red\ngrün\nblå"), ["blå", "grün"], [2, 1]),
    ],
)
def test_classes_txt_never_overrules_the_model(model, data, tmp_path, listing, folders, expected):
    (tmp_path / "classes.txt").write_text(listing)
    assert read(model(("red", "green", "blue"), images=True), data("images", folders)) == expected


@pytest.mark.parametrize("listing", ["azure\ngreen\nred", "azure\ngreen", "azure,2\nlime,1\nrose,0"])
def test_a_line_number_does_not_count_where_the_list_differs(model, data, tmp_path, listing):
    (tmp_path / "classes.txt").write_text(listing)
    with pytest.raises(InputError, match=r"classes\.txt"):
        read(model(("red", "green", "blue"), images=True), data("images", ["azure", "green"]))


def test_folders_of_splits_are_not_offered_as_classes(model, data):
    with pytest.raises(InputError, match=r"Set `path` to .*data\.images/test\.$"):
        read(model(images=True), data("images", ["test/negative", "train/negative"]))


def test_default_metrics_do_not_pass_over_unusable_labels(model, data):
    samples = Data(DataSource(data("images", ["negative", "happy"])))
    with pytest.raises(InputError, match="'happy' is not among"):
        open_with_labels(samples, model(images=True), Labels.WELCOME)
    assert open_with_labels(samples, model((), images=True, task=Task.EMBEDDINGS), Labels.WELCOME)[1:] == (False, [])


def test_withheld_labels_are_no_labels(model, data):
    samples = Data(DataSource(data("parquet", [-1, -1], class_label(*MOODS))))
    _, labelled, [warning] = open_with_labels(samples, model(), Labels.WELCOME)
    assert not labelled and "unlabelled" in warning
    with pytest.raises(NoLabelsError):
        open_with_labels(samples, model(), Labels.NEEDED)


@pytest.mark.parametrize(
    "table",
    [
        "search,passage\nquery,passage a\n",
        "passage,search,label\npassage a,query,1\n",
        "query,text,label\nquery,passage a,1\n",
        "id,search,passage,relevant\n1,query,passage a,1\n2,query,b,1\n",
    ],
)
def test_the_proposed_columns_keep_both_texts(model, tmp_path, table):
    (path := tmp_path / "pairs.csv").write_text(table)
    with pytest.raises(InputError) as caught:
        open_samples(DataSource(path), model())
    columns = Columns(**proposed(caught.value, "columns"))
    batch = next(open_samples(DataSource(path, columns), model()).batches())
    assert [WORDS[token] for token in batch.inputs["ids"][0]] == ["query", "passage", "a"]


@pytest.mark.parametrize("header", ["passage,query", "Context,Question", "document,query"])
def test_a_query_and_its_passage_are_a_pair_in_that_order(model, tmp_path, header):
    (path := tmp_path / "pairs.csv").write_text(f"{header}\npassage a,query\n")
    batch = next(open_samples(DataSource(path), model()).batches())
    assert [WORDS[token] for token in batch.inputs["ids"][0]] == ["query", "passage", "a"]


def test_a_second_text_is_dropped_only_by_choice(model, tmp_path):
    (path := tmp_path / "a.csv").write_text("headline,text,author,label\nwhat a film,a b,Ann Lee,1\n")
    with pytest.raises(InputError, match="text under 'headline'\\."):
        open_samples(DataSource(path), model())
    [warning] = open_samples(DataSource(path, Columns("text")), model()).warnings
    assert "'headline'" in warning
    assert not open_samples(DataSource(path, Columns("text", NO_COLUMN)), model()).warnings
