"""Real Ray, on loopback."""

import shutil
from pathlib import Path

import psutil
import pytest

from np_cli.report.model import read_report
from tests.experiments import np
from tests.processes import artifacts, is_gone, start, task_processes, wait_for

pytest.importorskip("ray")

from ray.cluster_utils import Cluster

from np_cli.runner.cluster.connection import private_instance

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80_000_000}


def assert_on_loopback(processes):
    sockets = [each for process in processes if not is_gone(process) for each in process.net_connections("tcp")]
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    addresses = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
    assert addresses <= {"127.0.0.1", "::1"}


@pytest.fixture(scope="module")
def cluster():
    with private_instance():
        cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False, "no_monitor": True})
        try:
            yield cluster
        finally:
            cluster.shutdown()


def on_ray(cluster):
    return ["run", "--executor", "ray", "--ray-address", cluster.address]


def results(folder):
    return [(trial.status, trial.pareto, trial.checkpoints, trial.evaluate) for trial in read_report(folder).trials]


def test_a_node_that_cannot_see_the_store_says_so(cluster, swept):
    # This path leads to the workspace from the process that starts in it, and from no other.
    folder = Path("/proc/self/cwd") / swept.relative_to(swept.parents[2])
    report = (swept / "report.json").read_bytes()
    run = start(swept.parents[2], *on_ray(cluster), "--force", folder)
    errors = run.communicate()[1]
    assert run.returncode == 2, errors
    assert "cannot see the store at /proc/self/cwd/.np" in errors
    assert (swept / "report.json").read_bytes() == report


def test_a_sweep_that_loses_a_node_makes_what_the_local_executor_made(cluster, swept):
    local = artifacts(swept), results(swept)
    for key in {each.key for trial in read_report(swept).trials for each in trial.steps if each.artifacts}:
        shutil.rmtree(swept.parents[2] / ".np/store" / key)
    shutil.rmtree(swept.parents[2] / ".np/store" / read_report(swept).trials[0].tasks[-1].key)
    shutil.rmtree(swept / "trials")
    doomed = cluster.add_node(**NODE)
    run = start(swept, *on_ray(cluster))
    try:
        victims = wait_for(
            lambda: run.poll() is not None or task_processes(doomed.all_processes["raylet"][0].process.pid)
        )
        assert run.poll() is None, run.communicate()[1]
        assert_on_loopback(psutil.Process().children(recursive=True))
        cluster.remove_node(doomed, allow_graceful=False)
        errors = run.communicate(timeout=300)[1]
    finally:
        run.kill()
    assert "so it is started again" in errors
    assert (run.returncode, "1 of 3 trials failed" in errors) == (1, True), errors
    assert all(map(is_gone, victims))
    assert local[0] and (artifacts(swept), results(swept)) == local


@pytest.mark.slow
def test_a_local_instance_stays_on_loopback_and_goes_when_the_run_is_cancelled(finished):
    run = start(finished, "run", "--executor", "ray", "--set", "profile[0].num_executions=100000000")
    try:
        wait_for(lambda: run.poll() is not None or task_processes(run.pid))
        assert run.poll() is None, run.communicate()[1]
        processes = psutil.Process(run.pid).children(recursive=True)
        assert_on_loopback([psutil.Process(run.pid), *processes])
        assert not any(word.endswith("dashboard.py") for each in processes for word in each.cmdline())
        assert np(finished, "cancel").status == 0
        assert run.wait() == 130
    finally:
        run.kill()
    wait_for(lambda: all(map(is_gone, processes)))
    assert read_report(finished).status == "cancelled"
