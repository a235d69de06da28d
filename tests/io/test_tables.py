import bz2
import gzip
import lzma
import os
import tracemalloc
import unicodedata
import zipfile
from datetime import datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy import InputError
from simstudy.core import limits
from simstudy.io.cells import parse_number
from simstudy.io.tables import find_column, parse_numbers, read_table, require_column

CLEAN = "id,time,fev1,site\n007,0,87.5,Orléans\n007,0.25,-1.5,Orléans\n12,1,1090.25,Lyon\n"
EXPECTED = {
    "id": ["007", "007", "12"],
    "time": [0, 0.25, 1],
    "fev1": [87.5, -1.5, 1090.25],
    "site": ["Orléans", "Orléans", "Lyon"],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FILE_VARIANTS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CLEAN.replace("\n", "\r").encode(),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "separate accents": CLEAN.replace("é", "e\u0301").encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "decimal commas": EUROPEAN.encode("cp1252"),
    "thousands points": EUROPEAN.replace("1090", "1.090").encode(),
    "thousands spaces": EUROPEAN.replace("1090", "1\u00a0090").encode(),
    "thousands commas": CLEAN.replace("1090.25", '"1,090.25"').encode(),
    "minus sign": CLEAN.replace("-", "\u2212").encode(),
    "separator line": f"sep=;\n{EUROPEAN}".encode(),
    "title": f"Spirometry,,,\n,,,\n{CLEAN}".encode(),
    "title with commas": f"Spirometry, all sites, 2024\n\n{EUROPEAN}".encode(),
    "comments": f"# Exported: 2024-01-31\n# By: A, B, C, D, E\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("\n12", "\n\n  \n,,,\n12").encode() + b",,,\n\n",
    "spaces": CLEAN.replace("Lyon", '"Lyon"').replace(",", " , ").encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "no last line end": CLEAN.strip().encode(),
    "space-separated": CLEAN.replace(",", " ").encode(),
    "aligned columns": ("  " + CLEAN.replace(",", "   ").replace("\n", " \n  ")).encode(),
    "spaces and decimal commas": EUROPEAN.replace(";", " ").encode(),
    "spaces below a title": f"Spirometry of all sites in 2024\n{CLEAN.replace(',', ' ')}".encode(),
    "long preamble": ("Export: all\n" * 20 + CLEAN).encode(),
    "comment and end-of-file mark": CLEAN.replace("\n12", "\n# Lyon\n12").encode() + b"\x1a",
    "gzip": gzip.compress(EUROPEAN.encode("cp1252")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.fixture
def read_csv_content(tmp_path):
    def read_bytes(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, text=["id"], **options)

    return read_bytes


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variant_parses_like_clean_file(read_csv_content, name):
    assert read_csv_content(FILE_VARIANTS[name]).to_dict("list") == EXPECTED


@given(st.text("abcdeéèüößñçåø", min_size=1, max_size=12), st.sampled_from(["utf-8", "cp1252"]))
def test_accents_decode_from_utf8_and_cp1252(tmp_path_factory, word, encoding):
    path = tmp_path_factory.mktemp("accents") / "table.csv"
    path.write_bytes(f"id,site\n1,{word}\n2,x\n".encode(encoding))
    assert read_table(path)["site"][0] == word


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id,ml,time\n1,"2,750",0.5\n', 2750),
        ("id;ml;time\n1;2.750;0,5\n", 2750),
        ("id;ml;time\n1;2.750;0.5\n", 2.75),
        ("id;ml\n1;2,750\n", 2.75),
        ("id,ml\n1,2.750\n", 2.75),
    ],
)
def test_decimal_mark_is_inferred_from_columns_or_separator(read_csv_content, content, expected):
    assert read_csv_content(content)["ml"][0] == expected


@pytest.mark.parametrize("content", ['id,ml\n1,"2,750"\n', "id;ml\n1;2.750\n"])
def test_ambiguous_decimal_mark_requires_option(read_csv_content, content):
    with pytest.raises(InputError, match="which mark is the decimal"):
        parse_numbers(read_csv_content(content)["ml"])
    assert {read_csv_content(content, decimal=mark)["ml"][0] for mark in ".,"} == {2.75, 2750}


