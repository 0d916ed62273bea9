import csv
import io
import random

import pytest
from markdown_it import MarkdownIt

from np_cli.report.documents import render_csv, render_markdown
from np_cli.report.model import read_report
from tests.experiments import np
from tests.report.edits import stored


def inline_tokens(markdown):
    parsed = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    return [token.children for token in parsed if token.type == "inline"]


def test_markdown_holds_the_terminals_cells(graphs):
    markdown = np(graphs["sweep"], "report", "--format", "Markdown").out
    cells = ["".join(token.content for token in tokens) for tokens in inline_tokens(markdown)]
    terminal = np(graphs["sweep"], "report").out
    assert cells[0] == "tiny/sweep"
    assert "graph_quantize[0].mixed_precision.by_name" in cells
    assert [cell for cell in cells[cells.index("Trials") :] if cell.split("<br>")[0] not in terminal] == []


def test_any_name_stays_text_in_markdown(graphs):
    report, generator = read_report(graphs["ffn"]), random.Random(0)
    pieces = [*"\\`*_[]()<>|~&$#!-. a1", "<b>", "&amp;", "__", "http://a.b", "[a](b)"]
    for _ in range(200):
        name = "".join(generator.choices(pieces, k=8)).strip()
        step = report.steps[0].model_copy(update={"id": name, "highlights": []})
        found = inline_tokens(
            render_markdown(report.model_copy(update={"experiment": name, "steps": [step], "warnings": []}))
        )
        for tokens in (found[0], found[-5]):  # the heading, and the step's first cell
            assert [(token.type, token.content) for token in tokens] == [("text", name)]


def test_csv_has_a_row_of_exact_numbers_for_each_trial(graphs):
    trials = stored(graphs["sweep"])["trials"]
    rows = list(csv.DictReader(io.StringIO(np(graphs["sweep"], "report", "--format", "csv").out)))
    assert [(row["trial"], row["status"]) for row in rows] == [(str(each["trial"]), each["status"]) for each in trials]
    snr, accuracy = trials[1]["evaluate"][0]["metrics"]
    assert float(rows[1]["OUTPUT_MODEL.SNR"]) == snr["value"]
    assert float(rows[1]["OUTPUT_MODEL.TOP1_ACCURACY.difference_low"]) == accuracy["difference_interval"][0] < 0
    assert (rows[2]["OUTPUT_MODEL.SNR"], rows[2]["error"]) == ("", trials[2]["error"])
    alone = np(graphs["sweep"], "report", "--format", "csv", "--trial", "3").out
    assert list(csv.DictReader(io.StringIO(alone))) == rows[3:]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", 'a;"=1', "a\n=1"])
@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_starts_a_formula(graphs, name, separator):
    trial = read_report(graphs["sweep"]).trials[2]
    text = render_csv(trial.model_copy(update={"experiment": name, "error": name, "settings": {name: name}}))
    cells = [cell.strip() for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
    assert [cell for cell in cells if cell.startswith(tuple("=+-@"))] == []


def test_a_search_gives_its_estimates_as_such(checkpoints):
    best = stored(checkpoints["search"])["steps"][0]["summary"]["best"]
    [row] = csv.DictReader(io.StringIO(np(checkpoints["search"], "report", "--format", "csv").out))
    assert float(row["best.estimated_tokens_per_second"]) == best["decode_tokens_per_second"]
    assert np(checkpoints["search"], "report").out.splitlines()[-1].startswith("Weights: ")


def test_one_trial_has_a_whole_page(graphs):
    page = np(graphs["sweep"], "report", "--trial", "3", "--format", "html").out
    assert "<title>tiny/sweep, trial 3" in page and "Error by layer" in page
