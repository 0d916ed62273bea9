"""The page as Chromium shows it."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from np_cli.report.model import Report
from np_cli.report.page import render_page
from tests.report.edits import HOSTILE, ended_early, released, stored, with_hostile_names, with_many_modules

CHROMIUM = shutil.which("chromium")
# The texts of each picture that reach outside it.
CLIPPED = """() => [...document.querySelectorAll('svg text')].filter(text => {
    const own = text.getBoundingClientRect(), frame = text.closest('svg').getBoundingClientRect();
    return own.width && (own.left < frame.left - 2 || own.right > frame.right + 2 || own.bottom > frame.bottom + 2);
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser, tmp_path):
    """Every page must load nothing, log nothing, and fit a phone."""

    @contextmanager
    def open_page(source):
        path = source / "report.html" if isinstance(source, Path) else tmp_path / "page.html"
        if isinstance(source, Report):
            path.write_text(render_page(source), encoding="utf-8")
        page, requests, messages = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: messages.append(str(message)))
        page.goto(path.as_uri())
        yield page
        assert page.evaluate(CLIPPED) == []
        ids = page.eval_on_selector_all("[id]", "all => all.map(each => each.id)")
        assert len(ids) == len(set(ids))
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert (requests, messages) == ([path.as_uri()], [])
        page.close()

    return open_page


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def test_a_graphs_page_starts_with_its_verdict(opened, graphs):
    fields = stored(graphs["int8"])
    before, after = (fields["checkpoints"][name]["size_bytes"] for name in ("INPUT_MODEL", "OUTPUT_MODEL"))
    low, high = fields["evaluate"][0]["metrics"][1]["difference_interval"]
    with opened(graphs["int8"]) as page:
        assert texts(page, ".card h2") == ["Speed", "Size", "TOP1_ACCURACY"]
        assert page.locator(".cards").bounding_box()["y"] < 200
        _, size, accuracy = texts(page, ".card")
        assert f"{before / after:.2f}\N{MULTIPLICATION SIGN} smaller" in size
        assert f"{100 * low:+.2f} to {100 * high:+.2f}, on 40 samples" in accuracy.replace("\N{MINUS SIGN}", "-")
        assert "Every requirement is met." in texts(page, ".notice")
        assert texts(page, "section > h2")[1:5] == [
            "Steps", "Error by layer", "Precision of each module", "Time by operator"
        ]  # fmt: skip
        assert texts(page, "#precision .strips code") == ["hidden", "classifier"]
        for entry, figure in zip(fields["profile"], page.locator("#operators figure").all(), strict=True):
            assert {each["operator"] for each in entry["operators"]} <= set(texts(figure, "text"))


def test_what_was_not_measured_or_not_met_is_said(opened, graphs):
    with opened(graphs["unmet"]) as page:
        assert texts(page, "h1 .chip") == ["requirement not met"]
        assert "must be at least 150" in texts(page, ".problem")[0]
        assert texts(page, ".card .figure")[0] == "Not measured"


@pytest.mark.parametrize(("status", "error"), [("failed", "The disk is full."), ("cancelled", None)])
def test_a_run_that_ended_early_has_no_verdict(opened, graphs, status, error):
    with opened(ended_early(graphs["int8"], status, error)) as page:
        assert texts(page, ".card") == []
        assert texts(page, ".problem") == ([error] if error else [])
        assert texts(page, "#steps > .stage .chip") == ["succeeded", status]


def test_a_sweep_plots_the_trials_that_finished(opened, graphs):
    with opened(graphs["sweep"]) as page:
        assert texts(page, "#trials .chip") == ["succeeded", "requirement not met", "failed", "succeeded"]
        assert texts(page, ".card h2")[0] == "Smallest: trial 0"  # trial 1 is smaller, but misses the requirement
        drawn = set(texts(page.locator("#front figure").first, "text"))
        assert {"0", "1", "3", "Front", "Not met", "Input model", "TOP1_ACCURACY"} <= drawn
        assert "2" not in drawn


def test_ffns_have_their_precisions_and_errors(opened, graphs):
    with opened(graphs["ffn"]) as page:
        assert texts(page, ".legend li") == ["int8: 12 modules, 100.0% of weights"]
        assert texts(page, "#precision .strips code") == ["qkv*", "proj*", "up*", "down*"]
        assert "SNR of its output, dB" in texts(page, "#error text")


