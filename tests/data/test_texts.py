import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers

from np_cli.data.card import MODEL_FILE, read_card, write_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import NO_COLUMN, Columns, DataSource, Task, TextPreprocess
from np_cli.data.formats import has_labels
from np_cli.data.tables import open_table
from np_cli.errors import InputError
from np_cli.models.onnx.session import OnnxSession
from tests.tiny_models import prepared, write_graph, write_tokenizer

# Its mean ignores the mask, so padding changes its result.
UNMASKED_MEAN = """g (int64[N,T] input_ids, int64[N,T] attention_mask, int32[N,T] token_type_ids) => (float[N,2] y) {
    e = Gather(table, input_ids)  y = ReduceMean<keepdims=0>(e, axis) }"""
ROWS = [("good , very good", 1), ('a "bad" film', 0), ("Not bad", 1)]
SST2 = Path(__file__).parents[3] / "shared/data/sst2/test.tsv"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    write_tokenizer(root / "tokenizer")
    table = np.random.default_rng(0).standard_normal((40, 2), np.float32)
    write_graph(root / "model/m.onnx", UNMASKED_MEAN, table=table, axis=np.array([1]))
    (root / "model/config.json").write_text('{"id2label": {"0": "NEGATIVE", "1": "POSITIVE"}}')
    return root


@pytest.fixture(scope="module")
def folder(root):
    return prepared(root / "model/m.onnx", preprocess=TextPreprocess(str(root / "tokenizer"), 12))


@pytest.fixture(scope="module")
def tokenizer(root):
    return transformers.AutoTokenizer.from_pretrained(root / "tokenizer")


