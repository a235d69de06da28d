"""Grouping of rows by integer keys, in linear time where the keys are dense."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from simstudy.core.arrays import BoolArray, IntArray

GroupKey = NDArray[np.integer[Any]]
"""An integer for each row, of any dtype."""

_MAX_SPAN_PER_ROW = 8
"""For sparser keys, sorting is cheaper than a lookup table."""
_MAX_SPAN = 2**61
"""Leaves room in int64 for the sign and the offset of a key."""


def get_category_codes(column: pd.Series[Any]) -> GroupKey:
    """Return the category codes of a categorical column, with -1 for a missing value."""
    return cast("pd.Categorical", column.array).codes


@dataclass(frozen=True)
class RowGroups:
    """The group index of each row, in the order of the keys. No group is empty."""

    index: IntArray
    size: int

    @classmethod
    def from_keys(cls, *keys: GroupKey) -> RowGroups:
        """Group rows by `keys`, of which the first is the most significant."""
        if not len(keys[0]):
            return cls(np.zeros(0, np.int64), 0)
        combined, span = _combine_keys(keys)
        if span > _MAX_SPAN_PER_ROW * len(combined):
            unique_keys, inverse = np.unique(combined, return_inverse=True)
            return cls(inverse, len(unique_keys))
        is_used = np.zeros(span, bool)
        is_used[combined] = True
        size = np.count_nonzero(is_used)
        return cls(combined if size == span else (np.cumsum(is_used) - 1)[combined], int(size))

    @cached_property
    def last_rows(self) -> IntArray:
        """The index of the last row of each group."""
        rows = np.empty(self.size, np.int64)
        rows[self.index] = np.arange(len(self.index))
        return rows

    @cached_property
    def sizes(self) -> IntArray:
        return np.bincount(self.index, None, self.size)

    def count_rows(self, selection: BoolArray | IntArray) -> IntArray:
        """Return the number of selected rows in each group."""
        return np.bincount(self.index[selection], None, self.size)

    def count_distinct(self, key: GroupKey) -> IntArray:
        """Return the number of distinct values of `key` in each group."""
        return self.count_rows(RowGroups.from_keys(self.index, key).last_rows)


def _combine_keys(keys: Sequence[GroupKey]) -> tuple[IntArray, int]:
    """Return a mixed-radix key and its exclusive upper bound. Narrow dtypes speed up the sums."""
    combined: NDArray[Any] = np.zeros(len(keys[0]), np.int8)
    span = 1
    for key in keys:
        minimum = int(key.min())
        radix = int(key.max()) - minimum + 1
        if radix == 1:
            continue
        if span * radix >= _MAX_SPAN:
            combined, key = (np.unique(k, return_inverse=True)[1] for k in (combined, key))
            minimum, span, radix = 0, len(key), len(key)
        span *= radix
        combined = combined.astype(np.min_scalar_type(-2 * (span + abs(minimum))), copy=False)
        combined *= radix
        combined += key
        combined -= minimum
    return combined.astype(np.int64, copy=False), span
