import importlib
import os

import pytest

from np_cli.errors import StepError
from np_cli.machine.worker import Worker


def test_the_object_stays_in_the_worker():
    with Worker(list, "abc") as worker:
        assert [worker.call(list.pop), worker.call(len)] == ["c", 2]


def test_a_crash_is_an_error():
    with pytest.raises(StepError, match="exit status 7"):
        Worker(os._exit, 7)


def test_torch_cannot_be_imported():
    with pytest.raises(RuntimeError, match="torch"):
        Worker(importlib.import_module, "torch")
