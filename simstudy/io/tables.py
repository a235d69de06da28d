"""Reading a table in any supported format, accessing its columns, and writing CSV."""

import codecs
import csv
import re
import stat
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from io import StringIO
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
lazy from pyarrow import csv as arrow_csv

from simstudy.core import limits
from simstudy.core.arrays import Column, FloatArray
from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.io.cells import (
    FORMULA_START,
    MISSING_NUMBER,
    ArrowArray,
    factorize_labels,
    normalize_label,
    parse_text_columns,
)
from simstudy.io.delimited import read_delimited
from simstudy.io.files import read_content, write_atomically
from simstudy.io.header import NamePredicate
from simstudy.io.typed_formats import TYPED_FORMATS, read_typed_file
from simstudy.io.workbooks import read_workbook

TableSource = str | Path | pd.DataFrame


class NumericColumn(NamedTuple):
    """The part of a numeric Series that parsers read. A Series takes ten times as long to build."""

    name: str
    values: Column

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype


type TableColumn = pd.Series[Any] | NumericColumn


def convert_to_series(column: TableColumn) -> pd.Series[Any]:
    return (
        pd.Series(column.values, name=column.name) if isinstance(column, NumericColumn) else column
    )


_WORKBOOK = re.compile(r"(.*\.(?:xlsx|xlsm|xlsb|xls|ods))(?:#(.*))?", re.IGNORECASE | re.DOTALL)
_DETECTION_LIMIT = re.compile(
    r"[<>≤≥]|(?i:b?l?lo[dq]|ulo[dq]|b[lq][lq]|n\.?d\.?$|not detect|undetect)"
)


