"""The child's side of np_cli.runner.child. What it prints is the task's log."""

import faulthandler
import gc
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from np_cli.errors import NpError, StepError, first_line
from np_cli.machine.memory import peak_memory, peak_memory_of_children
from np_cli.runner.space import out_of_space
from np_cli.steps.jobs import Context

_PROGRESS_SECONDS = 0.1


class _Reporter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._activity = ""
        self._sent_at = 0.0

    def __call__(self, activity: str, done: int, total: int) -> None:
        if activity != self._activity:
            print(time.strftime("%H:%M:%S"), activity)
        elif done != total and time.monotonic() - self._sent_at < _PROGRESS_SECONDS:
            return
        self._activity, self._sent_at = activity, time.monotonic()
        self._connection.send(("progress", (activity, done, total)))


def _die_with_parent(connection: Connection) -> None:
    """The parent sends nothing more, so this wakes only when it is gone, even if it was killed outright."""
    with suppress(EOFError, OSError):
        connection.recv()
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    faulthandler.enable()
    gc.set_threshold(700, 10, 1000)  # full collections took a fifth of the time of importing, and of tracing a model
    connection = Connection(int(sys.argv[1]))
    for descriptor in sys.argv[1:]:
        os.set_inheritable(int(descriptor), False)
    adapter, job, output, trust_code, resume = connection.recv()
    watchdog = threading.Thread(target=_die_with_parent, args=(connection,), daemon=True)
    watchdog.start()
    module, _, function = adapter.partition(".")
    reply: tuple[object, object]
    try:
        run = getattr(importlib.import_module(f"np_cli.steps.{module}"), function)
        outcome = run(job, Context(output, _Reporter(connection), trust_code, resume))
        print(*outcome.highlights, *outcome.warnings, f"{time.strftime('%H:%M:%S')} Done", sep="\n")
        reply = (outcome, max(peak_memory(), peak_memory_of_children()))
    except Exception as error:
        with suppress(OSError):  # the log may be on a disk that is full
            traceback.print_exc()
        cause = first_line(error)
        known = error if isinstance(error, NpError) else StepError(f"{module} failed: {type(error).__name__}: {cause}")
        reply = (out_of_space(error) or known, traceback.format_exc())
    connection.send(("reply", reply))
    watchdog.join()  # the parent ends the group, which is quicker than unloading the libraries


if __name__ == "__main__":
    main()
