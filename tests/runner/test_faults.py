"""Whatever happens to a run, the user's files stay whole and the next run ends with the right result."""

import json
import os
import random
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

from np_cli.report.model import read_report
from np_cli.workspace.digests import Digests
from np_cli.workspace.store import Store
from tests.experiments import copy_experiment, np
from tests.processes import artifacts, contents, start

SHORT = ["--set", "profile=[]"]


def users_files(folder):
    return {
        name: data for suffix in ("yaml", "npz") for name, data in contents(folder.parents[2], f"**/*.{suffix}").items()
    } | contents(folder.parents[2], "model.onnx")


def outcome(folder):
    report = read_report(folder)
    return report.status, report.checkpoints, report.evaluate, artifacts(folder), users_files(folder)


def store_of(folder):
    return Store(folder.parents[2] / ".np")


def forget(folder, *tasks):
    report = read_report(folder)
    for task in (*report.steps, *report.tasks):
        if task.id in tasks:
            store_of(folder).discard(task.key)


def assert_nothing_is_wrong(folder, reference):
    """What np would use is right, and what it would show can be read."""
    assert users_files(folder) == users_files(reference)
    read_report(folder)
    store, right = store_of(folder), store_of(reference)
    for entry in (store.root / "store").iterdir():
        assert store.find(entry.name)
        assert contents(store.artifacts(entry.name)) == contents(right.artifacts(entry.name))


def kill_at_random(folder, rng, most_seconds):
    """Counting from one of its messages reaches each stage of a run, however fast the machine is."""
    with start(folder, "run", *SHORT) as run:
        for _ in range(rng.choice([0, 4, 4, 5, 6, 7])):
            run.stderr.readline()
        time.sleep(most_seconds * rng.random() ** 4)
        run.kill()


def test_sigkill_at_ten_random_moments(finished, first_run):
    rng, store = random.Random(0), store_of(finished)
    quantized = read_report(finished).steps[1].key
    for round in range(10):
        if round % 5 == 0 and store.find(quantized):
            store.discard(quantized)
        kill_at_random(finished, rng, 1)
        assert_nothing_is_wrong(finished, first_run[0])
        assert np(finished, "status", "--format", "json").json["status"] != "running"
    assert np(finished, "run", *SHORT).status == 0
    assert outcome(finished) == outcome(first_run[0])
    assert not [*finished.glob(".report*"), *(store.root / "tmp").iterdir()]


@pytest.mark.slow
def test_sigkill_anywhere_in_a_whole_run_each_time_run_to_its_end(first_run, tmp_path):
    def afresh(name):
        folder = copy_experiment(first_run[0], tmp_path / name)
        shutil.rmtree(folder.parents[2] / ".np")
        return folder

    began, rng = time.monotonic(), random.Random(1)
    start(afresh("timed"), "run", *SHORT).communicate()
    seconds = time.monotonic() - began
    for round in range(20):
        folder = afresh(str(round))
        with start(folder, "run", *SHORT) as run:
            time.sleep(rng.uniform(0, seconds))
            run.kill()
        assert np(folder, "run", *SHORT).status == 0
        assert outcome(folder) == outcome(first_run[0])


def test_ctrl_c_keeps_a_sweeps_finished_trials(swept):
    before = artifacts(swept)
    with start(swept, "run", start_new_session=True) as run:
        while "Starting" not in run.stderr.readline():
            assert run.poll() is None
        os.killpg(run.pid, signal.SIGINT)  # as a terminal does
        errors = run.stderr.read()
    assert (run.returncode, "Traceback" in errors) == (130, False)
    assert [trial.status for trial in read_report(swept).trials] == ["succeeded", "cancelled", "succeeded"]
    assert artifacts(swept) == before
    assert np(swept, "export", "--trial", 0, "--output", swept / "out").status == 0


def test_a_limit_on_the_size_of_files(finished, first_run):
    forget(finished, "graph_optimize[0]")
    report = (finished / "report.json").read_bytes()
    run = start(finished, "run", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)))
    errors = run.communicate()[1]
    assert (run.returncode, "The disk is full" in errors, "Traceback" in errors) == (1, True, False), errors
    assert (finished / "report.json").read_bytes() == report
    assert_nothing_is_wrong(finished, first_run[0])
    assert np(finished, "run").status == 0
    assert outcome(finished) == outcome(first_run[0])