def test_a_checkpoint_has_its_blocks_and_weights(opened, checkpoints):
    modules = stored(checkpoints["gptq"])["steps"][0]["summary"]["modules"]
    worst = min((each for each in modules if each["weight_snr_db"]), key=lambda each: each["weight_snr_db"])
    with opened(checkpoints["gptq"]) as page:
        assert page.locator("#error figure").count() == 2
        assert texts(page.locator("#error .table").last, "td")[0] == worst["name"]
        assert "model.layers.*.mlp.up_proj" in texts(page, ".strips code")


def test_the_roofline_is_called_an_estimate(opened, checkpoints):
    with opened(checkpoints["roofline"]) as page:
        assert texts(page, ".card h2") == ["Decoding, estimated", "Weights"]
        assert {"Memory, 3.35 TB/s", "BF16", "FP8", "Native", "Fastest"} <= set(texts(page, "#roofline text"))


def test_a_search_is_drawn_on_the_roofline(opened, checkpoints):
    summary = stored(checkpoints["search"])["steps"][0]["summary"]
    with opened(checkpoints["search"]) as page:
        assert texts(page, ".card .figure")[2] == f"{summary['best']['drop']:.3g} nats"
        drawn = texts(page.locator("#roofline figure").nth(1), "text")
        assert {"Passed", "Failed", "Chosen", "1", "2"} <= set(drawn)
        rows = page.locator("#roofline .table").first.locator("tbody tr").all()
        assert [texts(row, "td")[2] for row in rows] == [each["label"] for each in summary["evaluations"]]


def test_a_search_that_found_nothing_finite_still_has_a_page(opened, checkpoints):
    fields = stored(checkpoints["search"]) | {"status": "requirement_not_met"}
    fields["steps"][0]["summary"]["best"] = None
    for each in fields["steps"][0]["summary"]["evaluations"]:
        each |= {"value": float("nan"), "drop": float("inf"), "drop_interval": [float("inf")] * 2, "passed": False}
    with opened(Report.model_validate(fields)) as page:
        assert texts(page, ".card") == []
        assert "↑ undefined" in texts(page, "#roofline text")


def test_each_component_has_its_own_modules_and_kernels_have_their_labels(opened):
    with opened(released("components")) as page:
        assert texts(page, "#precision h3") == ["graph_quantize[0], encoder", "graph_quantize[0], decoder"]
        kernels = texts(page, "#steps th")
        assert kernels.count("static INT8 matmul") == 2 and "static integer product" not in kernels


def test_what_was_not_delegated_is_listed(opened):
    report = released("xnnpack")
    report.steps[-1].summary["not_delegated"] = [{"operator": "erf", "count": 5, "modules": list("abcde")}]
    with opened(report) as page:
        assert texts(page, ".table:has-text('Not delegated to XNNPACK') td") == ["erf", "5", "a, b, c and 2 more"]
        assert "emulated in PyTorch" in page.text_content("#error")
        assert "does not time single operators" in page.text_content("#operators")


def test_names_stay_text(opened, graphs):
    with opened(with_hostile_names(graphs["int8"])) as page:
        assert page.locator("img, script, [onerror], svg b, svg i").count() == 0
        shown = HOSTILE.replace("\x1b", "\\x1b")
        assert page.title() == f"{shown} · np"
        assert page.locator(".strips i").first.get_attribute("title").startswith(shown)
        assert {"<b>$\\frac{$", "_$x^$ <i>\\x00模型"} <= set(texts(page, "svg text"))


def test_thousands_of_modules_make_a_short_page_that_shows_the_worst(opened, graphs):
    with opened(with_many_modules(graphs["int8"], 12_000)) as page:
        assert page.evaluate("document.documentElement.scrollHeight") < 4000
        assert texts(page, "#error td")[0] == "model.layers.7.mlp.experts.40.up"
        assert len(texts(page, ".strips code")) == 3
        assert "report.json has the other 7,000." in texts(page, "#precision .about")


def test_it_prints_on_a_few_sheets(opened, graphs):
    with opened(graphs["int8"]) as page:
        assert 1 < len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 4
