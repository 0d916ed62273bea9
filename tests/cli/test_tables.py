import sys

import pytest

from np_cli.cli.tables import show_table
from np_cli.report.tables import Table

PROSE = "Loads in transformers. KLD 0.32 on 128 tokens of a calibration sample."
ROWS = [("first", "cached", f"{PROSE}\nShort."), ("second", "skipped", "")]


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        (120, [f"first    cached    {PROSE}", " " * 19 + "Short.", "second   skipped"]),
        (50, ["first    cached", f"  {PROSE[:48].rstrip()}", f"    {PROSE[49:]}", "  Short.", "second   skipped"]),
    ],
)
def test_prose_goes_under_its_row_in_a_narrow_terminal(capsys, monkeypatch, width, expected):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    show_table(Table("", ("Step", "Status", ""), ROWS, ends_in_prose=True))
    assert capsys.readouterr().out.splitlines()[2:] == expected
