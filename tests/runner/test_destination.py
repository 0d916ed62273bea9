"""What an export does to the other files of its folder."""

import hashlib
import json
import shutil

import numpy
import onnx
import pytest
from safetensors.numpy import save

from np_cli.errors import InputError
from np_cli.runner.destination import Destination
from np_cli.runner.manifest import SEARCH_MANIFEST
from np_cli.workspace.digests import folder_hashes
from np_cli.writing import staging
from tests.experiments import write_inputs
from tests.processes import contents

WEIGHTS = save({"w": numpy.ones(2, "float32")})
SINGLE = {"config.json": b"{}", "model.safetensors": WEIGHTS}
SHARDED = {"config.json": b"{}", "model.safetensors.index.json": b"{}", "model-1-of-1.safetensors": WEIGHTS}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def export(folder, files, force=True):
    with staging(folder) as staged:
        put(staged.new, files)
        Destination(folder, force, "--output").take_export(staged, SEARCH_MANIFEST, folder_hashes(staged.new), ())


def test_force_removes_the_earlier_export_and_nothing_of_the_users(tmp_path):
    export(tmp_path, SHARDED | {"edited.txt": b"np's", "templates/old.jinja": b"old"})
    put(tmp_path, mine := {"edited.txt": b"mine", "model.safetensors.bak": b"mine"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match="--force"):
        export(tmp_path, SINGLE, force=False)
    assert contents(tmp_path) == before
    export(tmp_path, SINGLE)
    (tmp_path / "manifest.json").unlink()
    assert contents(tmp_path) == SINGLE | mine


def test_another_tools_manifest_removes_nothing(tmp_path):
    manifest = {"version": "1.0", "files": {"thesis.txt": hashlib.sha256(b"mine").hexdigest()}}
    put(tmp_path, {"thesis.txt": b"mine", "manifest.json": json.dumps(manifest).encode()})
    export(tmp_path, SINGLE)
    assert (tmp_path / "thesis.txt").read_bytes() == b"mine"


def test_a_manifest_removes_nothing_outside_its_folder(tmp_path):
    put(tmp_path, {"outside/a": b"mine"})
    (folder := tmp_path / "out").mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    files = dict.fromkeys(("../outside/a", "link/a", str(tmp_path / "outside/a")), hashlib.sha256(b"mine").hexdigest())
    (folder / "manifest.json").write_text(json.dumps({**SEARCH_MANIFEST, "files": files}))
    export(folder, SINGLE)
    assert (tmp_path / "outside/a").read_bytes() == b"mine"


def test_an_index_keeps_the_users_weights_from_being_loaded(tmp_path):
    put(tmp_path, {"model-backup.safetensors": b"mine"})
    export(tmp_path, SINGLE)
    assert (tmp_path / "model-backup.safetensors").read_bytes() == b"mine"
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {"w": "model.safetensors"}


@pytest.mark.parametrize(
    ("theirs", "files"),
    [("model.safetensors", SHARDED), ("model.safetensors.index.json", SINGLE), ("adapter_config.json", SINGLE)],
)
def test_a_file_that_would_be_loaded_with_the_export_is_refused(tmp_path, theirs, files):
    put(tmp_path, {theirs: b"mine"})
    with pytest.raises(InputError, match="a loader would read"):
        export(tmp_path, files)
    assert contents(tmp_path) == {theirs: b"mine"}


def test_the_weights_of_a_copied_model_are_neither_replaced_nor_removed(tmp_path):
    write_inputs(source := tmp_path / "source")
    external = {"save_as_external_data": True, "location": "model.onnx.data"}
    onnx.save(onnx.load(source / "model.onnx"), source / "model.onnx", **external)
    export(folder := tmp_path / "out", files := contents(source, "model.*"))
    shutil.copy(folder / "model.onnx", folder / "backup.onnx")
    with pytest.raises(InputError, match=r"weights of backup\.onnx"):
        export(folder, files | {"model.onnx.data": b"new"})
    export(folder, {"model.onnx": b"new"})
    assert (folder / "model.onnx.data").read_bytes() == files["model.onnx.data"]
