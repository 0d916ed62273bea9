import numpy
import pytest

from tests.experiments import edit, keys, np, planned

ONLY_STEPS = ["--set", "profile=[]", "--set", "evaluate=[]", "--format", "json"]


@pytest.fixture
def search(finished):
    def configure(block):
        edit(finished / "run.yaml", "W8-A8", "W8-A8\n      automatic_mixed_precision: greedy")
        (finished / "run.detail.yaml").write_text(
            f"detail:\n  graph_quantize[0]:\n    automatic_mixed_precision:\n      {block}\n"
        )
        return finished

    return configure


def test_modules_ls_shows_what_a_search_by_ratio_chose(search):
    folder = search("candidates: [{scheme: W8-A8, ratio: 0.5}, {scheme: float, ratio: 0.5}]")
    assert np(folder, "run", *ONLY_STEPS).status == 0
    rows = {row["name"]: row["precision"] for row in np(folder, "modules", "ls", "--format", "json").json}
    assert {rows["hidden"], rows["classifier"]} == {"W8-A8", "float"}


def test_a_budget_that_cannot_be_met_exits_with_3_cached_too(search, monkeypatch):
    folder = search("budget: {SNR: 500, TOP1_ACCURACY: {max_drop: 0.5}}")
    for status in ("succeeded", "cached"):
        result = np(folder, "run", *ONLY_STEPS)
        assert (result.status, result.json["steps"][1]["status"]) == (3, status)
        assert "misses its budget" in result.err
    here = keys(folder)
    monkeypatch.setattr("np_cli.runner.plan_steps.machine_identity", lambda: "another")
    assert planned(folder)["graph_quantize[0]"]["reason"] == "changed: the machine"
    assert keys(folder)["graph_optimize[0]"] == here["graph_optimize[0]"]


def test_a_budget_on_accuracy_needs_calibration_labels_before_any_step(search):
    folder = search("budget: {TOP1_ACCURACY: 0.9}")
    numpy.savez(folder.parents[2] / "calibration.npz", x=numpy.ones((8, 64), "float32"))
    result = np(folder, "run")
    assert (result.status, "prepare_model" in result.err) == (2, False)
    assert "run.detail.yaml:4: The budget needs calibration labels" in result.err


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ("candidates: [{scheme: W8-A8, ratio: 0.5}]", "sum to 1"),
        ("budget: {agreement: 99}", "fraction"),
        ("level: x", "module_wise"),
    ],
)
def test_a_bad_search_is_refused_at_its_line(search, block, words):
    result = np(search(block), "validate")
    assert (result.status, "run.detail.yaml:4: " in result.err, words in result.err) == (2, True, True)


def test_sensitivity_ranks_the_most_damaging_first(finished):
    found = np(finished, "analyze", "sensitivity", "--samples", 5, "--format", "json").json
    first, second = found["modules"]
    assert (found["samples"], first["snr"] < second["snr"]) == (5, True)
    table = np(finished, "analyze", "sensitivity", "--samples", 5).out
    assert table.index(first["name"]) < table.index(second["name"])
