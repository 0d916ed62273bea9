import numpy
import pytest
import yaml

from np_cli.workspace.experiment import load_experiment
from tests.experiments import make_experiment, np, write_inputs


@pytest.fixture
def root(tmp_path):
    write_inputs(tmp_path / "w")
    return tmp_path / "w"


def read(path):
    return yaml.safe_load(path.read_text())


def test_paths_inside_the_workspace_are_relative_and_others_are_whole(root, tmp_path):
    write_inputs(tmp_path / "other: #1")
    flags = ["--model", "model.onnx", "--evaluation", "../other: #1/evaluation.npz", "--shape", "x=1x64"]
    assert np(root, "projects", "create", "p", *flags).status == 0
    project = read(root / "projects/p/project.yaml")
    assert project["model"] == {"path": "../../model.onnx", "shapes": {"x": [1, 64]}}
    assert project["evaluation"] == str(tmp_path / "other: #1/evaluation.npz")
    assert (root / ".np/.gitignore").read_text() == "*\n"
    moved = root.rename(tmp_path / "moved")
    assert np(moved, "projects", "info", "--format", "json").json["model"]["path"] == str(moved / "model.onnx")


@pytest.mark.parametrize(
    ("data", "scheme", "has_accuracy"),
    [("evaluation.npz", "W8-A8", True), ("plain.npz", "W8-A8", False), (None, "W8-A8_dynamic", False)],
)
def test_a_new_experiment_suits_the_projects_data(root, data, scheme, has_accuracy):
    numpy.savez(root / "plain.npz", x=numpy.zeros((4, 64), "float32"))
    np(root, "projects", "create", "p", "--model", "model.onnx", *(["--evaluation", data] if data else []))
    assert np(root, "experiments", "create", "e", "--steps", "go,gq").status == 0
    run = read(root / "projects/p/e/run.yaml")
    assert run["steps"] == [
        {"graph_optimize": None},
        {"graph_quantize": {"scheme": scheme, "automatic_mixed_precision": None}},
    ]
    assert ("TOP1_ACCURACY" in run["evaluate"][0].get("metrics", ())) == has_accuracy
    assert np(root, "validate", "projects/p/e").status == 0


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("projects create ../x --model model.onnx", "cannot be the name"),
        ("projects create tiny --model model.onnx", "exists already"),
        ("projects create p", "--model"),
        ("projects create p --model absent.onnx", "--model: "),
        ("projects create p --model model.onnx --shape 1x3", "INPUT=SHAPE"),
        ("projects create p --model model.onnx --task dance", "--task: "),
        ("projects create p --model model.onnx --target tpu", "--target: "),
        ("projects create p --copy-config tine", "Did you mean `tiny`"),
        ("experiments create ../x", "cannot be the name"),
        ("experiments create int8", "exists already"),
        ("experiments create e --project ../x", "no project"),
        ("experiments create e --steps gq,aq", "Move it before"),
        ("experiments create e --steps og", "no step"),
        ("models register model.onnx --name ../x", "cannot be the name"),
        ("datasets register absent.csv", "absent.csv"),
    ],
)
def test_a_refused_command_writes_nothing(tmp_path, command, words):
    make_experiment(tmp_path)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    result = np(tmp_path, *command.split())
    assert (result.status, result.out) == (2, "")
    assert words in result.err
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_copy_config(tmp_path):
    folder = make_experiment(tmp_path, detail="detail: {batch_size: 4}  # mine\n")
    np(tmp_path, "projects", "create", "other", "--copy-config", "tiny", "--gpu-device", "auto")
    np(tmp_path, "experiments", "create", "e", "--project", "other", "--copy-config", "tiny/int8")
    copy = load_experiment(tmp_path / "projects/other/e")
    assert copy.project.model.source == load_experiment(folder).project.model.source
    assert (copy.device, copy.recipe.batch_size) == ("auto", 4)
    listed = np(tmp_path, "experiments", "ls", "--format", "json").json
    assert [(row["project"], row["name"], row["status"]) for row in listed] == [
        ("other", "e", "not run"),
        ("tiny", "int8", "not run"),
    ]


def test_a_registration_carries_its_settings_and_yields_to_the_projects(root):
    (root / "notes").mkdir()
    (root / "notes/m.yaml").write_text("name: net\npath: ../model.onnx\nshapes: {x: [1, 64]}\ntask: embeddings\n")
    (root / "notes/d.yaml").write_text("path: ../evaluation.npz\nlabel_map: {no: 0, yes: 1}\n")
    assert np(root, "models", "register", "notes/m.yaml").status == 0
    assert np(root, "models", "register", "notes/m.yaml").status == 2
    assert np(root, "datasets", "register", "notes/d.yaml").status == 0
    assert [row["name"] for row in np(root, "models", "ls", "--format", "json").json] == ["net"]
    np(root, "projects", "create", "p", "--model", "net", "--evaluation", "d", "--shape", "x=2x64")
    project = np(root, "projects", "info", "p", "--format", "json").json
    assert (project["model"]["task"], project["model"]["shapes"]) == ("embeddings", {"x": [2, 64]})
    assert project["evaluation"]["label_map"] == {"no": 0, "yes": 1}
    assert project["evaluation"]["path"] == str(root / "evaluation.npz")