def written(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def read(folder, path, **description):
    batches = open_samples(DataSource(path, **description), folder, labelled=True).batches()
    return [(batch.inputs["input_ids"][0].tolist(), batch.labels[0].tolist()) for batch in batches]


FILES = {
    "plain.csv": 'text,label\n"good , very good",1\n"a ""bad"" film",0\nNot bad,1\n',
    "words.CSV": 'Review,Label\r\n"good , very good",positive\r\n"a ""bad"" film", Negative\r\nNot bad,POSITIVE',
    "excel.csv": '\ufeffFilms;\n;\nTEXT;label;\ngood , very good;1.0E+00;\n;;\n"a ""bad""\nfilm";0;\nNot bad;1.0;\n\n',
    "pandas.csv": ',sentence,label\n0,"good , very good",1\n1,"a ""bad"" film",0\n2,Not bad,1\n',
    "glue.tsv": 'sentence\tlabel\ngood , very good\t1\na "bad" film\t0\nNot bad\t1\n',
    "quoted.tsv": 'sentence\tlabel\ngood , very good\t1\n"a ""bad"" film"\t0\nNot bad\t1\n',
    "lines.jsonl": "\n\n".join(json.dumps({"label": label, "text": text}) for text, label in ROWS),
}


@pytest.mark.parametrize("name", [*FILES, "rows.parquet"])
def test_every_spelling_gives_the_tokenizers_own_ids(folder, tokenizer, tmp_path, name):
    if name in FILES:
        written(tmp_path, name, FILES[name])
    else:
        rows = pyarrow.Table.from_pylist([{"text": text, "label": label} for text, label in ROWS])
        pyarrow.parquet.write_table(rows, tmp_path / name)
    assert has_labels(DataSource(tmp_path / name))
    assert read(folder, tmp_path / name) == [(tokenizer(text)["input_ids"], label) for text, label in ROWS]


@pytest.mark.parametrize("texts", [['" good', 'bad "'], ['"good" film', "bad"], ['" good', "bad"]])
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, texts):
    path = written(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [values["text"] for _, values in open_table(path, Columns()).rows()] == texts


def test_pairs_are_joined_and_truncated_as_transformers_does(folder, tokenizer, tmp_path):
    first, second = "the film is very very good and not bad", "a quick brown fox lives in paris"
    path = written(tmp_path, "pairs.csv", f"premise,hypothesis\n{first},{second}\n")
    [batch] = open_samples(DataSource(path), folder).batches()
    expected = tokenizer(first, second, truncation=True, max_length=12)
    assert {name: array[0].tolist() for name, array in batch.inputs.items()} == dict(expected)
    [alone] = open_samples(DataSource(path, Columns("premise", NO_COLUMN)), folder).batches()
    assert not alone.inputs["token_type_ids"].any()


def test_columns_and_a_label_map(folder, tmp_path):
    path = written(tmp_path, "a.csv", "who,review,verdict\nanna,good,fresh\nfox,bad,rotten\n")
    found = read(folder, path, columns=Columns("review", label="verdict"), label_map={"rotten": 0, "fresh": 1})
    assert found == [([2, 10, 3], 1), ([2, 11, 3], 0)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "text,label\ngood,1\nbad,rotten\n",
            r'(?s)a\.csv:3.*NEGATIVE.*label_map: \{"rotten": <class>, "1": 1',
        ),
        ("a.csv", "text,label\ngood,1\nbad,2\n", r"a\.csv:3.*classes are 0 to 1"),
        ("a.csv", "text,label\ngood,-1\n", "class -1"),
        ("a.csv", "text,label\ngood,0.5\n", "'0.5' is not among"),
        ("a.csv", "text,label\ngood,\n", r"a\.csv:2.*no label"),
        ("a.csv", "text,label\n,1\n", r"a\.csv:2.*no text"),
        ("a.csv", "text,label\ngood, very,1\n", r"a\.csv:2.*3 fields"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', r"a\.csv:2.*Cannot read the row"),
        ("a.csv", "good,1\nbad,0\n", "columns: {text"),
        ("a.csv", "text,verdict\ngood,1\n", "which column holds them"),
        ("a.csv", "id,stars,body\n1001,5,so good\n1002,5,bad\n", 'columns: {text: "body", label: "stars"}'),
        ("a.csv", "text,text,label\na,b,1\n", "Several columns"),
        ("a.csv", "text,label\n", "no samples"),
        ("a.csv", "", "empty"),
        ("a.csv", "text,label\ncafé,1\n".encode("cp1252"), "UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', r"a\.jsonl:2.*not valid JSON"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "surrogate"),
        ("a.jsonl", "[" * 100_000, "not valid JSON"),
        ("a.parquet", "PAR1", "Parquet"),
        ("a.xlsx", "", "kind of data file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_tables_name_the_place_and_the_cause(folder, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        open_samples(DataSource(written(tmp_path, name, content)), folder, labelled=True).check()


def test_labels_are_not_read_unless_needed(folder, tmp_path):
    [batch] = open_samples(DataSource(written(tmp_path, "a.csv", "text,label\ngood,what\n")), folder).batches()
    assert batch.labels is None


def test_where_padding_changes_results_only_equal_lengths_share_a_batch(folder, tmp_path):
    source = DataSource(written(tmp_path, "a.txt", "good\nvery bad\nfox\nthe dog\nanna\n"))
    session = OnnxSession(folder / MODEL_FILE)
    single, double = (
        [session.run(batch.inputs)["y"] for batch in open_samples(source, folder, batch_size=size).batches()]
        for size in (1, 2)
    )
    assert [len(output) for output in double] == [2, 2, 1]
    np.testing.assert_allclose(np.sort(np.concatenate(double), 0), np.sort(np.concatenate(single), 0), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"tokens": ["Annas", "lives"], "ner_tags": ["B-PER", 0]}\n{"tokens": ["a"], "ner_tags": ["O"]}'),
        ("a.csv", "text,labels\nAnnas lives,B-PER O\na,O"),
        ("a.csv", "tokens,tags\n\"['Annas', 'lives']\",\"[1, 0]\"\n['a'],[0]"),
    ],
)
def test_a_words_label_goes_to_its_first_token(folder, tmp_path, name, content):
    card = read_card(folder)
    text = replace(card.text, padding_is_exact=True)
    write_card(replace(card, task=Task.TOKEN_CLASSIFICATION, labels=("O", "B-PER"), text=text), tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    [batch] = open_samples(
        DataSource(written(tmp_path, name, content)), tmp_path, batch_size=2, labelled=True
    ).batches()
    assert batch.labels.tolist() == [[-100, 1, -100, 0, -100], [-100, 0, -100, -100, -100]]
    assert batch.token_mask.sum(axis=1).tolist() == batch.inputs["attention_mask"].sum(axis=1).tolist() == [5, 3]


def test_a_model_with_no_tokenizer_gets_a_line_to_paste(root, tmp_path):
    (tmp_path / "m.onnx").write_bytes((root / "model/m.onnx").read_bytes())
    with pytest.raises(InputError, match=r"preprocess: \{tokenizer:"):
        open_samples(DataSource(written(tmp_path, "a.txt", "good")), prepared(tmp_path / "m.onnx"))


@pytest.mark.skipif(not SST2.exists(), reason="the shared SST-2 data is absent")
def test_sst2_loads_as_it_is(folder):
    assert np.bincount([label for _, label in read(folder, SST2)]).tolist() == [428, 444]
