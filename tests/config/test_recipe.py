import random

import pytest
import yaml

from np_cli.errors import InputError
from np_cli.quantize.graph.settings import Override, Rule, RuleKind
from np_cli.quantize.settings import WeightSettings
from np_cli.workspace.experiment import load_experiment
from tests.experiments import PROJECT, RUN, make_experiment, np

QUANTIZE = "detail:\n  graph_quantize[0]:\n"
SEARCH = "automatic_mixed_precision"
FULL_DETAIL = """\
detail:
  batch_size: 4
  gpu_device: cuda:0
  graph_optimize[0]:
    pattern_handlers: [PatternHandlerRemoveDropout, PatternHandlerFuseBNToConv]
  graph_quantize[0]:
    weight: {granularity: CHANNEL, calibration_method: MINMAX}
    activation: {granularity: TENSOR, calibration_method: percentile, percentile: 99.9}
    parameters:
      calibration: {num_samples: 8}
    mixed_precision:
      by_operator: {LINEAR: {weight: {dtype: INT4}}}
      by_module: {42: {weight: {dtype: INT8}}, "57": null}
      by_name: {"classifier": null}
  profile[1]: {num_executions: 7, timeout: 1.5}
  evaluate[0]:
    metrics:
      - SNR: {source_model: GRAPH_OPTIMIZE, target_model: OUTPUT_MODEL}
"""


def test_every_value_of_a_detail_file_reaches_the_recipe(tmp_path):
    experiment = load_experiment(make_experiment(tmp_path, detail=FULL_DETAIL))
    recipe = experiment.recipe
    optimize, quantize = (step.resolved for step in recipe.steps)
    assert (recipe.batch_size, experiment.device, quantize.num_samples) == (4, "cuda:0", 8)
    assert optimize.settings.pattern_handlers == ("PatternHandlerFuseBNToConv", "PatternHandlerRemoveDropout")
    assert quantize.settings.activation.percentile == 99.9
    assert set(quantize.settings.rules) == {
        Rule(RuleKind.BY_OPERATOR, "LINEAR", Override(WeightSettings("INT4"))),
        Rule(RuleKind.BY_NAME, "classifier", None),
        Rule(RuleKind.BY_MODULE, "42", Override(WeightSettings("INT8"))),
        Rule(RuleKind.BY_MODULE, "57", None),
    }
    assert [(each.detail.num_executions, each.detail.timeout) for each in recipe.profiles] == [(30, 60), (7, 1.5)]
    [snr] = recipe.evaluations[0].metrics
    assert (snr.source.position, snr.target.position) == (1, 2)


def test_other_spellings_and_indices(tmp_path):
    run = """\
version: 1.0
steps:
  - graph_quantize:
      - scheme: w8-a16
      - automatic_mixed_precision: null
  - Graph_Optimize
  - graph_quantize: {scheme: W4-A16}
profile: [graph_quantize, "GRAPH_QUANTIZE[0]"]
evaluate: [GRAPH_OPTIMIZE]
"""
    detail = "detail:\n  graph_quantize[1]: {weight: {group_size: 64}}\n"
    recipe = load_experiment(make_experiment(tmp_path, run, detail)).recipe
    first, _, last = (step.resolved.settings for step in recipe.steps)
    assert (first.scheme, first.weight.group_size, last.scheme, last.weight.group_size) == (
        "W8-A16",
        None,
        "W4-A16",
        64,
    )
    assert [entry.stage.position for entry in recipe.profiles] == [3, 1]
    assert (recipe.evaluations[0].target.position, recipe.evaluations[0].metrics) == (2, None)


def test_a_key_that_may_stand_in_either_file(tmp_path):
    folder = make_experiment(tmp_path, "steps: [ffn_quantize]\n", "detail:\n  ffn_quantize[0]: {precision: bf16}\n")
    for assignments, precision in (([], "bf16"), (["ffn_quantize[0].precision=fp32"], "fp32")):
        assert load_experiment(folder, assignments).recipe.steps[0].resolved.settings.precision == precision


def test_with_every_handler_commented_out_none_runs(tmp_path):
    detail = "detail:\n  graph_optimize[0]:\n    pattern_handlers:\n    # - PatternHandlerRemoveDropout\n"
    step = load_experiment(make_experiment(tmp_path, detail=detail)).recipe.steps[0]
    assert step.resolved.settings.pattern_handlers == ()


