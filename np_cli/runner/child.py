"""Running one adapter in a process of its own: its memory goes back, a crash costs one task, and its peak is known."""

import os
import signal
import site
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from np_cli.errors import NpError, StepError
from np_cli.progress import Progress
from np_cli.runner.environment import THREAD_VARIABLES
from np_cli.runner.keys import Contents, Source
from np_cli.steps.jobs import Outcome
from np_cli.workspace.store import Record

Reply = tuple[Outcome, int] | tuple[NpError, str]  # with the peak memory, or with the traceback


class WorkerTraceback(Exception):
    """The cause that `--debug` shows for an error from the other process."""


_UNLESS_SET = {
    "OPENBLAS_THREAD_TIMEOUT": "4",  # after a matmul, its threads would spin on the cores that a runtime needs
    "USE_HUB_KERNELS": "NO",  # transformers would download kernels from the hub, and run them
}
# After each of PyTorch's operators, an OpenMP thread spins for milliseconds before it sleeps. If another run shares the
# cores, it holds the one that its own partner is waiting for, and each operator then takes a whole time slice.
_SHORT_SPINNING = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}  # for GNU's OpenMP, and for Intel's and LLVM's


@dataclass(frozen=True)
class Order:
    """Everything that is needed to do a task, here or on another machine."""

    id: str
    adapter: str
    job: object
    key: str
    inputs: Sequence[tuple[Source, Contents]]  # the user's files, as they were when the task was keyed
    log: Path
    force: bool
    trust_code: bool
    threads: Mapping[str, str]  # variables that set thread counts, on which the last bits of a result may depend


def run_in_child(order: Order, staged: Path, resume: Path, lock: int, progress: Progress) -> Record:
    """The child shares the key's lock, so that if this process is killed, the next run waits for the child's end."""
    started = time.monotonic()
    ours, theirs = Pipe()
    with ours, order.log.open("wb") as output:
        with theirs:
            process = subprocess.Popen(
                # -P: a numpy.py in the user's folder is not imported.
                [sys.executable, "-P", "-u", "-m", "np_cli.runner.worker", str(theirs.fileno()), str(lock)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), lock],
                env=task_environment(order.threads, staged / "scratch"),
                start_new_session=True,  # Ctrl-C reaches this process alone, which ends the child's whole group
            )
        request = (order.adapter, order.job, staged / "artifacts", order.trust_code, resume)
        try:
            reply = _exchange(ours, request, progress)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    match reply:
        case (Outcome() as outcome, int(peak)):
            seconds = time.monotonic() - started
            highlights, warnings = list(outcome.highlights), list(outcome.warnings)
            unmet, ruined = list(outcome.unmet), list(outcome.ruined)
            return Record(outcome.summary, highlights, warnings, seconds, peak, unmet, ruined)
        case (NpError() as error, traceback):
            raise error from WorkerTraceback(traceback)
    cause = signal.strsignal(-process.returncode) if process.returncode < 0 else f"status {process.returncode}"
    killed = " It may have run out of memory." if process.returncode == -signal.SIGKILL else ""
    raise StepError(f"The process of {order.id} died ({cause}).{killed}")


def task_environment(threads: Mapping[str, str], scratch: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    spinning = {} if "OMP_WAIT_POLICY" in inherited else _SHORT_SPINNING  # they would override the user's policy
    return {**_UNLESS_SET, **spinning, **inherited, **threads, "TMPDIR": str(scratch), "PYTHONPATH": python_path()}


def python_path() -> str:
    """The PYTHONPATH with which another process imports this same np."""
    home = str(Path(__file__).parents[2])
    # Named here, site-packages would come before the standard library and the user's own path.
    is_installed = home in (*site.getsitepackages(), site.getusersitepackages())
    return os.pathsep.join(filter(None, [None if is_installed else home, os.environ.get("PYTHONPATH")]))


def _exchange(connection: Connection, request: object, progress: Progress) -> Reply | None:
    """Sends the request, passes progress on, and returns the reply. None if the child dies before it answers."""
    with suppress(EOFError, ConnectionError):
        connection.send(request)
        while True:
            kind, content = connection.recv()
            if kind == "reply":
                return content
            progress(*content)
    return None


@contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """Makes SIGTERM raise KeyboardInterrupt, so that `np cancel` ends the run and not the program that called it."""
    if not receives_signals():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


def receives_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
