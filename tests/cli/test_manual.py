"""docs/reference/commands.md against the commands that there are."""

import re
from pathlib import Path

import pytest
import typer

from np_cli.cli.main import COMMANDS, application

DOCS = Path(__file__).parents[2] / "docs/reference"
PAGE = (DOCS / "commands.md").read_text()
FLAG = r"--[a-z][\w-]*"
SHARED = set(re.findall(rf"^\| `({FLAG})", PAGE, re.MULTILINE))


def leaves():
    for name in COMMANDS:
        command = typer.main.get_command(application(name)).commands[name]
        inner = getattr(command, "commands", {"": command})
        yield from ((f"{name} {word}".strip(), leaf) for word, leaf in inner.items())


LEAVES = dict(leaves())


def commands_in(row):
    return re.findall(r"`np ([a-z]+(?: [a-z]+)?)", row.split(" | ")[0]) if row.startswith("|") else []


def test_the_page_lists_every_command_and_no_other():
    assert {path for row in PAGE.splitlines() for path in commands_in(row)} == set(LEAVES)


@pytest.mark.parametrize("path", LEAVES)
def test_its_rows_or_the_page_of_its_flags_name_every_flag(path):
    rows = "".join(row for row in PAGE.splitlines() if path in commands_in(row))
    pages = "".join((DOCS / page).read_text() for page in re.findall(r"flags\]\((.+?)[#)]", rows))
    named = {flag.replace("_", "-") for flag in re.findall(FLAG, rows + pages)} | SHARED
    options = [each for each in LEAVES[path].params if each.opts[0].startswith("-") and not each.hidden]
    assert [each.opts[0] for each in options if named.isdisjoint(each.opts + each.secondary_opts)] == []


def test_no_row_names_a_flag_that_its_commands_lack():
    for row in filter(commands_in, PAGE.splitlines()):
        options = (each for path in commands_in(row) for each in LEAVES[path].params)
        assert set(re.findall(FLAG, row)) <= {flag for each in options for flag in each.opts + each.secondary_opts}, row
