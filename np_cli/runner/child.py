"""Running one adapter in a process of its own: its memory goes back, a crash costs one task, and its peak is known."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from np_cli.config.problems import shown
from np_cli.errors import NpError, StepError
from np_cli.progress import Progress
from np_cli.steps.jobs import Outcome
from np_cli.workspace.store import Record

Reply = tuple[Outcome, int] | tuple[NpError, str]  # with the peak memory, or with the traceback


class WorkerTraceback(Exception):
    """The cause that `--debug` shows for an error from the other process."""


# After each of numpy's products, its threads would spin on the cores that the runtime needs next.
_QUIET_BLAS = {"OPENBLAS_THREAD_TIMEOUT": "4"}


def run_in_child(adapter: str, job: object, staged: Path, log: Path, progress: Progress, trust_code: bool) -> Record:
    started = time.monotonic()
    ours, theirs = Pipe()
    # -P: a numpy.py in the user's folder is not imported. The child imports the very np that keyed the task.
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    places = {"TMPDIR": str(staged / "scratch"), "PYTHONPATH": os.pathsep.join(search_path)}
    with ours, log.open("wb") as output:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "np_cli.runner.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=_QUIET_BLAS | os.environ | places,
                start_new_session=True,  # Ctrl-C reaches this process alone, which ends the child's whole group
            )
        try:
            reply = _converse(ours, (adapter, job, staged / "artifacts", trust_code), progress)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    see_log = f"See {shown(log)}."
    match reply:
        case (Outcome() as outcome, int(peak)):
            seconds = time.monotonic() - started
            return Record(
                outcome.summary, list(outcome.highlights), list(outcome.warnings), seconds, peak, list(outcome.unmet)
            )
        case (NpError() as error, traceback):
            error.fix = error.fix or see_log
            raise error from WorkerTraceback(traceback)
    cause = signal.strsignal(-process.returncode) if process.returncode < 0 else f"status {process.returncode}"
    killed = " It may have run out of memory." if process.returncode == -signal.SIGKILL else ""
    raise StepError(f"The process of {log.stem} died ({cause}).{killed}", see_log)


def _converse(connection: Connection, request: object, progress: Progress) -> Reply | None:
    """None if the child dies before it answers."""
    with suppress(EOFError, ConnectionError):
        connection.send(request)
        while True:
            kind, content = connection.recv()
            if kind == "reply":
                return content
            progress(*content)
    return None
