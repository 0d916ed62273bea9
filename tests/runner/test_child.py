"""Real processes and real signals."""

import os
import shutil
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil
import pytest

import np_cli
from np_cli.report.model import read_report
from np_cli.runner.child import task_environment
from tests.experiments import np
from tests.processes import ENDLESS, is_gone, wait_for


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A copy of np, so that its source digest holds still, in which importing torch fails."""
    root, package = tmp_path_factory.mktemp("source"), Path(np_cli.__file__).parent
    for folder in (package, package.parent / "templates", package.parent / "schemas"):
        shutil.copytree(folder, root / folder.name)
    (root / "torch.py").write_text("import os\nos._exit(99)\n")
    return os.environ | {"PYTHONPATH": str(root)}


@pytest.fixture(scope="module")
def experiment(environment, tmp_path_factory):
    root = tmp_path_factory.mktemp("sample")
    assert np(root, "workspace", "init").status == 0
    folder = root / "projects/sample/int8"
    assert start(folder, environment, "run").wait() == 0
    return folder


def start(folder, environment, *arguments):
    with (folder / "stderr.txt").open("w") as stderr:
        command = [sys.executable, "-m", "np_cli", *arguments]
        return subprocess.Popen(command, cwd=folder, env=environment, stderr=stderr, stdout=subprocess.DEVNULL)


@pytest.fixture
def profiling(experiment, environment):
    """A run whose profile task has started its own children, and all those processes."""
    run = start(experiment, environment, "run", *ENDLESS)
    try:
        yield run, wait_for(lambda: len(found := psutil.Process(run.pid).children(recursive=True)) >= 3 and found)
    finally:
        run.kill()
        run.wait()


def test_the_sample_project_runs_as_it_is_without_torch(experiment):
    accuracy = read_report(experiment).evaluate[0].metrics[-1]
    assert accuracy.name == "TOP1_ACCURACY"
    assert accuracy.value > 0.95


@pytest.mark.parametrize("command", [["--help"], ["validate"], ["run"]], ids=lambda command: command[0])
def test_help_validate_and_a_cached_run_import_nothing_heavy(experiment, environment, command):
    assert start(experiment, environment, *command).wait() == 0  # another test may have left a task undone
    assert start(experiment, environment | {"PYTHONPROFILEIMPORTTIME": "1"}, *command).wait() == 0
    imported = {line.rpartition("|")[2].strip() for line in (experiment / "stderr.txt").read_text().splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "transformers", *([] if command == ["run"] else ["rich"])}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_an_interrupted_run_leaves_no_process_and_resumes(experiment, environment, profiling, ending):
    run, children = profiling
    run.send_signal(ending)
    assert run.wait() == (-ending if ending is signal.SIGKILL else 130)
    wait_for(lambda: all(map(is_gone, children)))
    assert "Traceback" not in (experiment / "stderr.txt").read_text()
    if ending is not signal.SIGKILL:
        report = read_report(experiment)
        assert [report.status, *(task.status for task in report.tasks[-2:])] == ["cancelled", "cancelled", "skipped"]
    assert start(experiment, environment, "run").wait() == 0
    assert {step.status for step in read_report(experiment).steps} == {"cached"}


def test_a_killed_task_fails_the_run_and_is_not_stored(experiment, profiling):
    run, children = profiling
    second = np(experiment, "run")
    assert (second.status, "running already" in second.err) == (2, True)
    children[0].kill()
    assert run.wait() == 1
    wait_for(lambda: all(map(is_gone, children)))
    report = read_report(experiment)
    assert (report.status, report.tasks[-2].status) == ("failed", "failed")
    assert "out of memory" in report.error
    assert not (experiment.parents[2] / ".np/store" / report.tasks[-2].key).exists()


@pytest.mark.parametrize(("own", "spins"), [({}, 1000), ({"OMP_WAIT_POLICY": "ACTIVE"}, 30 * 10**9)])
def test_openmp_spins_only_briefly_unless_the_user_chooses(monkeypatch, tmp_path, own, spins):
    """Long spinning makes two runs at once stall. OpenMP itself says what it has read."""
    library = metadata.distribution("torch").locate_file("torch/lib/libgomp.so.1")
    if not library.exists():
        pytest.skip("this PyTorch does not bring GNU's OpenMP")
    monkeypatch.setattr(os, "environ", own | {"OMP_DISPLAY_ENV": "VERBOSE"})
    command = [sys.executable, "-c", f"import ctypes; ctypes.CDLL({str(library)!r})"]
    shown = subprocess.run(command, env=task_environment({}, tmp_path), capture_output=True, text=True, check=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr
