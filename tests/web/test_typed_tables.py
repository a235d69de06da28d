"""Tables and lists as people type or paste them."""

import numpy as np
import pytest

from simstudy import InputError
from simstudy.io.cells import parse_number
from simstudy.web.typed_tables import parse_typed_table, split_list

PARSERS = dict.fromkeys(("time", "fev1"), parse_number)


@pytest.mark.parametrize(
    "text",
    [
        "-1 70\n2.5 61.5",
        "\N{MINUS SIGN}1\t70\r\n\r\n2,5\t61,5\r\n\t\r\n",
        "-1,70\n2.5,61.5",
        "-1, 70\n2,5, 61,5",
        "-1;70\n2,5; 61,5",
        "-1 : 70\n  2,5   61,5  ",
        "time fev1\n-1 70\n2,5 61,5",
        "Time (years)\tFEV1\n-1\t70\n2.5\t61.5",
        '"id","FEV1","time"\n"a",70,-1\n"a",61.5,2.5',
    ],
)
def test_layouts_give_the_same_table(text):
    assert parse_typed_table(text, PARSERS).to_numpy().tolist() == [[-1, 70], [2.5, 61.5]]


def test_missing_cells_keep_their_column():
    table = parse_typed_table("0\t\t19\n1 70 NA\n2\t66\t", PARSERS | {"bmi": parse_number})
    np.testing.assert_array_equal(table, [[0, np.nan, 19], [1, 70, np.nan], [2, 66, np.nan]])


def test_optional_column_may_be_omitted():
    for text in ("0,5\n2", "time\n0.5\n2"):
        table = parse_typed_table(text, PARSERS, min_width=1)
        np.testing.assert_array_equal(table, [[0.5, np.nan], [2, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 70\n0,0 70", "'0,0 70' is listed twice"),
        ("0 70\n1,5", "which '1,5' does not"),
        ("0,70\n1,61,5", "which '0,70' does not"),
        ("0 2,750", "ambiguous"),
        ("NA 70", "has no time"),
        ("a b\n0 70", "The header has a, b"),
        ("time fev1 bmi\n0 70 20", "The header has"),
        ("id time fev1\n1 0 70\n2 0 60", "Enter one patient"),
        ("0 70\n" * 2001, "Enter one patient"),
    ],
    ids=lambda text: text[:20],
)
def test_malformed_table_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_typed_table(text, PARSERS)


@pytest.mark.parametrize("text", ["0,5 1 2", "0.5,1,2", "0.5, 1, 2,", " 0,5;1;2"])
def test_list_separators(text):
    assert list(map(parse_number, split_list(text))) == [0.5, 1, 2]
