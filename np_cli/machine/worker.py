"""An object that lives in a fresh Python process, where its memory is its own and by default PyTorch is barred."""

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from np_cli.errors import NpError, StepError

Held = TypeVar("Held")
Result = TypeVar("Result")

_START = "from np_cli.machine.worker import serve; serve()"
_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; "


class Worker(Generic[Held]):
    """Holds `build(*arguments)`. Functions travel by name, so they must be importable."""

    def __init__(self, build: Callable[..., Held], *arguments: object, torch: bool = False) -> None:
        start = _START if torch else _WITHOUT_TORCH + _START
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", start],  # -P: a file in the user's folder never shadows a library
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"},
        )
        try:
            self._ask(build, arguments)
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[[Held], Result]) -> Result:
        return self._ask(function, ())

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ask(self, function: Callable[..., object], arguments: tuple[object, ...]) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((function, arguments), self._process.stdin)
            self._process.stdin.flush()
            error, result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError) as broken:
            problem = f"A worker process died, with exit status {self._process.wait()}."
            raise StepError(problem, "If the status is -9, the machine ran out of memory.") from broken
        if error:
            raise error
        return result


def serve() -> None:
    """The worker's side: builds the object, then calls each function on it, until the parent goes away."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not reach the pipe
    held: list[object] = []
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[Exception | None, object]
            try:
                if held:
                    reply = None, function(*held)
                else:
                    held, reply = [function(*arguments)], (None, None)
            except NpError as error:
                reply = error, None
            except Exception:
                reply = RuntimeError(traceback.format_exc()), None
            pickle.dump(reply, replies)
            replies.flush()
