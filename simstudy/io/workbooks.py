"""Reading the table in a worksheet. Only cells that are stored as text are parsed."""

import re
import warnings
from pathlib import Path
from typing import Any
lazy import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from python_calamine import CalamineError

from simstudy.core import limits
from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.io.cells import (
    MISSING_TEXT,
    ArrowArray,
    clean_text,
    normalize_label,
    parse_text_columns,
)
from simstudy.io.header import (
    HEADER_SEARCH_ROWS,
    NamePredicate,
    find_header_index,
    format_column_name,
)


def read_workbook(
    path: Path, sheet: str, default_sheet: str, is_text: NamePredicate, decimal: str | None
) -> pd.DataFrame:
    """Read `sheet`, or else `default_sheet` if it exists, or else the only sheet with a table."""
    try:
        _check_workbook_size(path)
        with pd.ExcelFile(path, engine="calamine") as book, warnings.catch_warnings():
            # pandas 3.1 has no way to pass this argument to calamine.
            warnings.filterwarnings("ignore", "The default load_merged_cells")
            grid = _read_sheet(book, path, sheet, default_sheet)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"'{path}' cannot be read as a workbook ({error}). Save it again."
        ) from None
    rows = [[normalize_label(cell) or "" for cell in row] for row in grid[:HEADER_SEARCH_ROWS]]
    header_index = find_header_index(rows, is_text)
    header, body = rows[header_index], grid[header_index + 1 :]
    indices = [index for index, name in enumerate(header) if name or any(body[:, index] != "")]
    names = [format_column_name(header[index], index) for index in indices]
    texts = {index: _extract_text_cells(body[:, index]) for index in indices}
    unparsed = {index: texts[index] for index in indices if not is_text(header[index])}
    texts |= parse_text_columns(unparsed, decimal, default_mark=".")
    frame = pd.DataFrame({index: _merge_cells(body[:, index], texts[index]) for index in indices})
    return frame.set_axis(names, axis="columns")


def _extract_text_cells(cells: Any) -> ArrowArray:
    labels = [normalize_label(cell) if isinstance(cell, str) else None for cell in cells]
    labels = [None if label in MISSING_TEXT else label for label in labels]
    return clean_text(pa.chunked_array([labels], pa.large_string()))


def _merge_cells(cells: Any, parsed_text: ArrowArray) -> pd.Series[Any]:
    """Combine a column's typed cells with the values of its text cells."""
    pairs = zip(cells, parsed_text.to_pylist(), strict=True)
    return pd.Series([value if isinstance(cell, str) else cell for cell, value in pairs])


def _read_sheet(book: pd.ExcelFile, path: Path, sheet: str, default_sheet: str) -> Any:
    """Return the selected sheet's cells as an object array, without its empty rows."""
    names = [str(name) for name in book.sheet_names]
    requested = (sheet or default_sheet).strip().casefold()
    matches = [name for name in names if name.strip().casefold() == requested]
    if sheet and not matches:
        raise InputError(f"'{path}' has no sheet '{sheet}'. {suggest_choice(sheet, names)}")
    grids = {}
    for name in matches[:1] or names:
        grid = pd.read_excel(book, name, header=None, dtype=object, na_filter=False).to_numpy()
        is_filled = np.vectorize(lambda cell: bool(normalize_label(cell)), otypes=[bool])(grid)
        grids[name] = grid[np.ix_(is_filled.any(axis=1), is_filled.any(axis=0))]
    names = [name for name, grid in grids.items() if min(grid.shape) > 1] or list(grids)
    if len(names) > 1:
        raise InputError(
            f"'{path}' has several sheets: {format_list(names)}. Name one, as in "
            f"'{path}#{names[0]}'."
        )
    if not grids[names[0]].size:
        raise InputError(f"The sheet '{names[0]}' of '{path}' is empty.")
    return grids[names[0]]


def _check_workbook_size(path: Path) -> None:
    """Refuse an archive or a sheet dimension past the limits, before it is loaded."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        limits.check_limit(
            limits.MAX_FILE_BYTES, size, f"bytes unpacked from '{path}'", "Save it as CSV."
        )
        for name in archive.namelist():
            with archive.open(name) as member:
                corner = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(4096))
            if corner:
                width = sum((letter - ord("@")) * 26**i for i, letter in enumerate(corner[1][::-1]))
                remedy = "Delete the rows and columns outside the table, or save it as CSV."
                limits.check_limit(
                    limits.MAX_WORKBOOK_CELLS, width * int(corner[2]), f"cells in '{path}'", remedy
                )
