import csv

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy import InputError
from simstudy.io.files import check_overwrite, write_atomically
from simstudy.io.tables import read_table, write_csv


def test_write_atomically_preserves_target_on_error(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(KeyError), write_atomically(path) as temporary:
        temporary.write_text("half")
        raise KeyError
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("kept.txt", "old")]


def test_write_atomically_preserves_file_mode(tmp_path):
    path = tmp_path / "private.txt"
    path.touch(0o600)
    with write_atomically(path) as temporary:
        temporary.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_check_overwrite_requires_flag(tmp_path):
    check_overwrite(tmp_path / "new", None)
    check_overwrite(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="already exists"):
        check_overwrite(tmp_path)


def test_write_csv_escapes_formula_cells(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", "@a", "-b", "-0.5", "'=c"], "x": [-1.0] * 5})
    write_csv(frame, tmp_path / "t.csv")
    rows = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))
    assert [row[0] for row in rows] == ["'=name", "'=1+1", "'@a", "'-b", "-0.5", "''=c"]
    assert rows[1][1] == "-1"
    assert read_table(tmp_path / "t.csv").to_dict("list") == frame.to_dict("list")


WORDS = st.text("ab=é,;\"' \n#", min_size=1, max_size=6).filter(lambda word: word == word.strip())


@given(st.lists(st.tuples(WORDS, st.floats(allow_nan=False)), min_size=1, max_size=8))
def test_write_csv_round_trips_exactly(tmp_path_factory, rows):
    frame = pd.DataFrame(rows, columns=["id", "x"])
    path = tmp_path_factory.mktemp("round") / "t.csv"
    write_csv(frame, path)
    assert read_table(path, text=["id"]).to_dict("list") == frame.to_dict("list")
