import gc
import signal

import pytest

gc.set_threshold(700, 10, 1000)  # as in np's own workers


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_reaches_children():
    """A shell starts a background job with SIGINT ignored, which the processes that tests interrupt would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
