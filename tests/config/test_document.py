import random

import pytest
import yaml

from np_cli.config.document import MAX_BYTES, load_document, parse_document
from np_cli.config.problems import Problems
from np_cli.errors import InputError


def read(text):
    problems = Problems()
    document = parse_document(text, "f.yaml", problems)
    problems.raise_any()
    return document


def random_value(rng, depth):
    kind = rng.choice(["text", "text", "null", "list", "mapping"] if depth else ["text"])
    if kind == "list":
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == "mapping":
        return {random_value(rng, 0): random_value(rng, depth - 1) for _ in range(rng.randrange(4))}
    return None if kind == "null" else rng.choice(["no", "null", "1e3", "a: b", "é#", "", "010", "[x]", "two\nlines"])


@pytest.mark.parametrize("flow", [False, True])
def test_whatever_pyyaml_writes_reads_back(flow):
    rng = random.Random(0)
    for _ in range(200):
        value = random_value(rng, 4)
        assert read(yaml.safe_dump([value, value], default_flow_style=flow)).root == [value, value]


def test_values_know_their_lines():
    document = read("a:\n  - x\n\n  - b: 1\n    c: 2\n")
    assert document.at("a", 1, "c").where == "f.yaml:5"
    assert document.at("a", 1, "absent").where == "f.yaml:4"


def test_a_dash_alone_is_an_empty_row():
    document = read("a:\n  -\n  - x\n  - # later\n  - null\n  - ''\n  -\n")
    assert document.root == {"a": ["x", None, ""]}
    assert document.at("a", 1).where == "f.yaml:5"


def test_merge_keys_mean_what_they_mean_to_pyyaml():
    text = "a: &a {x: p, y: q}\nb: &b {x: r, z: s}\nc: {<<: [*a, *b], y: t}\n"
    assert read(text).root == yaml.safe_load(text)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20))
DEEP_BY_ALIAS = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("a:\n\tb: 1\n", 2, "tab"),
        ("```yaml\na: 1\n```\n", 1, "Markdown"),
        ("a: 1\nb:\xa02\nc: 3\n", 2, "no-break"),
        ("a: 1\nb: 2\na: 3\n", 3, "also at f.yaml:1"),
        ("a: [1\nb: 2\n", 2, "from line 1"),
        ("a: !!python/name:os.getcwd x\n", 1, "tag"),
        ("a: 1\nb: [INPUT_MODEL, GRAPH_QUANTIZE[0]]\n", 2, "cannot read an index"),
        ("a: &a [*a]\n", 1, "refers to nothing"),
        ("a: 1\n---\nb: 2\n", 3, "second"),
        ("a: 1\nb: \x01\n", 2, "control"),
        ("a: " + "[" * 5000, 1, "limit of 32"),
        (DEEP_BY_ALIAS, 33, "limit of 32"),
        (BOMB, 6, "limit of 100,000"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_yaml_is_refused_at_its_line(text, line, words):
    with pytest.raises(InputError, match=words) as refusal:
        read(text)
    assert refusal.value.where == f"f.yaml:{line}"
    assert refusal.value.fix


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "f.yaml").write_bytes(b"\xef\xbb\xbfa:\r\n  b: 1\r\n")
    assert load_document(tmp_path / "f.yaml", Problems()).root == {"a": {"b": "1"}}


@pytest.mark.parametrize(("content", "words"), [(b"#" * (MAX_BYTES + 1), "larger"), (b"a: \xff", "UTF-8")], ids=[0, 1])
def test_a_file_that_is_not_yaml_text_is_refused(tmp_path, content, words):
    (tmp_path / "f.yaml").write_bytes(content)
    with pytest.raises(InputError, match=words):
        load_document(tmp_path / "f.yaml", Problems())
