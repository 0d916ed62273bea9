"""A .pt2 file runs no code unless it is trusted."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

from np_cli.errors import InputError
from np_cli.models.program.archive import load_program


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.offset = torch.nn.Linear(4, 2), torch.ones(2)

    def forward(self, x, *, gain):
        y = torch.einsum("bi,bi->b", x, x)[:, None] * self.linear(x).double() + self.offset
        return {"scores": torch.cond(gain.sum() > 0, torch.sin, torch.cos, (y,)), "flat": x.reshape(-1)[1:] * 0.5}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, shapes = tmp_path_factory.mktemp("program") / "net.pt2", {"x": {0: torch.export.Dim.DYNAMIC}, "gain": None}
    program = torch.export.export(Net(), (torch.ones(3, 4),), {"gain": torch.ones(1)}, dynamic_shapes=shapes)
    torch.export.save(program, path)
    return path


def edited(source, destination, changes):
    """A copy of an archive, with a function applied to each member whose name ends as given."""
    with zipfile.ZipFile(source) as before, zipfile.ZipFile(destination, "w") as after:
        for name in before.namelist():
            change = next((change for ending, change in changes.items() if name.endswith(ending)), bytes)
            after.writestr(name, change(before.read(name)))
    return destination


class Touch:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_ordinary_program_needs_no_trust(saved):
    assert load_program(saved).module()(torch.ones(5, 4), gain=torch.ones(1))["flat"].shape == (19,)


def test_pickled_example_inputs_run_only_when_trusted(saved, tmp_path):
    marker, buffer = tmp_path / "ran", io.BytesIO()
    torch.save(((torch.ones(3, 4),), {"gain": Touch(marker)}), buffer)
    path = edited(saved, tmp_path / "a.pt2", {"sample_inputs/model.pt": lambda _: buffer.getvalue()})
    with pytest.raises(InputError, match="--trust-code"):
        load_program(path)
    assert not marker.exists()
    load_program(path, trust_code=True)
    assert marker.exists()


@pytest.mark.parametrize("payload", [{"use_pickle": True}, {"path_name": "opaque_obj_0"}])
def test_a_pickled_constant_is_refused(saved, tmp_path, payload):
    def flag(content):
        return json.dumps({"config": {name: old | payload for name, old in json.loads(content)["config"].items()}})

    changes = {"constants_config.json": flag, "tensor_0": lambda _: pickle.dumps(Touch(tmp_path / "ran"))}
    with pytest.raises(InputError, match=r"(?s)a pickle \(offset\).*--trust-code"):
        load_program(edited(saved, tmp_path / "a.pt2", changes))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"expr_str": "', b'"expr_str": "print(1) or '),
        (b"torch.ops.aten.sin.default", b"torch.hub.load"),
        (b'"name": "x"', b'"name": "x=print(1)"'),
        (b"builtins.dict", b"collections.defaultdict"),
    ],
    ids=["expression", "operator", "name", "container"],
)
def test_code_in_the_graph_is_refused(saved, tmp_path, old, new):
    path = edited(saved, tmp_path / "a.pt2", {"models/model.json": lambda content: content.replace(old, new)})
    with pytest.raises(InputError, match="--trust-code"):
        load_program(path)


def test_other_files_get_a_clear_error(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved.read_bytes()[:500])
    torch.save({"weight": torch.ones(1)}, tmp_path / "checkpoint.pt2")
    for name in ("cut.pt2", "checkpoint.pt2"):
        with pytest.raises(InputError, match=r"torch\.export\.save"):
            load_program(tmp_path / name)