NO_DATA = "model: ../../model.onnx\n"
BAD_FILES = [
    ("run", RUN.replace("scheme:", "shceme:"), "run.yaml:5", "Did you mean `scheme`"),
    ("run", RUN.replace("W8-A8", "W8A8"), "run.yaml:5", "Did you mean `W8-A8`"),
    ("run", RUN.replace("      scheme", "    scheme"), "run.yaml:4", "indent"),
    ("run", RUN.replace("      scheme: W8-A8", "      - scheme: W8-A8\n      - x: 1"), "run.yaml:6", "`x` is unknown"),
    ("run", RUN.replace("scheme: W8-A8", "weight: {}"), "run.yaml:5", "Move it to run.detail.yaml"),
    ("run", RUN.replace("graph_optimize", "go"), "run.yaml:3", "Did you mean `graph_optimize`"),
    ("run", RUN.replace("[INPUT_MODEL", "[INPUT"), "run.yaml:6", "Did you mean `INPUT_MODEL`"),
    ("run", RUN.replace('"1.0"', '"2.0"'), "run.yaml:1", "Upgrade np"),
    ("run", RUN + "    require: {MSE: 1}\n", "run.yaml:9", "leaves out MSE"),
    ("run", RUN + "    require: {snr: {max_drop: 0.1}}\n", "run.yaml:10", "plain limit"),
    ("run", RUN + "    require: {TOP1_ACCURACY: 90}\n", "run.yaml:10", "fraction"),
    ("run", RUN + "    require: {SNR: nan}\n", "run.yaml:10", "finite"),
    ("run", RUN + "    require: {SNR: }\n", "run.yaml:10", "no limit"),
    ("run", "", "run.yaml:1", "`steps` is missing"),
    ("detail", "detail:\n  graph_quantize[1]: {}\n", "run.detail.yaml:2", "Did you mean `graph_quantize[0]`"),
    ("detail", "detail:\n  graph_quantize: {}\n", "run.detail.yaml:2", "Did you mean `graph_quantize[0]`"),
    ("detail", "batch_size: 2\n", "run.detail.yaml:1", "under the key `detail:`"),
    ("detail", "detail:\n  batch_size: 0\n", "run.detail.yaml:2", "greater than 0"),
    ("detail", "detail:\n  batch_size: true\n", "run.detail.yaml:2", "whole number"),
    ("detail", "detail:\n  shapes: {}\n", "run.detail.yaml:2", "belong to the model"),
    ("detail", "detail:\n  evaluate[0]:\n    metrics: {SNR: }\n", "run.detail.yaml:3", "a list"),
    (
        "detail",
        "detail:\n  graph_optimize[0]:\n    pattern_handlers:\n    - FuseQKV\n",
        "run.detail.yaml:4",
        "HandlerFuseQKV",
    ),
    ("detail", QUANTIZE + "    weight:\n      granularity: GROUP\n", "run.detail.yaml:4", "nearest that runs"),
    ("detail", QUANTIZE + "    mixed_precision:\n      by_name:\n        '(':\n", "run.detail.yaml:5", "regular"),
    (
        "detail",
        QUANTIZE + "    mixed_precision:\n      by_name:\n        a:\n          wieght:\n",
        "run.detail.yaml:6",
        "`weight`",
    ),
    ("detail", QUANTIZE + "    automatic_mixed_precision: {metric: kld}\n", "run.detail.yaml:3", "GREEDY"),
    ("project", PROJECT + "target: xnnpack\n", "project.yaml:2", "cannot take an ONNX model"),
    ("project", PROJECT + "trust_code: true\n", "project.yaml:6", "unknown"),
    ("project", PROJECT.replace("cpu", "gpu0"), "project.yaml:5", "`cuda:0`"),
    ("project", PROJECT.replace("model.onnx", "absent.onnx"), "project.yaml:2", "no such model"),
    ("project", PROJECT.replace("evaluation.npz", "absent.npz"), "project.yaml:4", "absent.npz"),
    ("project", "model:\n  path: ../../model.onnx\n  shapes: {x: [1, 0]}\n", "project.yaml:3", "axis"),
    ("project", NO_DATA, "run.yaml:5", "needs calibration data"),
    ("project", NO_DATA, "run.yaml:9", "needs labels"),
]


@pytest.mark.parametrize(("file", "text", "where", "words"), BAD_FILES, ids=[case[3] for case in BAD_FILES])
def test_a_bad_file_is_refused_with_its_line_and_a_fix(tmp_path, file, text, where, words):
    result = np(make_experiment(tmp_path, **{file: text}), "validate", "--format", "json")
    assert result.status == 2
    [error] = [error for error in result.json["errors"] if error["where"].endswith(where)]
    assert error["fix"]
    assert words in error["problem"] + error["fix"]


