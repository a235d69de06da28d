"""Converting text cells to numbers, booleans and missing values."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core.arrays import IntArray
from simstudy.core.errors import InputError

MISSING_TEXT = ("", "NA", "N/A", "n/a", "#N/A")
"""Spellings of a missing value in any column."""
MISSING_NUMBER = (*MISSING_TEXT, "na", "NaN", "nan", "NAN", "NULL", "null", ".", "-")
"""Spellings of a missing value in a numeric column."""
FORMULA_START = r"'*[-=+@\t\r]"
"""Text that a spreadsheet would evaluate. It is written with a leading apostrophe."""

type ArrowArray = Any

_GROUP_SEPARATORS = {".": "[, '\u00a0\u202f]", ",": "[. '\u00a0\u202f]"}
_NUMBER_PATTERNS = {
    mark: "^[-+\N{MINUS SIGN}]?"
    rf"(([1-9]\d{{0,2}}({groups}\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    "|^[-+]?(?i:inf|infinity)$"
    for mark, groups in _GROUP_SEPARATORS.items()
}
_BOOLEAN_PATTERN = "^(?i:true|false)$"
_ANY_VALUE = re.compile("|".join([*_NUMBER_PATTERNS.values(), _BOOLEAN_PATTERN]))
_SAMPLE_SIZE = 200
"""The cells that are tested first, since a failed cast or match scans the whole column."""


def normalize_label(cell: Any) -> str | None:
    """Return a cell as text, equal for 2 and 2.0, or None if it is empty."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).strip() or None
    if isinstance(cell, float):
        return None if cell != cell else repr(float(cell)).removesuffix(".0")
    if isinstance(cell, Decimal):
        return None if cell.is_nan() else f"{cell.normalize():f}"
    return None if cell is None or cell is pd.NA or cell is pd.NaT else str(cell)


def parse_number(text: str) -> float:
    """Parse one typed number with either decimal mark. 1.700 is 1.7, and 1,700 is ambiguous.

    Raises
    ------
    InputError
        If `text` is not a finite number, or is ambiguous.
    """
    parsed = _parse_by_decimal_mark(pa.array([text.strip()], pa.large_string()), ".,")
    if len(parsed) == 2 and "," in text:
        choices = " or ".join(f"{values[0].as_py():g}" for values in parsed.values())
        raise InputError(f"{text!r} is ambiguous. Write {choices}.")
    value = next((values[0].as_py() for values in parsed.values()), None)
    if value is None or isinstance(value, bool) or not math.isfinite(value):
        raise InputError(f"{text!r} is not a number.")
    return float(value)


def factorize_labels(column: pd.Series[Any]) -> tuple[IntArray, list[str]]:
    """Return each cell's index into the distinct labels, of which the last is "" for empty."""
    codes, distinct = pd.factorize(column)
    return codes, [*(normalize_label(cell) or "" for cell in distinct.tolist()), ""]


def clean_text(cells: ArrowArray) -> ArrowArray:
    """Trim whitespace, set missing values to null and undo the escaping of formulas.

    `cells` is a chunked array in which `MISSING_TEXT` without whitespace is already null.
    """
    if cells.type != pa.large_string() or not any(map(_has_special_edge, cells.chunks)):
        return cells
    cells = _set_null(pc.utf8_trim_whitespace(cells), MISSING_TEXT)
    return pc.replace_substring_regex(cells, f"^'({FORMULA_START})", r"\1")


def _has_special_edge(chunk: ArrowArray) -> bool:
    """Return whether a cell may start or end with whitespace or an apostrophe.

    As int8, the bytes of all whitespace are below the apostrophe's. Cleaning unconditionally
    would add a third to the time of reading a clean file.
    """
    _, offset_buffer, data_buffer = chunk.buffers()
    is_special = np.frombuffer(data_buffer or b"", np.int8) <= ord("'")
    if not np.count_nonzero(is_special):
        return False
    offsets = np.frombuffer(offset_buffer, np.int64, len(chunk) + 1)
    return any(is_special.take(offsets - shift, mode="clip").any() for shift in (0, 1))


def cast_numbers(cells: ArrowArray) -> ArrowArray:
    """Cast text to integers, or else to floats with a decimal point, or else return it as it is."""
    if cells.type != pa.large_string() or _starts_with_word(cells):
        return cells
    for arrow_type in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            cells[:_SAMPLE_SIZE].cast(arrow_type)
            return cells.cast(arrow_type)
    return cells


def _starts_with_word(cells: ArrowArray) -> bool:
    """Return whether the first cell is neither a number, a boolean nor a missing value."""
    first = cells[0].as_py() if len(cells) else None
    return bool(first and first not in MISSING_NUMBER and not _ANY_VALUE.match(first))


def parse_text_columns(
    columns: Mapping[int, ArrowArray], decimal: str | None = None, default_mark: str | None = None
) -> dict[int, ArrowArray]:
    """Convert each column whose cells are all numbers, or all booleans.

    Without `decimal`, a column such as 2,750 and 3,120 takes the decimal mark of the other
    columns, or else `default_mark` if it contains that. If it is still ambiguous it stays text,
    which is an error only for a caller that needs its numbers.
    """
    candidates = [_parse_by_decimal_mark(cells, decimal or ".,") for cells in columns.values()]
    marks = {mark for parsed in candidates if len(parsed) == 1 for mark in parsed if mark}
    results = dict(columns)
    for (index, cells), parsed in zip(columns.items(), candidates, strict=True):
        if len(parsed) == 1 or (parsed and len(marks) == 1):
            results[index] = parsed[min(parsed if len(parsed) == 1 else marks)]
        elif parsed and default_mark and pc.any(pc.match_substring(cells, default_mark)).as_py():
            results[index] = parsed[default_mark]
    return results


def _parse_by_decimal_mark(cells: ArrowArray, marks: str) -> dict[str, ArrowArray]:
    """Map each mark that parses all cells to the values. The key is "" if no mark is needed."""
    if cells.type != pa.large_string():  # `cast_numbers` has parsed it
        return {"." if cells.type == pa.float64() else "": cells}
    if _starts_with_word(cells):
        return {}
    cells = _set_null(cells, MISSING_NUMBER)
    if (numbers := cast_numbers(cells)).type == pa.int64():
        return {"": numbers}
    if _is_full_match(cells, _BOOLEAN_PATTERN):
        return {"": pc.equal(pc.utf8_lower(cells), "true")}
    parsed = {}
    for mark in marks:
        if mark == "." and numbers.type == pa.float64():
            parsed[mark] = numbers
        elif _is_full_match(cells, _NUMBER_PATTERNS[mark]):
            plain = pc.replace_substring_regex(cells, _GROUP_SEPARATORS[mark], "")
            plain = pc.replace_substring(plain, "\N{MINUS SIGN}", "-")
            parsed[mark] = pc.replace_substring(plain, mark, ".").cast(pa.float64())
    if len(parsed) == 2 and parsed["."].equals(parsed[","]):
        return {"": parsed["."]}
    return parsed


def _set_null(cells: ArrowArray, spellings: Sequence[str]) -> ArrowArray:
    is_missing = pc.is_in(cells, pa.array(spellings, pa.large_string()))
    return pc.if_else(is_missing, None, cells) if pc.any(is_missing).as_py() else cells


def _is_full_match(cells: ArrowArray, pattern: str) -> bool:
    return all(
        pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py()
        for part in (cells[:_SAMPLE_SIZE], cells)
    )
