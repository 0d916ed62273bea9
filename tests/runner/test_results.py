import json

import pytest

from np_cli.report.model import read_report
from np_cli.report.page import render_page
from np_cli.report.tables import slowdown
from np_cli.summaries.profile import Latency
from tests.experiments import np


@pytest.mark.parametrize(("median", "words"), [(9, None), (10.5, "within the spread"), (20, "20 ms against 10 ms")])
def test_a_slower_result_is_called_slower(first_run, median, words):
    entry = read_report(first_run[0]).profile[0]
    before, after = (
        entry.model_copy(update={"latency_ms": Latency(median=value, mean=value, p90=value + 1)})
        for value in (10, median)
    )
    warning = slowdown(before, after)
    assert warning is None if words is None else "slower than its input" in warning and words in warning


def test_names_stay_text_in_the_page_and_the_terminal(finished):
    text = "<script>alert(1)</script> [red]x[/blue] \x1b[2J"
    report = json.loads((finished / "report.json").read_text())
    report["steps"][0] |= {"id": text, "warnings": [text], "summary": {text: [{text: text}]}}
    (finished / "report.json").write_text(json.dumps(report))
    page, terminal = render_page(read_report(finished)), np(finished, "report").out
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert terminal.count("[red]x[/blue] \\x1b[2J") == 3
    assert "\x1b[2J" not in terminal


def test_a_number_that_is_not_finite_is_written_as_null(first_run):
    report = read_report(first_run[0])
    report.steps[0].summary["check"] = {"snr": [float("nan"), float("inf")]}
    assert json.loads(report.model_dump_json())["steps"][0]["summary"]["check"] == {"snr": [None, None]}


def test_the_closing_table_takes_the_timing_that_bears_its_heading(first_run):
    report = read_report(first_run[0])
    before, after = report.profile
    alias = after.model_copy(update={"model": "GRAPH_QUANTIZE"})
    assert report.model_copy(update={"profile": [before, alias, after]}).before_and_after() == (before, after)
    assert report.model_copy(update={"profile": [before, alias]}).before_and_after() == (before, alias)
