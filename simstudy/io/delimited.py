"""Reading delimited text: its encoding, separator and header row, then Arrow's CSV reader."""

import codecs
import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO, StringIO, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.internals import create_dataframe_from_blocks  # type: ignore[import-not-found]
from pandas.arrays import ArrowStringArray
lazy from bs4 import UnicodeDammit
lazy from pyarrow import csv as arrow_csv

from simstudy.core.errors import InputError
from simstudy.io.cells import MISSING_TEXT, ArrowArray, cast_numbers, clean_text, parse_text_columns
from simstudy.io.header import (
    HEADER_SEARCH_ROWS,
    NamePredicate,
    find_header_index,
    format_column_name,
)

_TEXT_DTYPE = pd.StringDtype("pyarrow", np.nan)
_PLAIN_NUMBERS = re.compile(r"-?\d+(\.\d+)?(,(-?\d+(\.\d+)?|NA|))*")
_QUICK_SEARCH_ROWS = 6
"""Enough to recognise a header in the first line, which spares most files the full search."""
# In cp1252, Central European letters and UTF-8 sequences become symbols inside words.
_MOJIBAKE = re.compile(r"[£¥¹³¼¾¯][^\W\d_¹²³]|[^\W\d_][Ÿ¿]|[ÃÂ][\xa0-\xbf]")


def read_delimited(
    content: bytes, path: Path, is_text: NamePredicate, decimal: str | None, encoding: str | None
) -> pd.DataFrame:
    """Parse text with commas, semicolons, tabs, bars or spaces between its cells."""
    content = _transcode_to_utf8(content, path, encoding)
    for line_count in (_QUICK_SEARCH_ROWS, HEADER_SEARCH_ROWS):
        lines = list(islice(_open_text(content), line_count))
        separator, header, header_index, sample_rows = _detect_layout(lines, is_text)
        if header_index == 0 and all(header) and any(map(is_text, header)):
            break
    names = [format_column_name(cell, index) for index, cell in enumerate(header)]
    body = memoryview(content)[len("".join(lines[: header_index + 1]).encode()) :]
    has_decimal_point = separator == "," and decimal != ","  # otherwise 2.750 can be 2750
    text_types = [pa.large_string()] * len(names)
    columns = None
    if not _has_padding(content, separator):
        if has_decimal_point:  # parsing numbers directly saves a pass over their text
            columns = _read_rows(body, separator, _guess_types(names, sample_rows, is_text))
        columns = columns or _read_rows(body, separator, text_types)
    if columns is None:
        columns = _read_rows(_normalize_rows(body, path, separator, len(names)), ",", text_types)
    if columns is None:
        raise InputError(f"'{path}' has a row of over 1 MB. Remove the columns that are not used.")
    cells = {
        index: column
        for index, column in enumerate(map(clean_text, columns))
        if header[index] or column.null_count < len(column)
    }
    unparsed = {index: column for index, column in cells.items() if not is_text(names[index])}
    if has_decimal_point:
        unparsed = {index: cast_numbers(column) for index, column in unparsed.items()}
    cells |= parse_text_columns(unparsed, decimal, default_mark="," if separator == ";" else ".")
    frame = _build_frame([names[index] for index in cells], list(cells.values()))
    may_have_blank_rows = all(column.null_count for column in cells.values())
    return frame.dropna(how="all", ignore_index=True) if may_have_blank_rows else frame


def _build_frame(names: list[str], columns: list[ArrowArray]) -> pd.DataFrame:
    """Return what Arrow's `to_pandas` would, without the fixed cost that dominates a small file."""
    blocks: list[tuple[Any, Any]] = []
    arrays_by_dtype: dict[np.dtype[Any], dict[int, Any]] = defaultdict(dict)
    for index, column in enumerate(columns):
        if column.type == pa.large_string():
            blocks.append((_wrap_text(column), np.array([index])))
        else:
            values = column.to_numpy(zero_copy_only=False)
            arrays_by_dtype[values.dtype][index] = values
    for arrays in arrays_by_dtype.values():
        blocks.append((np.array(list(arrays.values())), np.array(list(arrays))))
    labels = _wrap_text(pa.array(names, pa.large_string()))
    rows = pd.RangeIndex.from_range(range(len(columns[0]) if columns else 0))
    frame: pd.DataFrame = create_dataframe_from_blocks(blocks, rows, pd.Index(labels, copy=False))
    return frame


def _wrap_text(cells: ArrowArray) -> ArrowStringArray:
    return ArrowStringArray(cells, dtype=_TEXT_DTYPE)  # type: ignore[call-arg]


def _transcode_to_utf8(content: bytes, path: Path, encoding: str | None) -> bytes:
    """Decode by the byte-order mark, or else as UTF-8, or else as `encoding`."""
    if not content.isascii():
        fallback = codecs.lookup(encoding or "cp1252").name
        decoded = UnicodeDammit(content, user_encodings=["utf-8", fallback])
        text, used = decoded.unicode_markup or "", decoded.original_encoding or ""
        is_unicode = used.startswith("utf") and not decoded.contains_replacement_characters
        is_plausible = used == fallback and (encoding or not _MOJIBAKE.search(text))
        if not (is_unicode or is_plausible or "\0" in text):
            raise InputError(
                f"'{path}' is neither UTF-8 nor {fallback} text. Save it as CSV UTF-8, or give its "
                "encoding with encoding= (--encoding), such as cp1250 for Central Europe."
            )
        content = unicodedata.normalize("NFC", text).encode()
    if b"\0" in content:
        raise InputError(f"'{path}' is not a text file. Save it as CSV UTF-8, xlsx or Parquet.")
    if not content or content.isspace():
        raise InputError(f"'{path}' is empty. Export it again.")
    return content


