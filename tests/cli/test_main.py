import pytest

from np_cli.cli.main import COMMANDS
from np_cli.cli.progress import ProgressDisplay
from tests.experiments import PROJECT, RUN, make_experiment, np, write_inputs


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(tmp_path, name):
    result = np(tmp_path, name, "--help")
    assert (result.status, f"Usage: np {name}" in result.out) == (0, True)


@pytest.mark.parametrize("command", ["runn", "run --frce", "export", "validate", "projects ls", "report absent"])
def test_bad_usage_exits_with_2(tmp_path, command):
    result = np(tmp_path, *command.split())
    assert (result.status, result.out, "Traceback" in result.err) == (2, "", False)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("projects ls", "model.onnx"),
        ("projects info", "calibration.npz"),
        ("experiments ls", "graph_quantize"),
        ("experiments info", "W8-A8"),
        ("experiments info int8", "W8-A8"),
        ("devices ls", "onnxruntime"),
        ("run --dry-run", "W8-A8"),
        ("validate", "valid"),
    ],
)
def test_data_comes_as_a_table_or_as_json_alone(tmp_path, command, words):
    folder = make_experiment(tmp_path)
    assert words in np(folder, *command.split()).out
    assert words in str(np(folder, *command.split(), "--format", "json").json)


def test_an_absent_gpu_warns_in_validate_stops_a_run_and_yields_to_the_flag_that_its_fix_names(tmp_path):
    folder = make_experiment(tmp_path, project=PROJECT.replace("cpu", "cuda:99"))
    checked, stopped = np(folder, "validate", "--format", "json"), np(folder, "run")
    assert (checked.status, "project.yaml:5" in checked.json["warnings"][0]) == (0, True)
    assert (stopped.status, "--gpu-device cpu" in stopped.err) == (2, True)
    assert np(folder, "run", "--dry-run", "--gpu-device", "cpu", "--format", "json").json["gpu_device"] == "cpu"


def test_a_fault_of_nps_own_shows_its_traceback_only_with_debug(tmp_path, monkeypatch):
    monkeypatch.setattr("np_cli.workspace.experiment.resolve_recipe", lambda *arguments: 1 / 0)
    folder = make_experiment(tmp_path)
    plain, debugged = np(folder, "validate"), np(folder, "validate", "--debug")
    assert (plain.status, "Traceback" in plain.err, "Traceback" in debugged.err) == (1, False, True)


def test_time_left_follows_the_pace_so_far(monkeypatch, capsys):
    display = ProgressDisplay()
    for now, done in ((100, 0), (120, 10)):
        monkeypatch.setattr("np_cli.cli.progress.time.monotonic", lambda now=now: now)
        display.progressed("step", "Calibrating", done, 40)
    assert "step: Calibrating 10/40, about 60.0 s left" in capsys.readouterr().err


def test_validate_refuses_measures_that_do_not_suit_the_model_along_with_other_errors(tmp_path):
    run = RUN.replace("TOP1_ACCURACY", "PERPLEXITY").replace("W8-A8", "W9-A8")
    folder = make_experiment(tmp_path, run, "detail:\n  profile[0]:\n    new_tokens: 4\n")
    errors = np(folder, "validate", "--format", "json").json["errors"]
    assert [error["where"].split(":")[0] for error in errors] == ["run.detail.yaml", "run.yaml", "run.yaml"]
    assert "language models alone" in errors[0]["problem"]
    assert (errors[2]["where"], "PERPLEXITY cannot measure" in errors[2]["problem"]) == ("run.yaml:9", True)


def test_validate_fetches_nothing_and_judges_a_hub_models_metrics_only_if_its_task_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr("np_cli.models.source.open_repository", lambda *arguments: pytest.fail("It asked the hub."))
    project = PROJECT.replace("../../model.onnx", "HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = make_experiment(tmp_path, RUN.replace("TOP1_ACCURACY", "PERPLEXITY"), project=project)
    assert np(folder, "validate").status == 0
    assert "PERPLEXITY cannot measure" in np(folder, "validate", "--set", "model.task=embeddings").err


def test_columns_are_named_for_both_sets_and_the_label_only_where_there_is_one(tmp_path):
    write_inputs(tmp_path)
    (tmp_path / "seen.csv").write_text("asked,found\na,b\n")
    (tmp_path / "unseen.csv").write_text("asked,found,grade\na,b,1\n")
    create = ("projects", "create", "p", "--model", "model.onnx", "--calibration", "seen.csv")
    columns = ("--column", "text=asked", "--column", "text_pair=found", "--column", "label=grade")
    assert np(tmp_path, *create, "--evaluation", "unseen.csv", *columns).status == 0
    facts = np(tmp_path, "projects", "info", "--format", "json").json
    assert facts["calibration"]["columns"] == {"text": "asked", "text_pair": "found", "label": None}
    assert facts["evaluation"]["columns"] == {"text": "asked", "text_pair": "found", "label": "grade"}
    assert "--column txt=asked" in np(tmp_path, *create, "--force", "--column", "txt=asked").err
