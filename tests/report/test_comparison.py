import json
import shutil

import pytest

from np_cli.report.comparison import ComparedRun, SideBySide
from tests.experiments import edit, np
from tests.report.edits import stored

SCHEME = "graph_quantize[0].scheme"


def compare(folder, *names):
    result = np(folder, "experiments", "compare", *names, "--format", "json")
    assert result.status == 0, result.err
    return {each["name"]: each for each in result.json["experiments"]}, result.json["warnings"]


def test_results_come_with_the_settings_that_differ_and_no_others(project):
    found, warnings = compare(project, "int8", "unmet")
    assert [each["settings"][SCHEME] for each in found.values()] == ["W8-A8", "W8-A8_dynamic"]
    assert not {"model", "steps", "graph_optimize[0].pattern_handlers"} & set(found["int8"]["settings"])
    assert found["unmet"]["status"] == "requirement_not_met"
    assert found["unmet"]["results"]["SNR"]["value"] == stored(project / "unmet")["evaluate"][0]["metrics"][0]["value"]
    assert "Latency" in found["int8"]["results"] and "Latency" not in found["unmet"]["results"]
    assert warnings == []
    rows = [line.split() for line in np(project / "int8", "experiments", "compare", ".", "tiny/unmet").out.splitlines()]
    assert [SCHEME, "W8-A8", "W8-A8_dynamic"] in rows


def test_a_default_does_not_differ_from_its_own_value():
    plain = {"granularity": "default (GROUP)", "group_size": "default (32, with GROUP)", "method": "default (MINMAX)"}
    spelt = {"granularity": "GROUP", "group_size": 32, "method": "MSE"}
    assert list(SideBySide([ComparedRun("a", plain, None), ComparedRun("b", spelt, None)], []).differences()) == [
        "method"
    ]


def test_the_settings_are_the_runs_though_the_files_have_changed(project):
    edit(project / "unmet" / "run.yaml", "W8-A8_dynamic", "W8-A16")
    found, [warning] = compare(project, "int8", "unmet")
    assert found["unmet"]["settings"][SCHEME] == "W8-A8_dynamic"
    assert "tiny/unmet have changed" in warning


def test_an_experiment_without_a_report_is_compared_by_its_files(project):
    shutil.copytree(project / "int8", project / "new", ignore=shutil.ignore_patterns("report.*", "0*"))
    (project / "new" / "run.detail.yaml").write_text("detail: {'graph_quantize[0]': {weight: {granularity: TENSOR}}}")
    found, _ = compare(project, "int8", "new")
    settings = {"graph_quantize[0].weight.granularity": "TENSOR"}
    assert found["new"] == {"name": "new", "status": "not run", "settings": settings, "results": {}}


def test_a_sweep_stands_for_its_front_unless_a_trial_is_named(project):
    front = [f"sweep:{each['trial']}" for each in stored(project / "sweep")["trials"] if each["pareto"]]
    assert list(compare(project, "sweep")[0]) == front
    found, _ = compare(project, "sweep:2", "int8")
    assert found["sweep:2"]["status"] == "failed"
    assert found["sweep:2"]["settings"]["graph_quantize[0].mixed_precision.by_name.clasifier"] == "float"


def test_other_data_is_pointed_out(project):
    fields = stored(project / "unmet")
    inputs = fields["environment"]["inputs"]
    inputs["evaluation"] = inputs["calibration"]
    (project / "unmet" / "report.json").write_text(json.dumps(fields))
    assert compare(project, "int8", "unmet")[1] == ["They were evaluated on different data."]


@pytest.mark.parametrize(
    ("names", "words"),
    [("int8", "two results"), ("int8 unmeet", "`unmet`"), ("int8 sweep:4", "0 to 3"), ("int8:0 unmet", "not a sweep")],
)
def test_bad_names_are_explained(graphs, names, words):
    result = np(graphs["int8"].parent, "experiments", "compare", *names.split())
    assert (result.status, result.out) == (2, "") and words in result.err
