"""The most memory that a process has held."""

import re
import resource
import sys
from pathlib import Path

_STATUS = Path("/proc/self/status")
_RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024


def peak_memory() -> int:
    """Resident bytes of this process. Linux's getrusage would count what the parent held before exec."""
    if _STATUS.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", _STATUS.read_text())):
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RUSAGE_UNIT


def peak_memory_of_children() -> int:
    """Resident bytes of the largest child that has ended."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * _RUSAGE_UNIT
