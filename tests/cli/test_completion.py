"""Pressing Tab in a real bash."""

import os
import pty
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.experiments import make_experiment


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    """Types some text and a Tab into a new user's shell, and gives what the line then holds."""
    home = tmp_path_factory.mktemp("home")
    make_experiment(home)
    env = os.environ | {
        "HOME": str(home),
        "TERM": "dumb",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    subprocess.run(["bash", "-c", "np --install-completion && true"], env=env, check=True)
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(
        ["bash", "-i"], stdin=theirs, stdout=theirs, stderr=theirs, cwd=home, env=env, start_new_session=True
    )

    def after_a_tab(text):
        os.write(ours, f"{text}\t\x01printf '<%s>' \"\x05\"\n".encode())  # Ctrl-A and Ctrl-E go to the line's ends
        seen = ""
        while not (line := re.search(r"<(np .*?)>", seen)):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096).decode()
        return line[1]

    yield after_a_tab
    shell.kill()
    shell.wait()
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("np exper", "np experiments "),
        ("np experiments det", "np experiments detail "),
        ("np --debug cache prune --dry", "np --debug cache prune --dry-run "),
        ("np run --executor r", "np run --executor ray "),
        ("np projects create p --target x", "np projects create p --target xnnpack "),
        ("np experiments create e --steps go,ff", "np experiments create e --steps go,ffn "),
        ("np export --checkpoint IN", "np export --checkpoint INPUT_MODEL "),
        ("np validate projects/ti", "np validate projects/tiny/"),
    ],
)
def test_a_tab_completes(complete, typed, completed):
    assert complete(typed) == completed


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_pass_the_line_in_another_variable(shell):
    asking = {"_NP_COMPLETE": f"complete_{shell}", "_TYPER_COMPLETE_FISH_ACTION": "get-args"}
    env = os.environ | asking | {"_TYPER_COMPLETE_ARGS": "np jobs in"}
    assert "info" in subprocess.run([sys.executable, "-m", "np_cli"], env=env, capture_output=True, text=True).stdout