def _open_text(content: bytes | memoryview) -> TextIOWrapper:
    return TextIOWrapper(BytesIO(content), "utf-8", newline="")


def _create_reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(
        (line.strip(" \r\n") + "\n" for line in lines),
        delimiter=separator,
        skipinitialspace=True,
        escapechar="\\" if separator == " " else None,  # as R's write.table escapes quotes
    )


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    """Return one row per line. A row that spans several lines has the index of its last."""
    rows: list[list[str]] = []
    reader = _create_reader(lines, separator)
    with suppress(csv.Error):  # a cell past csv's size limit; the rows above it suffice
        for row in reader:
            rows += [[]] * (reader.line_num - len(rows) - 1) + [list(map(str.strip, row))]
    return rows or [[]]


def _detect_layout(
    lines: list[str], is_expected: NamePredicate
) -> tuple[str, list[str], int, list[list[str]]]:
    """Return the separator, the header's cells, the header's line index and the rows below it."""
    sample, layouts = "".join(lines), []
    for separator in [",", *(candidate for candidate in ";\t| " if candidate in sample)]:
        rows = _split_lines(lines, separator)
        index = find_header_index(rows, is_expected, separator)
        header, body = rows[index], [row for row in rows[index + 1 :] if any(row)]
        if separator == " " and any(cell.endswith((",", ";")) for cell in header):
            continue
        match_count = sum(len(row) - len(header) in (0, 1) for row in body)
        is_table = len(header) > 1 and 2 * match_count >= len(body)
        has_expected_name = any(map(is_expected, header))
        score = is_table, has_expected_name, separator != " ", len(header) > 1, match_count
        layouts.append(((*score, len(header)), separator, header, index, body))
    _, separator, header, index, body = max(layouts, key=lambda layout: layout[0])
    if body and all(len(row) == len(header) + 1 for row in body):
        # R's write.table gives row names no header cell. An extra comma may instead be decimal.
        may_be_decimal = separator == "," and "." not in sample and lines[-1][0] != '"'
        if not any(row[-1] for row in body):
            header = [*header, ""]
        elif len({row[0] for row in body}) == len(body) and not may_be_decimal:
            header = ["", *header]
    return separator, header, index, body


def _has_padding(content: bytes, separator: str) -> bool:
    """Return whether spaces or escapes surround cells in a way that Arrow would misread."""
    if separator == " ":
        return any(padding in content for padding in (b"  ", b" \n", b" \r", b"\n ", b'\\"'))
    return b'"' in content and b' "' in content  # the first search is ten times faster


def _guess_types(names: list[str], rows: list[list[str]], is_text: NamePredicate) -> list[Any]:
    """Return each column's Arrow type from its first `rows`. None lets Arrow infer it."""
    types: list[Any] = [pa.large_string()] * len(names)
    for index, (name, *cells) in enumerate(zip(names, *rows, strict=False)):
        if not is_text(name) and _PLAIN_NUMBERS.fullmatch(text := ",".join(cells)):
            types[index] = pa.float64() if "." in text else None  # later cells may be fractions
    return types


def _read_rows(body: memoryview, separator: str, types: list[Any]) -> list[ArrowArray] | None:
    """Return the columns, or None if a row does not match `types` or lacks a closing quote."""
    names = list(map(str, range(len(types))))
    schema = {name: x for name, x in zip(names, types, strict=True) if x is not None}
    # A copy, since Arrow's I/O thread would need the GIL to release Python's memory, even at exit.
    buffer = pa.allocate_buffer(len(body))
    memoryview(buffer).cast("B")[:] = body
    try:
        columns: list[ArrowArray] = arrow_csv.read_csv(
            buffer,
            arrow_csv.ReadOptions(column_names=names, use_threads=False),
            arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                column_types=schema,
                null_values=MISSING_TEXT,
                strings_can_be_null=True,
                true_values=[],
                false_values=[],
                check_utf8=False,
            ),
        ).columns
    except pa.ArrowInvalid:
        return None
    columns = [x.cast(pa.large_string()) if x.type == pa.string() else x for x in columns]
    return None if _has_unclosed_quote(body, separator, columns[-1]) else columns


def _has_unclosed_quote(body: memoryview, separator: str, last_column: ArrowArray) -> bool:
    """Return whether the last cell has only an opening quote, which Arrow accepts."""
    if last_column.type != pa.large_string():
        return bytes(body[-100:]).rpartition(separator.encode())[2].count(b'"') == 1
    last_cell = last_column[-1].as_py() if len(last_column) else None
    unclosed = b'"' + (last_cell or "").encode().replace(b'"', b'""')
    return bool(last_cell) and body[-len(unclosed) :] == unclosed


def _normalize_rows(body: memoryview, path: Path, separator: str, width: int) -> memoryview:
    """Return the rows as CSV, without blank rows and comments. Refuse a row of another width."""
    output, row = StringIO(), None
    writer = csv.writer(output)
    with suppress(csv.Error):  # an unclosed quotation mark makes a cell too long
        for row in _create_reader(chain(_open_text(body), [""]), separator):
            if not "".join(row).strip(" \t\x1a") or (len(row) != width and row[0].startswith("#")):
                continue
            if len(row) != width:
                raise InputError(
                    f"In '{path}', the row {separator.join(row)[:80]!r} has {len(row)} cells, but "
                    f"the header has {width}. Correct or remove it. A cell that contains "
                    f"{separator!r} must be between quotation marks."
                )
            writer.writerow(row)
        if row == []:  # the appended empty line was not taken as part of a cell
            return memoryview(output.getvalue().encode() or b"\n")
    raise InputError(f"'{path}' has a quotation mark that is never closed. Close or remove it.")
