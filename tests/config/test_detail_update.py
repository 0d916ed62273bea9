"""`np experiments detail` on files in many layouts. PyYAML's own loader is the oracle for their values."""

import itertools
import random
import re

import pytest
import yaml

from np_cli.workspace.create import write_detail
from np_cli.workspace.experiment import load_experiment
from tests.experiments import edit, make_experiment

RUN = """\
steps:
  - advanced_quantize: {algorithm: GPTQ}
  - graph_optimize:
  - graph_quantize: {scheme: W8-A8}
evaluate: [OUTPUT_MODEL]
"""
KEPT = {
    "batch_size": 4,
    "advanced_quantize[0]": {"weight": {"group_size": 64}, "parameters": {"calibration": {"num_samples": 8}}},
    "graph_optimize[0]": {"pattern_handlers": ["PatternHandlerRemoveDropout", "PatternHandlerFuseQKV"]},
    "graph_quantize[0]": {"portable": True, "mixed_precision": {"by_name": {"a #1, {b}": None}}},
}
# These belong to another algorithm, to a search that is switched off, and to a step that has gone.
OUTDATED = {
    "advanced_quantize[0]": {"parameters": {"clip": "default", "grid_points": 10}},
    "graph_quantize[0]": {"automatic_mixed_precision": {"metric": "kld"}},
    "graph_optimize[1]": {"pattern_handlers": ["PatternHandlerRemoveDropout"]},
}


def merged(first, second):
    shared = {key: merged(first[key], second[key]) for key in first.keys() & second.keys()}
    return first | second | shared


def holds(found, wanted):
    if not isinstance(wanted, dict):
        return found == wanted
    return all(key in found and holds(found[key], value) for key, value in wanted.items())


class Typist:
    """Writes a value in a random mix of block and flow style, with numbered comments wherever YAML allows one."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()
        self.step = " " * self.random.choice((2, 3, 4))

    def comment(self):
        return f"# note {next(self.numbers)}: {self.random.choice(('why', '{a: [b', 'it’s (now so)', '}, # more'))};"  # noqa: RUF001

    def line_end(self, indent):
        beside = f" {self.comment()}" * (self.random.random() < 0.4)
        return f"{beside}\n" + self.random.choice(("", "", "\n", f"{indent}{self.comment()}\n", f"{self.comment()}\n"))

    def space(self, indent):
        return self.line_end(indent) + indent if self.random.random() < 0.3 else " "

    def shuffled(self, mapping):
        return self.random.sample(list(mapping.items()), len(mapping))

    def flow(self, value, indent):
        inner = indent + self.step
        if isinstance(value, dict):
            items = [f'"{key}":{self.space(inner)}{self.flow(item, inner)}' for key, item in self.shuffled(value)]
        elif isinstance(value, list):
            items = value
        else:
            return "null" if value is None else str(value).lower()
        body = ",".join(self.space(inner) + item for item in items) + self.space(indent or " ")
        return f"{{{body}}}" if isinstance(value, dict) else f"[{body}]"

    def block(self, mapping, indent=""):
        text, inner = "", indent + self.step
        for key, value in self.shuffled(mapping):
            text += f"{indent}'{key}':" if "#" in key else f"{indent}{key}:"
            if not isinstance(value, dict | list) or self.random.random() < 0.35:
                text += f" {self.flow(value, inner)}{self.line_end(indent)}"
            elif isinstance(value, dict):
                text += self.line_end(inner) + self.block(value, inner)
            else:
                dash = self.random.choice((indent, inner))
                text += "\n" + "".join(f"{dash}- {item}{self.line_end(dash)}" for item in value)
        return text

    def file(self, root):
        text = self.flow(root, "") + self.line_end("") if self.random.random() < 0.2 else self.block(root)
        return self.random.choice(("", "---\n", f"{self.comment()}\n")) + self.random.choice((text, text.rstrip("\n")))


@pytest.fixture
def folder(tmp_path):
    return make_experiment(tmp_path, RUN)


@pytest.mark.parametrize("seed", range(12))
def test_every_comment_value_and_line_end_is_kept(folder, seed):
    typist, path, real = Typist(seed), folder / "run.detail.yaml", folder.parent / "shared.yaml"
    root = {"version": 1, "detail": merged(KEPT, OUTDATED)}
    text, mode = typist.file(root), typist.random.choice((0o600, 0o640, 0o755))
    bom, line_end = typist.random.choice(("", "\ufeff")), typist.random.choice(("\n", "\r\n", "\r"))
    assert yaml.safe_load(text) == root
    real.write_bytes((bom + text.replace("\n", line_end)).encode())
    real.chmod(mode)
    path.symlink_to(real)

    write_detail(folder)

    after = real.read_bytes().decode()
    notes = r"# note \d+: [^;]*;"
    assert sorted(re.findall(notes, after)) == sorted(re.findall(notes, text))
    assert (set(re.findall(r"\r\n|\r|\n", after)), after.startswith("\ufeff")) == ({line_end}, bool(bom))
    assert (path.is_symlink(), real.stat().st_mode & 0o777) == (True, mode)
    detail = yaml.safe_load(after)["detail"]
    assert holds(detail, KEPT)
    assert "damping" in detail["advanced_quantize[0]"]["parameters"]
    assert load_experiment(folder).recipe.batch_size == 4  # so whatever was outdated has gone
    write_detail(folder)
    assert real.read_bytes().decode() == after


def test_each_line_keeps_its_own_end(folder):
    (path := folder / "run.detail.yaml").write_bytes(b"# one\r\n# two\ndetail:\r\n  batch_size: 2\r\n")
    write_detail(folder)
    assert path.read_bytes().startswith(b"# one\r\n# two\ndetail:\r\n  batch_size: 2\r\n  gpu_device")


def test_only_the_lines_that_np_wrote_go_with_an_algorithm(folder):
    path = write_detail(folder)[0]
    edit(path, "(now 0.01)", "(now 0.01) try 0.1")
    edit(folder / "run.yaml", "GPTQ", "AWQ")
    text = write_detail(folder)[1].text
    assert "try 0.1" in text and "sweeps" not in text


def test_a_block_that_is_an_alias_is_left_as_it_is(folder):
    edit(folder / "run.yaml", "evaluate:", "  - graph_quantize: {automatic_mixed_precision: GREEDY}\nevaluate:")
    mine = "detail:\n  graph_quantize[0]: &same {portable: true}\n  graph_quantize[1]: *same\n"
    (folder / "run.detail.yaml").write_text(mine)
    assert write_detail(folder)[1].text.startswith(mine)
