"""One table of a cohort."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from simstudy.core.arrays import IntArray
from simstudy.io.cohorts.layout import ALL_COLUMNS, CohortLayout, format_option
from simstudy.io.cohorts.missing_codes import find_declared_codes
from simstudy.io.summary_rows import check_summary_rows
from simstudy.io.tables import (
    NumericColumn,
    TableColumn,
    TableSource,
    match_name,
    read_table,
    require_column,
)


class CohortTable:
    """A user's table, with case-insensitive column lookup and declared codes read as empty.

    The id column is the first of `id_names` that it has.
    """

    def __init__(
        self, source: TableSource, title: str, id_names: tuple[str, ...], layout: CohortLayout
    ) -> None:
        if not isinstance(source, pd.DataFrame):
            source = read_table(
                source,
                text=id_names,
                decimal=layout.decimal,
                sheet=title,
                encoding=layout.encoding,
            )
        self.frame, self.title = source, title
        self.names = _list_labels(source)
        self.id_name = self.find_first_name(id_names)
        if self.id_name is None and any(source.index.names):
            self.frame = source.reset_index(allow_duplicates=True)
            self.names = _list_labels(self.frame)
            self.id_name = self.find_first_name(id_names)
        self._missing = layout.missing
        self.masked_counts: dict[str, int] = {}
        """For each column that was read, the number of cells with a declared code."""

    def find_name(self, name: str) -> str | None:
        """Return the column label that matches `name`, or None."""
        return match_name(self.names, name)

    def find_first_name(self, names: Iterable[str]) -> str | None:
        """Return the column label that matches the earliest of `names`, or None."""
        return next(filter(None, map(self.find_name, names)), None)

    def get_cells(self, name: str, option: str = "") -> TableColumn:
        """Return the result of `get_column`, but as a `NumericColumn` if it is a NumPy array."""
        if not self._missing and (label := match_name(self.names, name)) is not None:
            # Private to pandas, but its public accessors all build a Series.
            values = self.frame._get_column_array(self.names.index(label))  # type: ignore[operator]
            if isinstance(values, np.ndarray) and values.dtype.kind in "fiub":
                return NumericColumn(label, values)
        return self.get_column(name, option)

    def get_column(self, name: str, option: str = "") -> pd.Series[Any]:
        """Return a required column. `option` is the option that gives its name."""
        if (label := self.find_name(name)) is None:
            hint = f"Give your own column's name as {format_option(option)}." if option else ""
            label = require_column(self.frame, name, f"The {self.title} table", hint)
        column = self.frame[label]
        if not self._missing or label == self.id_name:
            return column
        keys = [key for key in self._missing if key == ALL_COLUMNS or self.find_name(key) == label]
        codes = [code for key in keys for code in self._missing[key]]
        if codes and (is_code := find_declared_codes(column, codes)).any():
            self.masked_counts[label] = int(is_code.sum())
            return column.mask(is_code)
        return column

    def select_rows(self, rows: IntArray, rows_by_label: Mapping[Any, IntArray]) -> Self:
        """Return a table of `rows`, in which the columns in `rows_by_label` take other rows."""
        selected = copy(self)
        selected.frame, selected.masked_counts = self.frame.iloc[rows], {}
        for label, column_rows in rows_by_label.items():
            selected.frame[label] = self.frame[label].array.take(column_rows)
        return selected

    def check_summary_rows(self) -> None:
        check_summary_rows(self.frame, self.id_name, table_name=f"The {self.title} table")


def _list_labels(frame: pd.DataFrame) -> tuple[Any, ...]:
    labels = frame.columns.values
    if isinstance(labels, pd.arrays.ArrowStringArray):  # five times faster than `tolist`
        return tuple(pa.array(labels).to_pylist())
    return tuple(frame.columns.tolist())
