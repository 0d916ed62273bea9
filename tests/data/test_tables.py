import pytest

from np_cli.data.descriptions import Columns
from np_cli.data.tables import check_second_text, open_table
from np_cli.errors import InputError

SHORT = ("cheap flights", "angle bracket", "paris", "dog food")
LONG = ("the film is very good", "a quick brown fox lives", "anna lives in paris now", "the dog was not bad")


def proposed(tmp_path, header, first=SHORT):
    """The Fix line's columns, or None if the table is read as it is."""
    rows = (f"{short},{long},{row % 2}\n" for row, (short, long) in enumerate(zip(first, LONG, strict=True)))
    (tmp_path / "t.csv").write_text(f"{header},label\n{''.join(rows)}")
    try:
        check_second_text(open_table(tmp_path / "t.csv", Columns()), Columns())
    except InputError as error:
        return error.fix.rpartition("columns: ")[2]
    return None


@pytest.mark.parametrize(
    "header", ["query_text,passage_text", "search_term,product_title", "Query1,passage", "q,d", "aspect,sentence"]
)
def test_a_short_query_is_never_dropped(tmp_path, header):
    first, second = header.split(",")
    assert proposed(tmp_path, header) == f'{{text: "{first}", text_pair: "{second}", label: "label"}}'


def test_a_column_that_may_be_a_query_or_a_category_is_left_to_the_user(tmp_path):
    assert proposed(tmp_path, "q,d", ["paris"] * 4) == '{text: <column>, text_pair: <column>, label: "label"}'


@pytest.mark.parametrize(
    ("name", "cells"),
    [("query_id", ["doc_1", "doc_2"] * 2), ("question_type", ["who", "why"] * 2), ("day", ["2020-01-02"] * 4)],
)
def test_ids_and_notes_are_no_text(tmp_path, name, cells):
    assert proposed(tmp_path, f"{name},text", cells) is None
    assert proposed(tmp_path, f"{name},review", cells) == '{text: "review", label: "label"}'
