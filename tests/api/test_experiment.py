import logging
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import np_cli
from np_cli.errors import InputError
from np_cli.runner.tasks import Logged
from tests.experiments import make_experiment

RUN = "steps: [graph_optimize]\n"


@pytest.fixture
def experiment(tmp_path):
    return np_cli.Experiment(make_experiment(tmp_path, RUN))


class Once(Logged):
    """Acts when the run's first task starts."""

    def __init__(self, action):
        self.actions = [action]

    def progressed(self, task, activity, done, total):
        if self.actions:
            self.actions.pop()()


def test_a_run_is_a_job_and_is_logged(experiment, caplog):
    assert experiment.last_job() is None
    with caplog.at_level(logging.INFO, "np_cli"):
        report = experiment.run({"batch_size": 2})
    job = experiment.last_job()
    assert (job.status, job.arguments, job.result) == ("succeeded", ["--set=batch_size=2"], np_cli.verdict(report))
    assert "graph_optimize[0]: done in" in caplog.text
    assert experiment.report() == report


def test_cancelling_interrupts_the_run_and_spares_the_program(experiment):
    cancels, before = [], signal.getsignal(signal.SIGTERM)

    def cancel():
        cancels.append(subprocess.Popen([sys.executable, "-m", "np_cli", "cancel", experiment.folder]))
        cancels[0].wait()

    with pytest.raises(KeyboardInterrupt):
        experiment.run(observer=Once(cancel))
    assert (cancels[0].wait(), experiment.last_job().status, experiment.report().status) == (0, *["cancelled"] * 2)
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_run_on_another_thread_is_not_signalled(experiment):
    def cancel():
        with pytest.raises(InputError, match="on a thread"):
            experiment.cancel()
        raise KeyboardInterrupt  # the rest of the run shows nothing more

    with ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(experiment.run, observer=Once(cancel)).exception(), KeyboardInterrupt)


def test_a_started_job_can_be_cancelled(experiment):
    job = experiment.start()
    assert (job.status, experiment.cancel().status, experiment.cancel()) == ("running", "cancelled", None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"overrides": {"batch_size": object()}}, "cannot be a setting"),
        ({"overrides": "batch_size=many"}, "batch_size=many"),
        ({"overrides": {"bach_size": 2}}, "Did you mean `batch_size`"),
        ({"executor": "rey"}, "Did you mean `ray`"),
    ],
)
def test_bad_arguments_start_no_job(experiment, arguments, words):
    with pytest.raises(InputError, match=words):
        experiment.run(**arguments)
    assert experiment.last_job() is None