def read_table(
    source: TableSource,
    *,
    text: Iterable[str] = (),
    decimal: str | None = None,
    sheet: str = "",
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a table, skipping empty rows and the titles above its header.

    Parameters
    ----------
    source
        A DataFrame, or the path of delimited text, a workbook (``book.xlsx#name`` selects a
        sheet), or a Parquet, Stata, SAS or rds file.
    text
        Columns to return as text, such as ids. Other text columns of delimited text or a
        workbook become numbers if all their cells are numbers.
    decimal
        The decimal mark of numbers stored as text, "." or ",". By default it is inferred.
    sheet
        The sheet to read if the workbook has it. Otherwise its only table is read.
    encoding
        The encoding of text that is not Unicode; cp1252 by default. It also overrides the
        encoding that a SAS file declares.

    Returns
    -------
    pandas.DataFrame

    Raises
    ------
    InputError
        If the file is missing, malformed or past a limit.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise InputError(f"encoding {encoding!r} is unknown. Give a name like 'cp1250'.") from None
    text_names = {_normalize_name(name) for name in text}

    def is_text(name: Any) -> bool:
        return _normalize_name(name) in text_names

    if isinstance(source, pd.DataFrame):
        return _convert_typed_columns(source, is_text)
    if not isinstance(source, str | Path):
        raise InputError(f"A table is a pandas DataFrame or a path, not a {type(source).__name__}.")
    workbook = _WORKBOOK.fullmatch(str(source))
    path = Path(workbook[1] if workbook else source).expanduser()
    byte_count = _get_file_size(path)
    limits.check_limit(limits.MAX_FILE_BYTES, byte_count, f"bytes in '{path}'", "Split the file.")
    if workbook:
        frame = read_workbook(path, workbook[2] or "", sheet, is_text, decimal)
    elif path.suffix.lower() in TYPED_FORMATS:
        frame = read_typed_file(path, encoding)
    else:
        content = read_content(path, limit_lines=True)
        return read_delimited(content, path, is_text, decimal, encoding)
    return _convert_typed_columns(frame, is_text)


def _get_file_size(path: Path) -> int:
    with suppress(OSError, ValueError):
        if not stat.S_ISDIR((status := path.stat()).st_mode):
            return status.st_size
    raise InputError(f"There is no file '{path}'. Check its name and directory.")


def _convert_typed_columns(frame: pd.DataFrame, is_text: NamePredicate) -> pd.DataFrame:
    """Convert the `is_text` columns to labels, and other columns of `Decimal` to floats."""
    frame = frame.copy(deep=False)
    for index, (name, column) in enumerate(frame.items()):
        if is_text(str(name)):
            codes, labels = factorize_labels(column)
            frame.isetitem(index, pd.array([label or None for label in labels], "str").take(codes))
        elif column.dtype == object and pd.api.types.infer_dtype(column) == "decimal":
            frame.isetitem(index, parse_numbers(column))
    return frame


@lru_cache(maxsize=4096)
def _normalize_name(name: Any) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def find_column(frame: pd.DataFrame, name: str) -> str | None:
    """Return the label in `frame.columns` that matches `name`, or None.

    Letter case and surrounding whitespace are ignored, and a space matches an underscore.
    """
    return match_name(tuple(frame.columns.tolist()), name)


@lru_cache(maxsize=1024)
def match_name(columns: tuple[str, ...], name: str) -> str | None:
    """Return the element of `columns` that matches `name` by the rule of `find_column`."""
    key = _normalize_name(name)
    matches = [column for column in columns if column == name]
    matches = matches or [column for column in columns if _normalize_name(column) == key]
    if len(matches) > 1:
        raise InputError(
            f"Several columns are called '{name}': {format_list(matches)}. Rename all but one."
        )
    return matches[0] if matches else None


def require_column(frame: pd.DataFrame, name: str, table: str = "The table", hint: str = "") -> str:
    """Return the result of `find_column`, or raise `InputError` with the nearest name."""
    if (label := find_column(frame, name)) is None:
        nearest = suggest_choice(name, map(str, frame.columns))
        raise InputError(f"{table} has no column '{name}'. {nearest} {hint}".strip())
    return label


def parse_numbers(column: TableColumn, decimal: str | None = None) -> FloatArray:
    """Return a column as floats, with NaN for empty cells. Only its text cells are parsed.

    Raises
    ------
    InputError
        If a cell is not a number, or the decimal mark is ambiguous.
    """
    if isinstance(column, NumericColumn) or column.dtype.kind in "fiub":
        return np.array(column.values, np.float64)
    codes, uniques = pd.factorize(column)
    distinct = np.append(np.asarray(uniques, dtype=object), np.nan)  # code -1 is an empty cell
    is_text = np.array([not isinstance(cell, Real | Decimal) for cell in distinct])
    cells = pa.array(map(normalize_label, distinct[is_text]), pa.large_string())
    values = parse_text_columns({0: cells}, decimal)[0]
    if values.type != cells.type:
        distinct[is_text] = values.cast(pa.float64(), safe=False).to_numpy(False)
        return distinct.astype(np.float64)[codes]
    labels = [label for label in cells.to_pylist() if label and label not in MISSING_NUMBER]
    if words := [label for label in labels if not re.fullmatch(r"[-+]?[0-9.,]+", label)]:
        remedy = "Correct or empty those cells, and remove any row of units or totals."
        if any(_DETECTION_LIMIT.match(word) for word in words):
            remedy = (
                "A value past a detection limit is written as <5 or >100, and only a marker may "
                "have one. Emptying such cells would bias the fit."
            )
        raise InputError(
            f"The column '{column.name}' must hold numbers, but holds "
            f"{format_list(map(repr, words), 5)}. {remedy}"
        )
    raise InputError(
        f"In the column '{column.name}', such as {format_list(map(repr, labels[:3]))}, it is "
        "unclear which mark is the decimal one. Save the numbers with one decimal mark and no "
        "thousands separator, or say which it is with decimal= (--decimal)."
    )


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Write a table atomically, without its index, for R's `read.csv` and for spreadsheets.

    The encoding is UTF-8 without a byte-order mark, which R would add to the first column's
    name. Booleans are TRUE and FALSE, and text that a spreadsheet would evaluate is escaped.
    """
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        write_csv_stream(frame, file)


def write_csv_stream(frame: pd.DataFrame, stream: BinaryIO) -> None:
    """Write the bytes of `write_csv` to `stream`."""
    header = StringIO()
    names = _escape_formula_cells(pa.array(map(str, frame.columns), pa.large_string())).to_pylist()
    csv.writer(header, lineterminator="\n").writerow(names)
    columns = [_format_column(column) for _, column in frame.items()]
    needs_quotes = any(
        pc.any(pc.match_substring_regex(cells.unique(), r'[",\r\n]')).as_py()
        for cells in columns
        if cells.type == pa.large_string()
    )
    options = arrow_csv.WriteOptions(
        include_header=False, quoting_style="needed" if needs_quotes else "none"
    )
    stream.write(header.getvalue().encode())
    arrow_csv.write_csv(pa.table(columns, names), stream, options)


def _format_column(column: pd.Series[Any]) -> ArrowArray:
    if column.dtype.kind in "fiu":
        return pa.array(column, from_pandas=True)
    if pd.api.types.infer_dtype(column) == "boolean":
        values = pa.array(column, pa.bool_(), from_pandas=True)
        return pc.if_else(values, "TRUE", "FALSE").cast(pa.large_string())
    text = pa.array(column.astype("string"), pa.large_string(), from_pandas=True)
    return _escape_formula_cells(text)


def _escape_formula_cells(cells: ArrowArray) -> ArrowArray:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, except signed numbers."""
    if not pc.any(pc.match_substring_regex(cells.unique(), f"^{FORMULA_START}")).as_py():
        return cells
    is_number = pc.match_substring_regex(cells, r"^[-+]\d*\.?\d+([eE][-+]?\d+)?$")
    return pc.if_else(
        is_number, cells, pc.replace_substring_regex(cells, f"^{FORMULA_START}", r"'\0")
    )
