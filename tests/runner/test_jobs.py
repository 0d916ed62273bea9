import json
import os
import shutil
import subprocess

import psutil
import pytest

from np_cli.report.model import read_report
from np_cli.workspace.jobs import Jobs
from np_cli.workspace.layout import WorkspaceDir
from tests.experiments import edit, np
from tests.processes import ENDLESS, is_gone, task_processes, wait_for


def status(folder):
    return np(folder, "status", "--format", "json").json


def keys_in_store(folder):
    return {path.name for path in (folder.parents[2] / ".np/store").iterdir()}


@pytest.fixture
def detached(finished):
    """A background job that is profiling, and its processes."""
    job = np(finished, "run", "--detach", "--format", "json", *ENDLESS).json
    process = psutil.Process(job["pid"])
    try:
        yield job, [process, *wait_for(lambda: task_processes(process.pid))]
    finally:
        if not is_gone(process):
            process.kill()


def test_a_detached_job_runs_the_files_as_they_were_and_keeps_a_log(finished):
    assert "Started job 2" in np(finished, "run", "--detach", "--set", "evaluate[0].require.SNR=150").out
    (finished / "run.yaml").write_text("steps: nonsense")
    wait_for(lambda: status(finished)["status"] != "running")
    assert status(finished)["status"] == read_report(finished).status == "requirement_not_met"
    assert "graph_quantize[0]: cached" in np(finished, "jobs", "info", 2, "--lines", 99).out
    assert np(finished, "run", "--detach").status == np(finished, "jobs", "info", 3).status == 2
    listed = np(finished, "jobs", "ls", "--format", "json").json
    assert [(job["id"], job["is_detached"]) for job in listed] == [(2, True), (1, False)]


def test_a_running_job_is_shown_guarded_and_cancelled(finished, detached):
    job, processes = detached
    assert (status(finished)["status"], status(finished)["activity"][:8]) == ("running", "profile:")
    for flags in ([], ["--detach"]):
        result = np(finished, "run", *flags)
        assert (result.status, f"as job {job['id']}" in result.err) == (2, True)
    assert f"Job {job['id']} is still running, so this is the result of an earlier run" in np(finished, "report").err
    assert "Cancelled job" in np(finished, "cancel").out
    assert status(finished)["status"] == read_report(finished).status == "cancelled"
    assert "earlier run" not in np(finished, "report").err
    wait_for(lambda: all(map(is_gone, processes)))
    assert "No job" in np(finished, "cancel").out


def test_a_result_from_before_a_failed_job_is_not_passed_off_as_its_own(finished, tmp_path):
    assert np(finished, "run", "--set", "graph_quantize[0].mixed_precision.by_name.nothing=null").status == 2
    for command in (["report"], ["export", "--output", tmp_path / "out"]):
        assert "Job 2 failed, so this is the result of an earlier run" in np(finished, *command).err
    assert np(finished, "experiments", "ls", "--format", "json").json[0]["status"] == "failed"
    shutil.rmtree(finished)
    np(finished.parent, "experiments", "create", finished.name)
    assert status(finished)["status"] == "not run"


def test_prune_spares_a_project_that_was_moved_into_a_group(finished):
    before, group = keys_in_store(finished), finished.parents[1] / "group"
    group.mkdir()
    finished.parent.rename(group / "tiny")
    assert "Removed nothing" in np(group, "cache", "prune").out
    assert keys_in_store(finished) == before


def test_prune_spares_what_a_job_needs_while_it_runs_and_after_it_dies(finished, detached):
    _, processes = detached
    report, before = read_report(finished), keys_in_store(finished)
    (finished / "report.json").unlink()
    for link in finished.glob("0*"):
        shutil.rmtree(link)
    assert "Removed 1 entry" in np(finished, "cache", "prune").out
    assert before - keys_in_store(finished) == {report.tasks[-2].key}  # the timing that this job does not ask for
    assert len(list((finished.parents[2] / ".np/tmp").iterdir())) == 1
    processes[0].kill()
    wait_for(lambda: all(map(is_gone, processes)))
    assert status(finished)["status"] == "failed"
    assert "ended unexpectedly" in status(finished)["error"]
    assert [entry["kind"] for entry in np(finished, "cache", "prune", "--format", "json").json["entries"]] == [
        "temporary"
    ]


def test_a_reused_process_id_is_neither_believed_nor_signalled(finished):
    jobs = Jobs(WorkspaceDir(finished.parents[2]))
    job, lock = jobs.create(finished, [], is_detached=True)
    with subprocess.Popen(["sleep", "60"]) as bystander:
        try:
            edit(jobs.log(job.id).with_name("job.json"), '"pid": null', f'"pid": {bystander.pid}')
            assert "cannot signal" in np(finished, "cancel").err
            lock.close()
            assert status(finished)["status"] == "failed"
            assert "No job" in np(finished, "cancel").out
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_records_that_np_cannot_read(finished):
    record = finished.parents[2] / ".np/jobs/1/job.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    assert "newer np" in np(finished, "jobs", "ls").err
    record.write_text("{")
    assert np(finished, "jobs", "ls", "--format", "json").json[0]["status"] == "unknown"
    assert status(finished)["status"] == "succeeded"  # as the report says


def test_prune_keeps_every_trial_even_if_the_report_is_damaged(swept):
    before = keys_in_store(swept)
    os.truncate(swept / "report.json", (swept / "report.json").stat().st_size - 3)
    assert "Removed nothing" in np(swept, "cache", "prune").out
    (swept / "report.json").unlink()
    linked = {link.resolve().parent.name for link in swept.glob("trials/*/*/artifacts")}
    assert f"Would remove {len(before) - 2} entries" in np(swept, "cache", "prune", "--dry-run").out
    assert keys_in_store(swept) == before
    np(swept, "cache", "prune")
    assert (
        keys_in_store(swept) == linked == {entry["key"] for entry in np(swept, "cache", "ls", "--format", "json").json}
    )
    shutil.rmtree(swept)
    np(swept.parent, "cache", "prune")
    assert not keys_in_store(swept)
