import numpy
import onnxruntime
import pytest
import torch
from torch import nn

import np_cli
from np_cli.errors import InputError
from np_cli.models.program.archive import load_program
from np_cli.models.program.export import export_program, program_card
from np_cli.optimize.conversion import OptimizingConversion
from np_cli.workspace.experiment import load_experiment
from tests.experiments import write_inputs


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.frozen = nn.Linear(4, 2), nn.Dropout(), nn.BatchNorm1d(2).eval()

    def forward(self, x, mask, bias):
        return self.frozen(self.dropout(self.linear(x * mask + bias)))


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class OneAtATime(nn.Module):
    def forward(self, x):
        return x.squeeze(0).softmax(0)


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_a_module_is_captured_in_eval_mode_with_a_free_batch_and_is_left_as_it_was(tmp_path):
    module, many = Masked(), torch.randn(100_000, 4)
    examples = {"mask": torch.ones(1, 4), "x": many[:1], "bias": torch.ones(4)}
    project = np_cli.Workspace(tmp_path).create_project("p", module, example_inputs=examples)
    assert (module.training, module.dropout.training, module.frozen.training) == (True, True, False)
    assert (project.folder / "model.pt2").stat().st_size < many.nbytes / 10

    program = load_program(project.folder / "model.pt2")  # with no need to trust it
    shapes = {port.name: port.shape for port in program_card(program).inputs}
    assert shapes == {"x": ("batch", 4), "mask": ("batch", 4), "bias": (4,)}
    inputs = {"mask": torch.rand(7, 4), "x": many[:7], "bias": torch.rand(4)}
    torch.testing.assert_close(program.module()(**inputs), module.eval()(**inputs))


def test_a_module_whose_first_axis_is_no_batch_keeps_the_examples_shape(tmp_path):
    project = np_cli.Workspace(tmp_path).create_project("p", OneAtATime(), example_inputs=torch.ones(1, 4).numpy())
    assert program_card(load_program(project.folder / "model.pt2")).inputs[0].shape == (1, 4)


def test_attention_captured_on_one_sample_runs_on_many_as_onnx(tmp_path):
    module, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(5, 3, 8)
    project = np_cli.Workspace(tmp_path).create_project("p", module, example_inputs=x[:1])
    export_program(
        load_program(project.folder / "model.pt2"), OptimizingConversion([], tmp_path), tmp_path / "model.onnx"
    )
    [actual] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"src": x.numpy()})
    numpy.testing.assert_allclose(actual, module.eval()(x).detach(), atol=1e-5)


def test_dynamic_shapes_replace_the_default(tmp_path):
    project = np_cli.Workspace(tmp_path).create_project(
        "p", nn.Linear(4, 2), example_inputs=torch.ones(2, 3, 4), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},)
    )
    assert program_card(load_program(project.folder / "model.pt2")).inputs[0].shape == (2, "input_1", 4)


def test_dicts_and_paths_become_what_a_file_would_say_and_move_with_the_workspace(tmp_path, monkeypatch):
    write_inputs(tmp_path / "a")
    (tmp_path / "a/1.csv").write_text("words,verdict\nfine,good\n")
    monkeypatch.chdir(tmp_path)
    np_cli.Workspace("a").create_project(
        "p",
        {"path": "a/model.onnx", "preprocess": {"size": 8, "scale": 1e-05, "mean": numpy.array([1, 2, 3])}},
        calibration=tmp_path / "a/calibration.npz",
        evaluation={"path": tmp_path / "a/1.csv", "columns": {"text_pair": None}, "label_map": {"good": 1}},
        shapes={"x": [1, "width"]},
        gpu_device=["cuda:0", "cuda:1"],
        target="vllm",
    ).create_experiment("e", "aq")
    (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "b/projects/p/e/run.yaml").write_text("steps: []")
    project = load_experiment(tmp_path / "b/projects/p/e").project
    model, data = project.model.source, project.evaluation.source
    assert (model.path, model.shapes) == (str(tmp_path / "b/model.onnx"), {"x": (1, "width")})
    assert (model.preprocess.scale, model.preprocess.mean) == (1e-05, (1, 2, 3))
    assert (data.path, data.label_map, project.gpu_device) == (tmp_path / "b/1.csv", {"good": 1}, "cuda:0,cuda:1")


@pytest.mark.parametrize("name", ["new", "old"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": nn.Linear(4, 2)}, "needs example inputs"),
        ({"model": nn.Linear(4, 2), "example_inputs": torch.ones(1, 5)}, "cannot capture"),
        ({"model": Branching(), "example_inputs": torch.ones(1)}, "cannot capture"),
        ({"model": nn.Linear(4, 2).state_dict()}, "does not hold the model's code"),
        ({"model": print}, "is not a model"),
        ({"example_inputs": torch.ones(1)}, "Only an nn.Module"),
        ({"evaluation": [[1, 2], [3]]}, "not one array"),
        ({"evaluation": torch.utils.data.DataLoader([1])}, "DataLoader is not an array"),
        ({"evaluation": {"path": "model.onnx", "colums": {}}}, "Did you mean `columns`"),
        ({"evaluation": numpy.zeros((3, 64)), "target": "abacus"}, "no target"),
    ],
)
def test_a_refused_project_leaves_everything_as_it_was(tmp_path, monkeypatch, name, arguments, words):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    workspace = np_cli.Workspace(tmp_path)
    workspace.create_project("old", "model.onnx", evaluation=numpy.ones((2, 64)))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=words):
        workspace.create_project(name, **{"model": "model.onnx"} | arguments, force=True)
    assert contents(tmp_path) == before


def test_only_force_replaces_a_project_or_an_experiment(tmp_path):
    write_inputs(tmp_path)
    workspace, model = np_cli.Workspace(tmp_path), tmp_path / "model.onnx"
    workspace.create_project("p", model, calibration=numpy.ones((2, 64))).create_experiment("e", "go")
    with pytest.raises(InputError, match="exists already"):
        workspace.create_project("p", model)
    project = workspace.create_project("p", model, calibration=numpy.ones((5, 64)), force=True)
    assert len(numpy.load(project.folder / "calibration.npz")["arr_0"]) == 5
    assert sorted(path.name for path in project.folder.iterdir()) == ["calibration.npz", "e", "project.yaml"]
    with pytest.raises(InputError, match="exists already"):
        project.create_experiment("e", "gq")
    assert project.create_experiment("e", "gq", force=True).validate().steps == ["graph_quantize[0]"]


def test_what_is_not_there_is_named(tmp_path):
    with pytest.raises(InputError, match="not inside a workspace"):
        np_cli.open_workspace(tmp_path)
    project = np_cli.init_workspace(tmp_path).project()
    assert np_cli.open_workspace(project.folder).root == tmp_path
    with pytest.raises(InputError, match="Did you mean `int8`"):
        project.experiment("int9")