def test_missing_value_spellings_depend_on_column_type(read_csv_content):
    frame = read_csv_content("id,x,drug,ok\n1,NA,None,TRUE\n2,.,null,false\n3,1.5,NA,True\n")
    np.testing.assert_array_equal(frame["x"], [np.nan, np.nan, 1.5])
    assert frame["drug"].fillna("empty").tolist() == ["None", "null", "empty"]
    assert frame["ok"].tolist() == [True, False, True]


def test_row_names_from_r_do_not_shift_the_columns(read_csv_content):
    for content in ('"id"\t"x"\n"1"\t7\t2.5\n', '"","id","x"\n"1",7,2.5\n'):
        assert read_csv_content(content)[["id", "x"]].to_dict("list") == {"id": ["7"], "x": [2.5]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"\x00\x01\x81\xff" * 50, "not a text file"),
        ("id,x\n1,2,5\n2,3,5\n", "'1,2,5' has 3 cells"),
        ("id,x,y\n1,2,3\n2,3\n3,4,5\n", "'2,3' has 2 cells"),
        ('id,x\n1,"a\n2,b\n', "never closed"),
        ('id,x,y\n1,"a,b",3\n2,3\n', "'2,3' has 2 cells"),
        ("id,x,y\n2,3\n1,2,3\n3,4,5\n", "'2,3' has 2 cells"),
        ("id,x\n1,2\n2,3\n3,4,5\n", "'3,4,5' has 3 cells"),
        ("id x y\n1 2 3\n2  3\n3 4 5\n", "'2 3' has 2 cells"),
        (gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        ("id,site\n1,Łódź\n".encode("cp1250"), "--encoding"),
        ("id,site\n1,Białystok\n".encode("cp1250"), "--encoding"),
        ("id,site\n1,Orléans\n".encode() + "2,Orléans\n".encode("cp1252"), "--encoding"),
    ],
)
def test_malformed_file_is_refused_with_reason(read_csv_content, content, message):
    with pytest.raises(InputError, match=message):
        read_csv_content(content)


def test_parse_numbers_quotes_non_numeric_cells(read_csv_content):
    with pytest.raises(InputError, match=r"'x' must hold numbers, but holds '#DIV/0!', '<5'"):
        parse_numbers(read_csv_content("id,x\n1,2.5\n2,#DIV/0!\n3,<5\n")["x"])


def test_find_column_ignores_case_and_whitespace():
    frame = pd.DataFrame(columns=[" FEV1 ", "Age C", "x", "X", "Dup", "DUP", 3])
    assert [find_column(frame, n) for n in ("fev1", "age_c", "X", "y")] == [
        " FEV1 ",
        "Age C",
        "X",
        None,
    ]
    with pytest.raises(InputError, match="Several columns"):
        find_column(frame, "dup")
    with pytest.raises(InputError, match="Did you mean 'Age C'"):
        require_column(frame, "age_x")


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


ROWS = [list(EXPECTED), *zip(*EXPECTED.values(), strict=True)]


def test_workbook_notes_and_title_are_skipped(tmp_path):
    rows = [["Spirometry"], [], *([None, *row] for row in ROWS)]
    path = write_workbook(tmp_path / "book.XLSX", notes=[["Read me"], ["first"]], data=rows)
    assert read_table(path, text=["id"]).to_dict("list") == EXPECTED


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = write_workbook(tmp_path / "book.xlsx", Other=[["a", "b"], [1, 2]], Visits=ROWS)
    with pytest.raises(InputError, match="several sheets: Other, Visits"):
        read_table(path)
    with pytest.raises(InputError, match="Did you mean 'Visits'"):
        read_table(f"{path}#visit")
    assert len(read_table(f"{path}#other", sheet="visits")) == 1
    assert len(read_table(path, sheet="visits")) == 3


