import re
import subprocess
from pathlib import Path

import numpy
import pytest

from benchmarks import __main__ as command
from benchmarks import harness, headlines
from benchmarks.harness import Comparison

SCRIPTS = Path(command.__file__).parent


def latency(subject, np, peer):
    return Comparison(subject, "Latency, ms", np, peer, "a peer", "lower")


@pytest.fixture
def page(tmp_path, monkeypatch):
    """A copy of the page, and no results."""
    (tmp_path / "page.md").write_text(command.PAGE.read_text())
    monkeypatch.setattr(command, "PAGE", tmp_path / "page.md")
    monkeypatch.setenv(headlines.FOLDER_VARIABLE, str(tmp_path / "results"))
    return tmp_path / "page.md"


def test_the_page_shows_the_saved_results():
    files, text = list(SCRIPTS.glob("results/*")), command.PAGE.read_text()
    assert headlines.with_tables(text, files) == text, "Run `python -m benchmarks --table`."


def test_the_command_knows_every_script_that_records():
    recording = {path.stem for path in SCRIPTS.glob("*.py") if re.search(r"(?<!def )\brecord\(", path.read_text())}
    assert recording == set(command.COMPARISONS)


def test_parts_of_a_benchmark_add_up_and_each_ratio_favours_the_better_figure(page):
    harness.record("costs", [latency("A", 1, 1), latency("B", 40.0, 30.0)])
    accuracy = Comparison(
        "A", "Top-1", numpy.float32(88.25), 88.75, "a peer", "higher", ratio=False, machine="Other", original=89
    )
    harness.record("costs", [latency("A", 0.012346, 0.024692), accuracy])
    command.main(["--table"])
    rows = """
| A | Latency, ms |  | 0.01235 | 0.02469 | 2.00x | a peer |
| B | Latency, ms |  | 40 | 30 | 0.75x | a peer |
"""
    assert f"{rows}\nMeasured on {harness.machine()}.\n" in page.read_text()
    assert "| A | Top-1 | 89 | 88.25 | 88.75 | -0.5 | a peer |\n\nMeasured on Other.\n" in page.read_text()


def test_a_rerun_replaces_a_scripts_rows_unless_it_fails(page, tmp_path, monkeypatch):
    def script(arguments, env):
        name = arguments[2].removeprefix("benchmarks.")
        headlines.save(Path(env[headlines.FOLDER_VARIABLE], f"{name}.json"), [latency(f"new {name}", 1, 2)])
        return subprocess.CompletedProcess(arguments, returncode=name == "costs")

    for name in ("costs", "decode", "refine"):
        harness.record(name, [latency(f"old {name}", 1, 2)])
    monkeypatch.setattr(command.subprocess, "run", script)
    with pytest.raises(SystemExit, match=r"earlier rows: costs\."):
        command.main(["--data", str(tmp_path), "--only", "costs", "decode"])
    assert re.findall(r"\| ((?:old|new) \w+) \|", page.read_text()) == ["old costs", "new decode", "old refine"]


def test_a_missing_option_stops_it_before_any_script(page, tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main(["--data", str(tmp_path)])
    assert "llm_quantize needs --peers" in capsys.readouterr().err


def test_a_wide_table_gives_each_model_one_line_and_a_new_peer_replaces_the_old(page):
    score = Comparison("A", "F1", 0.9, 0.8, "a peer", "higher", ratio=False, original=0.95)
    harness.record("graph_quantize", [score, latency("A", 9.0, 9.0)])
    harness.record("graph_quantize", [Comparison("A", "Latency, ms", 10.0, 12.5, "another", "lower", original=20.0)])
    command.main(["--table"])
    assert "\n| A | F1 | 0.950 / 0.900 / 0.800 | 20 / 10 / 12.5 | 1.25x | another |\n" in page.read_text()
