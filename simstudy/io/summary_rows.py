"""Detecting rows of totals or means, which spreadsheet users append to a table of records."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray
from simstudy.core.errors import InputError, format_list
from simstudy.io.cells import normalize_label

_STATISTIC = (
    r"(grand |sub-? ?)?totals?|sums?|means?|averages?|avg|median|overall|all|summary|count|n"
    r"|s\.?d|s\.?e|std\.?( ?dev)?|stdev|standard (deviation|error)|min(imum)?|max(imum)?"
    r"|gesamt|summe|mittelwert|moyenne|somme|totaal|totale"
)
_SUMMARY_LABEL = rf"(?i)\s*(({_STATISTIC})( patients| rows| of .*| ?\(.*\))?[:. ]*)"


def check_summary_rows(
    frame: pd.DataFrame,
    id_column: str | None = None,
    *,
    label_columns: Iterable[str] = (),
    table_name: str = "The table",
) -> None:
    """Refuse a table that has a row of totals, means or other statistics among its records.

    Parameters
    ----------
    frame
        The table as `read_table` returns it.
    id_column
        The column that identifies a record (a patient or a replicate), as `frame` spells it.
    label_columns
        Columns in which a word such as "mean" can be a real value, as an estimator's name can.
        There it marks a summary only in a row without an id or, if there is no `id_column`, when
        it occurs once and all other labels repeat. The first column always counts as one.
    table_name
        The subject of the error message.

    Raises
    ------
    InputError
        The message gives the number and the cells of each summary row.
    """
    if len(frame) < 2 or frame.columns.has_duplicates:
        return
    is_summary = np.zeros(len(frame), dtype=bool)
    lacks_id = np.ones_like(is_summary)
    if id_column is not None:
        lacks_id = frame[id_column].isna().to_numpy()
        is_summary |= _find_summary_ids(frame[id_column])
    for name in {frame.columns[0], *label_columns} - {id_column}:
        is_candidate = _match_summary_labels(frame[name]) & lacks_id
        if is_candidate.any() and id_column is None:
            is_unique = ~frame[name].duplicated(keep=False).to_numpy()
            is_candidate &= is_unique & (~is_unique[~is_candidate]).all()
        is_summary |= is_candidate
    is_summary[-1] |= lacks_id[-1] and _is_last_row_aggregate(frame)
    if is_summary.any():
        rows = [_format_row(frame, index) for index in np.flatnonzero(is_summary)[:10].tolist()]
        raise InputError(
            f"{table_name} has a summary row, such as a total or a mean, among its records: "
            f"{format_list(rows, 5)}. Delete that row, or give it another label if it is a record."
        )


def _format_row(frame: pd.DataFrame, index: int) -> str:
    labels = filter(None, map(normalize_label, frame.iloc[index]))
    return f"data row {index + 1} ({format_list(labels, 4)})"


def _match_summary_labels(column: pd.Series[Any]) -> BoolArray:
    if column.dtype.kind not in "OU":
        return np.zeros(len(column), dtype=bool)
    labels = pd.Series(column.unique()).astype("str")
    return column.isin(labels[labels.str.fullmatch(_SUMMARY_LABEL)]).to_numpy()


def _find_summary_ids(ids: pd.Series[Any]) -> BoolArray:
    is_summary = _match_summary_labels(ids)
    if is_summary.any() and ids[~is_summary].astype("str").str.isalpha().any():
        # Among initials or first names, "SD" and "Max" are patients.
        return is_summary & ~ids.astype("str").str.fullmatch("(?i)..?|max|min").to_numpy(bool)
    return is_summary


def _is_last_row_aggregate(frame: pd.DataFrame) -> bool:
    """Return whether each number of the last row is its column's sum or mean, up to rounding."""
    varying_count, has_empty_cell = 0, False
    for _, column in frame.items():
        value, others = column.iloc[-1], column.iloc[:-1]
        if pd.isna(value):
            has_empty_cell |= bool(others.notna().all())
        elif column.dtype.kind in "fiu" and np.isfinite(value):
            exponent = int(Decimal(str(value)).as_tuple().exponent)
            tolerance = 0.5 * 10.0 ** min(exponent, -1) + 1e-12 * abs(value)
            if not min(abs(value - others.sum()), abs(value - others.mean())) <= tolerance:
                return False
            varying_count += others.min() < others.max()
        elif _match_summary_labels(column.iloc[-1:])[0] and not (others == value).any():
            has_empty_cell = True
        else:
            return False
    # Without an empty cell, a record can equal the mean of a few others by chance.
    return varying_count >= 1 if has_empty_cell else varying_count >= 2 and len(frame) > 4