def test_oversized_sheet_dimension_is_refused_before_loading(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "id", 1
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(InputError, match="past the limit"):
        read_table(tmp_path / "book.xlsx")


def test_parquet_keeps_a_named_index_and_ids_become_text(tmp_path):
    pd.DataFrame({"id": [7.0, 12.0], "x": [1, 2]}).set_index("id").to_parquet(
        tmp_path / "t.parquet"
    )
    frame = read_table(tmp_path / "t.parquet", text=["ID"])
    assert frame.to_dict("list") == {"id": ["7", "12"], "x": [1, 2]}


@pytest.mark.parametrize(
    "name", ["t.xlsx", "t.parquet", "zip.xlsx", "t.dta", "t.sas7bdat", "t.rds"]
)
def test_content_that_mismatches_suffix_is_refused(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    zipfile.ZipFile(tmp_path / "zip.xlsx", "w").close()
    with pytest.raises(InputError, match="cannot be read as"):
        read_table(tmp_path / name)


def test_read_table_does_not_mutate_dataframe():
    frame = pd.DataFrame({"id": [1, 2]})
    assert read_table(frame, text=["id"])["id"].tolist() == ["1", "2"]
    assert frame["id"].tolist() == [1, 2]


@pytest.mark.skipif(os.name == "nt", reason="pipes have no path there")
def test_read_table_reads_pipe():
    source, sink = os.pipe()
    os.write(sink, b"id,time\n1,0\n2,1\n")
    os.close(sink)
    assert read_table(f"/dev/fd/{source}")["time"].tolist() == [0, 1]
    os.close(source)


def test_row_limit_is_checked_before_loading(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VISITS", 2_000_000)
    (tmp_path / "t.csv").write_text("id,time,fev1\n" + "1,0,80.25\n" * 2_000_001)
    tracemalloc.start()
    with pytest.raises(InputError, match="2,000,001 rows or more"):
        read_table(tmp_path / "t.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize(("limit", "size"), [("MAX_FILE_BYTES", 20), ("MAX_VISITS", 2)])
def test_file_past_the_limits_is_refused(read_csv_content, monkeypatch, limit, size):
    monkeypatch.setattr(limits, limit, size)
    with pytest.raises(InputError, match=f"past the limit of {size}"):
        read_csv_content(CLEAN)


@pytest.mark.parametrize(
    ("name", "content"),
    [("MAX_VISITS", b"1,0\n"), ("MAX_FILE_BYTES", b"0000")],
    ids=["rows", "bytes"],
)
def test_compressed_file_limits_are_checked_before_loading(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(limits, name, 2_000_000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(content * 5_000_000, compresslevel=1))
    tracemalloc.start()
    with pytest.raises(InputError, match="past the limit of 2,000,000"):
        read_table(tmp_path / "t.csv.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7e6


@given(st.text(st.characters(categories=["Lu", "Lo"]), min_size=1, max_size=8))
def test_valid_utf8_is_always_utf8(tmp_path_factory, word):
    path = tmp_path_factory.mktemp("utf8") / "table.csv"
    path.write_text(f"id,site\n1,ΔF508/{word}\n", encoding="utf-8")
    for encoding in (None, "cp1250"):
        actual = read_table(path, encoding=encoding)["site"][0]
        assert actual == unicodedata.normalize("NFC", f"ΔF508/{word}")


@pytest.mark.parametrize(
    ("word", "encoding"), [("Łódź", "cp1250"), ("Москва", "windows-1251"), ("£k", "cp1252")]
)
def test_encoding_option_decodes_other_code_pages(read_csv_content, word, encoding):
    assert (
        read_csv_content(f"id,site\n1,{word}\n".encode(encoding), encoding=encoding)["site"][0]
        == word
    )


def test_unknown_encoding_is_refused(read_csv_content):
    with pytest.raises(InputError, match="encoding 'polish' is unknown"):
        read_csv_content(CLEAN, encoding="polish")


def test_text_after_many_numbers_keeps_the_whole_column_as_text(read_csv_content):
    frame = read_csv_content("id,code\n" + "1,007\n" * 300_000 + "2,A7\n")
    assert frame["code"].unique().tolist() == ["007", "A7"]


def test_header_without_rows_gives_an_empty_table(read_csv_content):
    frame = read_csv_content("id,time\n")
    assert (frame.columns.tolist(), len(frame)) == (["id", "time"], 0)


def test_typed_workbook_cells_ignore_the_decimal_option(tmp_path):
    rows = [
        ["id", "fev1", "mixed", "seen"],
        [7, 2.751, 2.751, datetime(2020, 1, 2)],
        ["007", 3.125, "1.234,5", "NA"],
    ]
    frame = read_table(write_workbook(tmp_path / "t.xlsx", data=rows), text=["id"], decimal=",")
    assert frame[["id", "fev1", "mixed"]].to_dict("list") == {
        "id": ["7", "007"],
        "fev1": [2.751, 3.125],
        "mixed": [2.751, 1234.5],
    }
    assert frame["seen"].tolist() == [pd.Timestamp("2020-01-02"), pd.NaT]


def test_decimal_cells_are_numbers(tmp_path):
    frame = pd.DataFrame({"id": [Decimal("70.0"), Decimal(8)], "fev1": [Decimal("2.751"), None]})
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        actual = read_table(source, text=["id"], decimal=",")
        assert actual["id"].tolist() == ["70", "8"]
        np.testing.assert_array_equal(actual["fev1"], [2.751, np.nan])
    arrow_column = frame["fev1"].astype(pd.ArrowDtype(pa.decimal128(4, 3)))
    np.testing.assert_array_equal(parse_numbers(arrow_column), [2.751, np.nan])


def test_parse_numbers_parses_only_text_cells():
    column = pd.Series([2.751, 3, "1,5", ".", None], dtype=object)
    np.testing.assert_array_equal(parse_numbers(column), [2.751, 3, 1.5, np.nan, np.nan])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0,1", 0.1), (" -2,5 ", -2.5), ("\u221212.73", -12.73), ("1.700", 1.7), ("+3", 3)],
)
def test_parse_number_accepts_either_decimal_mark(text, expected):
    assert parse_number(text) == expected


@pytest.mark.parametrize("text", ["1,200", "", "NA", "true", "inf", "2 L"])
def test_parse_number_refuses_ambiguous_or_non_numeric_text(text):
    with pytest.raises(InputError, match=r"Write 1200 or 1\.2|not a number"):
        parse_number(text)


@given(
    st.sampled_from([",", ";", "\t", ", "]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), max_size=3),
)
def test_blank_rows_of_any_width_are_skipped(tmp_path_factory, separator, newline, blanks):
    rows = [["x", "id", "site"], ["", "1", '"a\nb"'], ["2.5", "2", ""], ["", "3", "c"]]
    for index, width in blanks:
        rows.insert(index, [""] * width)
    path = tmp_path_factory.mktemp("blank") / "table.csv"
    path.write_bytes(newline.join(map(separator.join, rows)).encode())
    actual = read_table(path, text=["id"]).fillna({"x": -1, "site": "none"})
    expected = {"x": [-1, 2.5, -1], "id": ["1", "2", "3"], "site": ["a\nb", "none", "c"]}
    assert actual.to_dict("list") == expected


@pytest.mark.parametrize("content", ['id,x\n1,"a', 'id,x\n1,5" tall\n2,"a ""b""\n3,c\n'])
def test_unclosed_quote_in_last_column_is_refused(read_csv_content, content):
    with pytest.raises(InputError, match="never closed"):
        read_csv_content(content)


def test_quoted_comma_does_not_change_decimal_point_of_other_columns(read_csv_content):
    actual = read_csv_content('id,fev1,visits\n1,2.750,"1,2"\n2,3.125,"3,4"\n')
    assert actual["fev1"].tolist() == [2.75, 3.125]


def test_read_table_returns_writable_columns(read_csv_content):
    actual = read_csv_content(CLEAN)
    actual.loc[0, "fev1"] = 1.0
    assert actual["fev1"].tolist() == [1.0, -1.5, 1090.25]


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("1", "2.5", 2.5),
        ("1.5", ".", np.nan),
        ("1", " 2 ", 2),
        ("1.5", "<5", "<5"),
        ("1", "x", "x"),
    ],
)
def test_cell_below_the_first_rows_changes_the_type(first, last, expected, tmp_path):
    (path := tmp_path / "table.csv").write_text("id,y\n" + f"1,{first}\n" * 20 + f"2,{last}\n")
    table = read_table(path, text=["id"])
    np.testing.assert_equal(table["y"].iloc[-1], expected)
    table.loc[0, "y"] = table.loc[1, "y"]  # the arrays are writable


def test_truncated_quoted_number_is_refused(tmp_path):
    (path := tmp_path / "table.csv").write_text('id,y\n"1","7.25"\n"2","8')
    with pytest.raises(InputError, match="never closed"):
        read_table(path, text=["id"])
