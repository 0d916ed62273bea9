"""`np` as a real process."""

import subprocess
import sys
import time

import psutil

# Makes the profile task last until it is stopped.
ENDLESS = ["--set", "profile[0].num_executions=100000000", "--set", "profile[0].timeout=300"]


def start(folder, *arguments, **options):
    command = [sys.executable, "-m", "np_cli", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def task_processes(pid):
    """The descendants that are doing one of np's tasks."""
    try:
        return [
            each for each in psutil.Process(pid).children(recursive=True) if "np_cli.runner.worker" in each.cmdline()
        ]
    except psutil.NoSuchProcess:
        return []


def contents(folder, pattern="**/*"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def artifacts(experiment):
    """Every file that the experiment links."""
    return contents(experiment, "**/[0-9][0-9]_*/artifacts/*")
