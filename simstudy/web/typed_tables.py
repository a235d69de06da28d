"""Parsing a small table that was typed, or pasted from a spreadsheet or a CSV file."""

import re
from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from simstudy.core.errors import InputError, format_list
from simstudy.core.limits import check_limit
from simstudy.io.cells import MISSING_NUMBER
from simstudy.io.tables import match_name

type CellParser = Callable[[str], float | str]

_MAX_ROWS = 2_000
_DELIMITER = re.compile(r"[\t;:]")
_WHITESPACE = re.compile(r",?\s+")
_NUMBER_START = re.compile(r"[^\w]*\d")


def parse_typed_table(
    text: str, parsers: Mapping[str, CellParser], min_width: int | None = None
) -> pd.DataFrame:
    """Parse a row from each line of `text`, with a column for each of `parsers`.

    A header is optional. It may reorder the columns, and add an `id` with one value. A cell may
    be missing in any column but the first. With `min_width`, a line may end after that many cells.

    Raises
    ------
    InputError
        If a line is malformed or repeated. The message quotes it.
    """
    lines = [line.strip(" ") for line in text.splitlines() if line.strip(" \t,;")]
    check_limit(_MAX_ROWS, len(lines), "lines", "Enter one patient.")
    names = list(parsers)
    rows = _split_lines(lines, min_width or len(names))
    if rows and _is_header(rows[0]):
        omitted_names = names[len(rows[0]) :] if min_width else []
        names = _match_header(rows[0] + omitted_names, names)
        lines, rows = lines[1:], rows[1:]
    if min_width:
        rows = [row + [""] * (len(names) - len(row)) for row in rows]
    records = [_parse_row(*pair, names, parsers) for pair in zip(lines, rows, strict=True)]
    table = pd.DataFrame(records, columns=names)
    if "id" in names and table["id"].nunique() > 1:
        raise InputError(f"The ids are {format_list(table['id'].unique())}. Enter one patient.")
    if (is_duplicate := table.duplicated()).any():
        raise InputError(f"'{lines[is_duplicate.argmax()]}' is listed twice. Remove one.")
    return table[list(parsers)].astype(float) if table.empty else table[list(parsers)]


def split_list(text: str) -> list[str]:
    """Split typed numbers. A single comma between digits is a decimal mark."""
    words = _WHITESPACE.split(_DELIMITER.sub(" ", text).strip(" ,"))
    return words[0].split(",") if len(words) == 1 and words[0].count(",") > 1 else words


def _split_lines(lines: Sequence[str], column_count: int) -> list[list[str]]:
    """Split at commas only if that divides every line alike. Otherwise they are decimal marks."""
    rows = [[cell.strip(' "') for cell in line.split(",")] for line in lines]
    has_header = bool(rows) and _is_header(rows[0])
    width = len(rows[0]) if has_header else column_count
    is_csv = width > 1 and all(len(row) == width for row in rows)
    if is_csv and not any(re.search(r"[\s;:]", cell) for row in rows[has_header:] for cell in row):
        return rows
    patterns = (_DELIMITER if _DELIMITER.search(line) else _WHITESPACE for line in lines)
    return [
        [cell.strip(' "') for cell in pattern.split(line)]
        for pattern, line in zip(patterns, lines, strict=True)
    ]


def _is_header(cells: Sequence[str]) -> bool:
    return not any(_NUMBER_START.match(cell) for cell in cells)


def _match_header(header: Sequence[str], expected: Sequence[str]) -> list[str]:
    """Return the column that each cell names. One unknown name may stand for one absent column."""
    matches = [match_name((*expected, "id"), cell) for cell in header]
    absent = [name for name in expected if name not in matches]
    names = [name or "".join(absent) for name in matches]
    if not set(expected) <= set(names) <= {*expected, "id"} or len(set(names)) < len(names):
        raise InputError(
            f"The header has {format_list(header)}, but the columns are {format_list(expected)}. "
            "Correct or remove it."
        )
    return names


def _parse_row(
    line: str, cells: Sequence[str], names: Sequence[str], parsers: Mapping[str, CellParser]
) -> dict[str, float | str]:
    if len(cells) != len(names):
        raise InputError(
            f"Each line holds {format_list(names)} with spaces between them, which '{line}' does "
            "not."
        )
    try:
        record = {
            name: parsers.get(name, str)(cell)
            for name, cell in zip(names, cells, strict=True)
            if cell not in MISSING_NUMBER
        }
    except InputError as error:
        raise InputError(f"In '{line}': {error}") from None
    if (first_name := next(iter(parsers))) not in record:
        raise InputError(f"'{line}' has no {first_name}.")
    return record