FULL_DISK = """
mount -t tmpfs -o size=2m np {disk} || exit 77
cp -a {root}/. {disk} && cd {disk}/projects/tiny/int8
head -c {spare} /dev/zero > {disk}/spare; cat /dev/zero > {disk}/filler; rm {disk}/spare
{np} run 2> {out}/full.txt; echo $? >> {out}/full.txt; cp -a {disk} {out}/full
{np} cache prune > {out}/prune.txt
rm {disk}/filler; {np} run; cp -a {disk} {out}/after
"""


@pytest.mark.parametrize(
    "spare", [36_000, *(pytest.param(size, marks=pytest.mark.slow) for size in (0, 12_000, 50_000))]
)
def test_a_disk_that_is_really_full(finished, first_run, tmp_path, spare):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("a private mount needs user namespaces")
    forget(finished, "graph_optimize[0]")
    (tmp_path / "disk").mkdir()
    words = {"disk": tmp_path / "disk", "root": finished.parents[2], "out": tmp_path, "spare": spare}
    quoted = {name: shlex.quote(str(word)) for name, word in words.items()}
    script = FULL_DISK.format(np=f"{shlex.quote(sys.executable)} -m np_cli", **quoted)
    if subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True).returncode == 77:
        pytest.skip("a tmpfs cannot be mounted here")
    errors = (tmp_path / "full.txt").read_text()
    assert ("The disk is full" in errors, "np cache prune" in errors, errors.split()[-1]) == (True, True, "1"), errors
    assert "Removed" in (tmp_path / "prune.txt").read_text()
    assert_nothing_is_wrong(tmp_path / "full/projects/tiny/int8", first_run[0])
    assert outcome(tmp_path / "after/projects/tiny/int8") == outcome(first_run[0])


def flip(path, at):
    data, times = bytearray(path.read_bytes()), path.stat()
    data[at] ^= 1
    path.chmod(0o644)
    path.write_bytes(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def test_a_flipped_bit_is_never_exported_and_is_made_good(finished, first_run, tmp_path):
    assert np(finished, "run").status == 0  # so that the file's hash is remembered
    flip(finished / "01_graph_optimize/artifacts/model.onnx", 5000)
    result = np(finished, "export", "--checkpoint", "GRAPH_OPTIMIZE", "--output", tmp_path / "out")
    assert (result.status, "damaged" in result.err, (tmp_path / "out").exists()) == (2, True, False)
    steps = np(finished, "run", "--format", "json").json["steps"]
    assert [step["status"] for step in steps] == ["succeeded", "cached"]
    assert outcome(finished) == outcome(first_run[0])


def test_export_finds_damage_that_leaves_no_trace_in_a_files_times(finished, tmp_path, monkeypatch):
    model = finished / "02_graph_quantize/artifacts/model.onnx"
    recorded = json.loads((model.resolve().parents[1] / "record.json").read_text())["sha256"]
    of_file = Digests.of_file

    def as_recorded(self, path):
        return recorded[path.name] if path.resolve().parent == model.resolve().parent else of_file(self, path)

    monkeypatch.setattr(Digests, "of_file", as_recorded)
    flip(model, 900)
    assert "damaged" in np(finished, "export", "--output", tmp_path / "out").err
    assert not model.exists()


def test_runs_at_once_share_their_tasks_and_one_experiment_runs_once(finished, first_run):
    forget(finished, "graph_optimize[0]")
    twin = shutil.copytree(finished, finished.with_name("twin"), symlinks=True)
    runs = [start(folder, "run") for folder in (finished, finished, twin)]
    errors = [run.communicate()[1] for run in runs]
    assert all(run.returncode == 0 or "running already" in text for run, text in zip(runs, errors, strict=True))
    assert sorted(run.returncode for run in runs)[:2] == [0, 0]
    assert "".join(errors).count("graph_optimize[0]: done") == 1
    assert outcome(finished)[:4] == outcome(twin)[:4] == outcome(first_run[0])[:4]
