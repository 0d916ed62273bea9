import pytest

from np_cli.errors import InputError
from np_cli.workspace.experiment import load_trials
from tests.experiments import PROJECT, RUN, edit, make_experiment, np

SCHEMES = "graph_quantize[0].scheme: [W8-A8, W8-A16]"


def with_sweep(root, *lines, **files):
    """`sweep:` is on line 10."""
    return make_experiment(root, RUN + "sweep:\n" + "".join(f"  {line}\n" for line in lines), **files)


def meaning(trial):
    steps = [step.resolved.settings for step in trial.recipe.steps]
    return steps, trial.recipe.batch_size, trial.recipe.profiles, trial.project.evaluation.source.path


def test_each_trial_is_what_set_makes_of_the_files(tmp_path):
    lines = [
        SCHEMES,
        "batch_size: [1, 4]",
        "detail.profile[1].timeout: [2.5]",
        "graph_quantize.portable: [true, false]",
    ]
    trials = load_trials(with_sweep(tmp_path / "swept", *lines))
    assert [list(trial.settings.values()) for trial in trials[:3]] == [
        ["W8-A8", 1, 2.5, True],
        ["W8-A8", 1, 2.5, False],
        ["W8-A8", 4, 2.5, True],
    ]
    assert len({repr(meaning(trial)) for trial in trials}) == 8
    for trial in trials:
        assignments = ["sweep=", *(f"{path}={value}" for path, value in trial.settings.items())]
        [plain] = load_trials(trial.folder, assignments)
        assert (meaning(plain), plain.settings) == (meaning(trial), {})


def test_set_pins_an_axis_or_adds_one(tmp_path):
    folder = with_sweep(tmp_path, SCHEMES, "batch_size: [1, 4]")
    pinned = load_trials(folder, ["graph_quantize.scheme=W4-A16"])
    assert [list(trial.settings.values()) for trial in pinned] == [["W4-A16", 1], ["W4-A16", 4]]
    assert {trial.recipe.steps[1].choices.scheme for trial in pinned} == {"W4-A16"}
    assert len(load_trials(folder, ["sweep.profile[0].timeout=[1, 2, 3]"])) == 12


def test_a_bare_step_keeps_its_settings_and_a_dropped_one_takes_its_block_along(tmp_path):
    detail = "detail:\n  graph_optimize[0]: {pattern_handlers: []}\n  graph_quantize[0]: {portable: true}\n"
    pipelines = "steps: [[graph_quantize], [graph_optimize, graph_quantize], [graph_quantize: {}]]"
    folder = with_sweep(tmp_path, pipelines, detail=detail)
    edit(folder / "run.yaml", "W8-A8", "W4-A16")
    last = [trial.recipe.steps[-1].resolved.settings for trial in load_trials(folder)]
    assert [(each.scheme, each.portable) for each in last] == [("W4-A16", True), ("W4-A16", True), ("W8-A8", True)]
    edit(folder / "run.yaml", "W4-A16", "W9")
    assert "run.yaml:5: There is no scheme `W9`" in np(folder, "validate").err


def test_other_ways_to_write_a_sweep_are_taken_or_explained(tmp_path):
    assert len(load_trials(with_sweep(tmp_path / "items", f"- {SCHEMES}", "- batch_size: [1, 4]"))) == 4
    assert "Indent it" in np(make_experiment(tmp_path / "flat", f"{RUN}sweep:\n{SCHEMES}\n"), "validate").err
    assert "`sweep:`" in np(make_experiment(tmp_path / "on", RUN.replace("W8-A8", "[W8-A8, W4-A16]")), "validate").err


def test_a_path_starts_at_the_file_that_holds_it(tmp_path):
    folder = with_sweep(tmp_path, "evaluation: [../../../evaluation.npz, {path: ../../../calibration.npz}]")
    paths = [str(trial.project.evaluation.source.path) for trial in load_trials(folder)]
    assert paths == [str(tmp_path / "evaluation.npz"), str(tmp_path / "calibration.npz")]


def test_the_files_need_not_be_valid_without_the_sweep(tmp_path):
    project = "model: ../../model.onnx\n"
    run = "steps: [graph_quantize]\nsweep:\n  graph_quantize.scheme: [W8-A16, W4-A16]\n"
    assert "2 trials" in np(make_experiment(tmp_path, run, project=project), "validate").out


@pytest.mark.parametrize(
    ("lines", "line", "words"),
    [
        (["batch_size: [1, 2]", "graph_quantize[0].scheme: [W8-A8, W9]"], 12, "There is no scheme `W9`"),
        (["batch_size: [1, 2]", "graph_quantize[0].shceme: [W8-A8, W8-A16]"], 12, "`shceme`"),
        (["graph_quantize[0].sheme: [W8-A8]"], 11, "Did you mean `scheme`?"),
        (["scheme: [W8-A8]"], 11, "Did you mean `graph_quantize[0].scheme`?"),
        (["steps[1].scheme: [W8-A8]"], 11, "Did you mean `graph_quantize[0].scheme`?"),
        (["gq.weight.granularity: [TENSOR]"], 11, "Did you mean `graph_quantize[0].weight.granularity`?"),
        (["graph_quantize[0].scheme: [W8-A8, w8-a8]"], 11, "twice"),
        (["graph_quantize[1].scheme: [W8-A8]"], 11, "has no `graph_quantize[1]`"),
        (["batch_size:", "  - 1", "  - 0"], 11, "cannot be `0`"),
        (["batch_size: [1, 1]"], 11, "twice"),
        (["batch_size: []"], 11, "one value or more"),
        (["batch_size: 4"], 11, "must be a list"),
        (["graph_quantize: {scheme: [W8-A8]}"], 11, "Join the keys with dots"),
        (["sweep: [1]"], 11, "not the path"),
        (["- batch_size"], 10, "must be a mapping"),
        ([SCHEMES, "graph_quantize.scheme: [W4-A16]"], 12, "would undo"),
        (["model: [nowhere.onnx, ../../model.onnx]"], 11, "nowhere.onnx"),
        ([f"profile[0].key{axis}: [1, 2, 3]" for axis in range(6)], 10, "729 trials"),
        ([f"profile[0].key{axis}: [1]" for axis in range(2000)], 10, "limit of 32"),
    ],
)
def test_an_error_is_given_once_at_its_line_before_any_work(tmp_path, lines, line, words):
    result = np(with_sweep(tmp_path, *lines), "run")
    assert result.status == 2
    assert result.err.startswith(f"Error: run.yaml:{line}: "), result.err
    assert (result.err.count("Error: "), words in result.err) == (1, True), result.err
    assert not (tmp_path / ".np").exists()


def test_a_value_that_clashes_with_another_line_is_blamed_at_its_own(tmp_path):
    detail = "detail:\n  evaluate[0]:\n    metrics: [SNR]\n"
    folder = with_sweep(tmp_path, "batch_size: [1, 2]", "evaluate[0].require: [{SNR: 9}, {MSE: 1}]", detail=detail)
    with pytest.raises(InputError, match=r'run\.yaml:12: With evaluate\[0\]\.require={"MSE": 1}, at .*detail\.yaml:3'):
        load_trials(folder)


def test_an_error_that_every_trial_has_stays_where_it_is(tmp_path):
    folder = with_sweep(tmp_path, SCHEMES, project=PROJECT + "colour: red\n")
    assert np(folder, "validate").err.startswith("Error: ../project.yaml:6: The key `colour`")
