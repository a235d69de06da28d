"""Parsing one column of a user's table as a marker, a covariate, labels or a binary indicator."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, Column, FloatArray
from simstudy.core.errors import InputError, format_list
from simstudy.formula.levels import mark_level_order, mark_logical
from simstudy.io.cells import factorize_labels, normalize_label
from simstudy.io.tables import NumericColumn, TableColumn, convert_to_series, parse_numbers

_DASHES = frozenset({"-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}"})
EMPTY_SPELLINGS = _DASHES | {
    *("", "?", "na", "n/a", "n.a", "nan", "nat", "null", "<na>", "\\n", "#n/a", "#null!")
}
"""The spellings of an empty cell after `fold_text`, which turns "." into ""."""

_NUMBER = re.compile(r"[-+(\u2212]?[\d.,\s]*\d([eE][-+]?\d+)?[-)]?")
_MAX_TYPICAL_LEVELS = 10
"""A column with more distinct values than this is more likely numeric than categorical."""
_BINARY_VALUES = {"1": 1, "yes": 1, "y": 1, "true": 1, "0": 0, "no": 0, "n": 0, "false": 0}
_CENSORED_CELL = re.compile(r"(?:(?P<below><=?|=<|≤)|>=?|≥)\s*(?P<limit>[-+\u2212]?[.,]?\d.*)")


def is_empty(values: Column) -> BoolArray:
    return np.asarray(pd.isna(values))


def fold_text(text: str) -> str:
    """Return `text` without letter case, repeated spaces or final full stops."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())


def _normalize_labels(cells: Iterable[Any], empty_spellings: Collection[str]) -> list[str | None]:
    labels = map(normalize_label, cells)
    return [None if not label or fold_text(label) in empty_spellings else label for label in labels]


def parse_labels(column: TableColumn, empty_spellings: Collection[str]) -> Column:
    """Return the cells as text, with None for the empty ones."""
    codes, labels = factorize_labels(convert_to_series(column))
    return np.array(_normalize_labels(labels, empty_spellings), object)[codes]


def parse_marker(column: TableColumn, decimal: str | None) -> tuple[FloatArray, Column | None]:
    """Return a marker's values, and their `Cohort.censoring` if a cell is such as <5 or >100.

    No and yes are 0 and 1.
    """
    if isinstance(column, NumericColumn) or column.dtype.kind in "fiub":
        return parse_numbers(column), None
    codes, cells = pd.factorize(column)
    limits = np.array([*cells.tolist(), None], object)  # code -1 is an empty cell
    signs = np.zeros(len(limits), np.int8)
    for index, cell in enumerate(limits.tolist()):
        if isinstance(cell, str) and (match := _CENSORED_CELL.fullmatch(cell.strip())):
            limits[index] = match["limit"]
            signs[index] = -1 if match["below"] else 1
    distinct = pd.Series(limits, dtype=object, name=column.name)
    try:
        values = parse_numbers(distinct, decimal)
    except InputError:
        if (flags := parse_binary(distinct, EMPTY_SPELLINGS)) is None or signs.any():
            raise
        values = flags
    return values[codes], signs[codes] if signs.any() else None


def parse_covariate(column: TableColumn, *, is_category: bool = False) -> Column:
    """Return a covariate as numbers or text. One mistyped number must not make it a category.

    `is_category` is true if the formula declares it categorical. The result's dtype declares a
    Categorical's level order, and whether the column is true/false.
    """
    if column.dtype.kind == "b":
        return mark_logical(parse_numbers(column))
    if isinstance(column, NumericColumn) or column.dtype.kind in "fiu":
        return parse_numbers(column)
    if column.dtype.kind in "mM":
        raise InputError(f"The covariate '{column.name}' holds dates. Convert them to numbers.")
    codes, cells = factorize_labels(column)
    # Beside "+", a dash is a negative test result.
    empty_spellings = EMPTY_SPELLINGS - _DASHES if "+" in cells else EMPTY_SPELLINGS
    labels = _normalize_labels(cells, empty_spellings)
    levels = sorted({label for label in labels if label is not None})
    values = np.array(labels, object)[codes]
    if isinstance(column.dtype, pd.CategoricalDtype):
        check_level_spellings(levels, column.name)
        order = _normalize_labels(column.dtype.categories.tolist(), empty_spellings)
        return mark_level_order(values, dict.fromkeys(filter(None, order)))
    if {level.casefold() for level in levels} <= {"true", "false"}:
        flags = [np.nan if label is None else label.casefold() == "true" for label in labels]
        return mark_logical(np.array(flags, float)[codes])
    if not is_category and _has_numeric_levels(levels, column.name):
        try:
            return parse_numbers(column)
        except InputError as error:
            raise InputError(f"{error} If it is a category, write C({column.name}).") from None
    check_level_spellings(levels, column.name)
    return values


def _has_numeric_levels(levels: list[str], name: object) -> bool:
    if 2 < len(levels) <= _MAX_TYPICAL_LEVELS and all(map(str.isdecimal, levels)):
        raise InputError(
            f"The column '{name}' holds {format_list(levels)} as text. Convert it to numbers or, "
            f"if it is a category, write C({name})."
        )
    match_number = _NUMBER.search if len(levels) > _MAX_TYPICAL_LEVELS else _NUMBER.fullmatch
    numeric = [level for level in levels if not level[0].isalpha() and match_number(level)]
    return 2 * len(numeric) > len(levels)


def check_level_spellings(levels: list[str], name: object) -> None:
    """Refuse two levels that are equal after `fold_text`."""
    spellings: dict[str, str] = {}
    for level in levels:
        if (first := spellings.setdefault(fold_text(level), level)) != level:
            raise InputError(
                f"The column '{name}' holds both {first!r} and {level!r}. Use one spelling or, if "
                "they are different levels, rename one."
            )


def parse_binary(column: TableColumn, empty_spellings: Collection[str]) -> Column | None:
    """Return 1, 0, and NaN for an empty cell; or None if the column has other codes."""
    if isinstance(column, NumericColumn) or column.dtype.kind in "fiub":
        values = parse_numbers(column)
        return None if np.count_nonzero(np.abs(values * (values - 1)) > 0) else values
    codes, labels = factorize_labels(column)
    keys = list(map(fold_text, labels))
    is_binary = set(keys) <= {*empty_spellings, *_BINARY_VALUES}
    return np.array([_BINARY_VALUES.get(key, np.nan) for key in keys])[codes] if is_binary else None