@pytest.mark.parametrize(
    ("step", "line", "way_out"),
    [
        ("graph_quantize:\n    scheme: W8-A8", 3, "choose a dynamic or A16 scheme"),
        (f"graph_quantize:\n    scheme: W8-A16\n    {SEARCH}: GREEDY", 4, f"write `{SEARCH}: null`"),
        (
            f"graph_quantize:\n    scheme: W8-A8\n    {SEARCH}: GREEDY",
            3,
            f"choose a dynamic or A16 scheme and write `{SEARCH}: null`",
        ),
        ("ffn_quantize:\n    precision: int8\n    activations: true", 4, "write `activations: false`"),
    ],
)
def test_without_data_the_setting_that_needs_it_is_named(tmp_path, step, line, way_out):
    folder = make_experiment(tmp_path, f"steps:\n- {step}\nversion: 1.0\n", project=NO_DATA)
    [error] = np(folder, "validate", "--format", "json").json["errors"]
    assert error["where"] == f"run.yaml:{line}"
    assert error["fix"].endswith(f", or {way_out}.")


def test_errors_in_all_three_files_come_at_once(tmp_path):
    folder = make_experiment(
        tmp_path,
        run=RUN.replace("SNR", "SRN") + "profile: []\n",
        detail=QUANTIZE + "    wieght: {}\n    activation: {granularity: TOKEN}\n  profile[4]: {}\n",
        project=PROJECT.replace("calibration.npz", "absent.npz") + "taget: onnxruntime\n",
    )
    places = [error["where"] for error in np(folder, "validate", "--format", "json").json["errors"]]
    detail = [f"run.detail.yaml:{line}" for line in (3, 4, 5)]
    assert places == ["../project.yaml:3", "../project.yaml:6", *detail, "run.yaml:9", "run.yaml:10"]


def test_set_reaches_each_file_and_changes_none(tmp_path):
    folder = make_experiment(tmp_path, RUN.replace("  - graph_quantize:\n      scheme: W8-A8", "  - graph_quantize"))
    assignments = [
        "graph_quantize[0].scheme=W4-A16",
        "detail.graph_quantize.weight.group_size=64",
        'graph_quantize[0].mixed_precision.by_name."a.b=c"=null',
        "evaluate[0].require.SNR=9",
        "profile=[OUTPUT_MODEL]",
        "model.shapes.x=1x64",
        "gpu_device=auto",
    ]
    experiment = load_experiment(folder, assignments)
    settings = experiment.recipe.steps[1].resolved.settings
    assert (settings.scheme, settings.weight.group_size, settings.rules[0].pattern) == ("W4-A16", 64, "a.b=c")
    assert experiment.recipe.evaluations[0].requirements[0].limit.value == 9
    assert len(experiment.recipe.profiles) == 1
    assert (experiment.project.model.source.shapes, experiment.device) == ({"x": (1, 64)}, "auto")
    assert [path.name for path in folder.iterdir()] == ["run.yaml"]


@pytest.mark.parametrize("assignment", ["oops", "batchsize=2", "graph_quantize[0].scheme=W3", "profile[7].timeout=1"])
def test_an_error_in_set_names_the_flag(tmp_path, assignment):
    result = np(make_experiment(tmp_path), "run", "--set", assignment)
    assert result.status == 2
    assert f"--set {assignment}: " in result.err


def test_a_choice_set_inside_a_block_is_given_its_own_path(tmp_path):
    result = np(make_experiment(tmp_path), "validate", "--set", "graph_quantize[0]={scheme: W8-A16}")
    assert "Set `graph_quantize[0].scheme` by itself." in result.err


def test_any_value_anywhere_is_accepted_or_refused_and_never_crashes(tmp_path):
    folder, rng = make_experiment(tmp_path), random.Random(0)
    project = PROJECT.replace("../../model.onnx", "{path: ../../model.onnx, preprocess: {size: 8}, shapes: {x: [1]}}")
    texts = {"../project.yaml": project, "run.yaml": RUN + "    require: {SNR: 3}\n", "run.detail.yaml": FULL_DETAIL}
    junk = [
        None,
        "",
        "x",
        "default",
        -1,
        1.5,
        True,
        [],
        [[]],
        [None],
        ["x", {"y": 1}],
        {},
        {"x": None},
        {"x": {"y": []}},
    ]
    refused = 0
    for _ in range(300):
        files = {name: yaml.safe_load(text) for name, text in texts.items()}
        holder, key = files, rng.choice(list(files))
        while isinstance(holder[key], dict | list) and rng.random() < 0.85:
            holder = holder[key]
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = rng.choice(junk)
        for name, content in files.items():
            (folder / name).write_text(yaml.safe_dump(content))
        try:
            load_experiment(folder)
        except InputError:
            refused += 1
    assert 100 < refused < 300


@pytest.mark.parametrize(("text", "shape"), [("1, max_length", (1, "max_length")), ("n,3x8", ("n", 3, 8))])
def test_the_name_of_an_axis_may_hold_an_x(tmp_path, text, shape):
    experiment = load_experiment(make_experiment(tmp_path), [f"model.shapes.x={text}"])
    assert experiment.project.model.source.shapes == {"x": shape}
