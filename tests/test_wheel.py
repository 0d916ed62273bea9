"""The wheel, installed beside this environment's dependencies and used far from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

REPOSITORY = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    [built] = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    return built


def test_it_holds_the_package_with_its_types_templates_and_schemas_and_nothing_else(wheel):
    def files(folder):
        found = (path for path in (REPOSITORY / folder).rglob("*") if path.is_file())
        return {path.relative_to(REPOSITORY).as_posix() for path in found if "__pycache__" not in path.parts}

    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == files("np_cli") | {f"np_cli/{name}" for name in files("templates") | files("schemas")}
    assert "np_cli/py.typed" in held


def test_it_runs_the_sample(wheel, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    venv.create(tmp_path / "venv", symlinks=True)
    python, np = tmp_path / "venv/bin/python", tmp_path / "venv/bin/np"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    # A folder named in a .pth file has its own .pth files passed over, and with them the link to the checkout.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    paths = json.loads(run(python, "-c", "import json, sys, np_cli; print(json.dumps([np_cli.__file__, *sys.path]))"))
    assert (Path(paths[0]).is_relative_to(packages), str(REPOSITORY) in paths) == (True, False)
    (packages / "dataclasses.py").write_text("raise ImportError")  # as an old backport, which no task may prefer

    run(np, "workspace", "init", "demo")
    report = json.loads(run(np, "run", "demo/projects/sample/int8", "--format", "json"))
    before, after = (entry["size_bytes"] for entry in report["profile"])
    assert (report["status"], after < before / 3) == ("succeeded", True)
    assert "<html" in (tmp_path / "demo/projects/sample/int8/report.html").read_text()
    run(np, "export", "demo/projects/sample/int8", "--output", "int8")
    assert (tmp_path / "int8/model.onnx").stat().st_size == after
