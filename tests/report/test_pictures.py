import subprocess
import sys

import matplotlib
import pytest

from np_cli.report import drawing
from np_cli.report.model import read_report
from np_cli.report.page import render_page
from tests.experiments import np


def test_a_cached_run_draws_nothing(project, monkeypatch):
    page = project / "int8" / "report.html"
    pictures = page.read_text().count("<svg")
    page.unlink()
    monkeypatch.setattr(drawing, "draw", None)
    assert np(page.parent, "run").status == 0
    assert page.read_text().count("<svg") == pictures == 3


def test_only_drawing_imports_matplotlib():
    commands = ", ".join(f"np_cli.cli.commands.{name}" for name in ("run", "report", "experiments"))
    script = f"import sys, {commands}; print(*{{'matplotlib', 'torch'}} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split() == []


@pytest.mark.parametrize("damage", ['{"cut sh', "[1]", "null"])
def test_kept_pictures_never_change_the_page(graphs, tmp_path, damage):
    first, second, kept = read_report(graphs["unmet"]), read_report(graphs["ffn"]), tmp_path / "kept.json"
    kept.write_text(damage)
    render_page(first, kept)
    assert render_page(second, kept) == (graphs["ffn"] / "report.html").read_text()


def test_the_callers_matplotlib_settings_are_neither_used_nor_changed(graphs):
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert render_page(read_report(graphs["ffn"])) == (graphs["ffn"] / "report.html").read_text()
        assert matplotlib.rcParams["font.size"] == 30
