"""Columns of times, which may hold dates in any one format."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError, format_list
from simstudy.io.cells import MISSING_NUMBER, factorize_labels
from simstudy.io.cohorts.layout import format_option
from simstudy.io.tables import NumericColumn, TableColumn, convert_to_series, parse_numbers

DAYS_PER_UNIT = {"years": 365.25, "months": 365.25 / 12, "weeks": 7.0, "days": 1.0}

_COMPACT_DATE_RANGE = 1800_00_00, 2200_00_00
_SAMPLE_SIZE = 50
_DATE_PATTERN = re.compile(
    r"\d+([-/.]) ?\d+\1 ?\d+.*|(19|20)\d{6}|.*\d.*[a-z]{3}.*\d.*|[a-z]{3}\D*\d+\D+\d{4}.*",
    re.IGNORECASE,
)
_FORMATS = {
    "%Y-%m-%d": "",
    "%d-%b-%Y": "",
    "%d-%B-%Y": "",
    "%b-%d-%Y": "",
    "%B-%d-%Y": "",
    "%Y-%b-%d": "",
    "%d-%m-%Y": "dmy",
    "%m-%d-%Y": "mdy",
}
"""Each format, and its order of day and month if that can be ambiguous."""


def contains_dates(column: TableColumn) -> bool:
    """Return whether a column holds dates: typed, as text, or as integers such as 20240131."""
    if isinstance(column, NumericColumn) or column.dtype.kind in "fiu":
        low, high = _COMPACT_DATE_RANGE
        first = np.array(column.values[:1], np.float64)
        if not len(first) or first[0] < low:
            return False
        values = parse_numbers(convert_to_series(column).dropna())
        is_date = (values > low) & (values < high) & (values == values.round())
        return bool(len(values) and is_date.all())
    if column.dtype.kind in "Mmb":
        return column.dtype.kind == "M"
    codes, labels = factorize_labels(column.dropna().iloc[:_SAMPLE_SIZE])
    cells = [labels[code] for code in codes if labels[code] not in MISSING_NUMBER]
    return 2 * sum(bool(_DATE_PATTERN.fullmatch(cell)) for cell in cells) > len(cells)


def parse_times(column: TableColumn, unit: str) -> FloatArray:
    """Return numbers unchanged, and durations in `unit`."""
    if not isinstance(column, NumericColumn) and column.dtype.kind == "m":
        return parse_numbers(column.dt.total_seconds()) / 86_400 / DAYS_PER_UNIT[unit]
    return parse_numbers(column)


def parse_dates(columns: Mapping[str, pd.Series[Any]], order: str | None) -> dict[str, FloatArray]:
    """Return dates as days since 1970, without their time of day.

    Without `order`, a column that parses both day first and month first follows the others.
    """
    candidates = {key: _parse_by_order(column, order) for key, column in columns.items()}
    orders = {min(parsed) for parsed in candidates.values() if len(parsed) == 1} - {""}
    days = {}
    for key, parsed in candidates.items():
        if len(parsed) > 1 and len(orders) != 1:
            raise InputError(
                f"The dates in '{columns[key].name}', such as {columns[key].dropna().iloc[0]}, "
                f"could be day first or month first. Give {format_option('dates', 'dmy')} or 'mdy'."
            )
        days[key] = parsed[min(orders if len(parsed) > 1 else parsed)]
    return days


def _parse_by_order(column: pd.Series[Any], order: str | None) -> dict[str, FloatArray]:
    """Map each order of day and month that parses all cells to the days. "" is for any order."""
    if column.dtype.kind == "M":
        return {"": _convert_to_days(column.dt.tz_localize(None))}
    codes, labels = factorize_labels(column)
    cells = np.array(labels, object)
    is_filled = ~np.isin(cells, MISSING_NUMBER)
    dashed = np.array([_normalize_date(cell) for cell in cells], object)
    parsed, invalid_cells = {}, cells[is_filled]
    for date_format, format_order in _FORMATS.items():
        if order and format_order not in ("", order):
            continue
        days = _convert_to_days(pd.to_datetime(dashed, format=date_format, errors="coerce"))
        invalid_cells = min(invalid_cells, cells[is_filled & np.isnan(days)], key=len)
        if not np.isnan(days[is_filled]).any():
            parsed[format_order] = days[codes]
            if not format_order:
                break
    if not parsed:
        raise InputError(
            f"In '{column.name}', these cells are not dates in the format of the others: "
            f"{format_list(map(repr, invalid_cells), 5)}. Use one format with a four-digit year, "
            "such as 2024-01-31."
        )
    if len(parsed) > 1 and np.array_equal(parsed["dmy"], parsed["mdy"], equal_nan=True):
        return {"": parsed["dmy"]}
    return parsed


def _normalize_date(cell: str) -> str:
    """Join the date's fields with dashes. Return "" if it has no four-digit year."""
    if compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", cell):
        return "-".join(compact.groups())
    fields = re.findall(r"\d+|[^\W\d]+", re.sub(r"[ T:]\d{1,2}:\d\d.*", "", cell))
    return "-".join(fields) if any(re.fullmatch(r"\d{4}", field) for field in fields) else ""


def _convert_to_days(timestamps: Any) -> FloatArray:
    days = timestamps.to_numpy().astype("datetime64[D]")
    return np.where(np.isnat(days), np.nan, days.astype(np.float64))
