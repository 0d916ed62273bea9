import signal

import pytest


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_reaches_children():
    """A shell starts a background job with SIGINT ignored, which the processes that tests interrupt would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
