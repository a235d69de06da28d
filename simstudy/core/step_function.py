"""A covariate that changes at discrete times, which differ between patients."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from simstudy.core.arrays import Column, FloatArray, IntArray

_BLOCK_SIZE = 8192
"""The points that are evaluated together, so that temporary arrays stay in the CPU cache."""


@dataclass(frozen=True, eq=False)
class StepFunction:
    """Rows sorted by patient and time, with at least one for every patient.

    A value holds from its time until the patient's next row, and the first also holds before it.
    """

    patient_index: IntArray
    time: FloatArray
    values: Column
    is_left_continuous: bool = False
    """Whether a change takes effect only after its time, as it does for an event at that time."""

    def __post_init__(self) -> None:
        for array in (self.patient_index, self.time, self.values):
            array.flags.writeable = False  # every estimator must see the same data

    @cached_property
    def _offsets(self) -> IntArray:
        return np.append(np.flatnonzero(np.diff(self.patient_index, prepend=-1)), len(self.time))

    @cached_property
    def _max_change_count(self) -> int:
        return int(np.diff(self._offsets).max(initial=1)) - 1

    def evaluate(self, patient_index: IntArray, time: FloatArray) -> Column:
        """Return the values at `patient_index` and `time`, which broadcast."""
        indices, times = np.broadcast_arrays(patient_index, np.real(time))
        values = np.empty(times.shape, self.values.dtype)
        flat_indices, flat_times, flat_values = indices.ravel(), times.ravel(), values.reshape(-1)
        for start in range(0, values.size, _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            rows = self._find_rows(flat_indices[block], flat_times[block])
            flat_values[block] = self.values[rows]
        return values

    def _find_rows(self, patient_index: IntArray, time: FloatArray) -> IntArray:
        """Bisect each patient's own rows, so that a point's cost does not grow with the cohort."""
        is_in_effect = np.less if self.is_left_continuous else np.less_equal
        rows = self._offsets[patient_index]
        last_rows = self._offsets[1:][patient_index] - 1
        for power in reversed(range(self._max_change_count.bit_length())):
            candidates = np.minimum(rows + 2**power, last_rows)
            rows = np.where(is_in_effect(self.time[candidates], time), candidates, rows)
        return rows

    def list_changes(self) -> tuple[IntArray, FloatArray]:
        """Return the patient index and the time of each change of value."""
        is_change = (np.diff(self.patient_index) == 0) & (self.values[1:] != self.values[:-1])
        return self.patient_index[1:][is_change], self.time[1:][is_change]

    def select_patients(self, indices: IntArray) -> Self:
        patient_index, rows = select_grouped_rows(self._offsets, indices)
        return replace(
            self, patient_index=patient_index, time=self.time[rows], values=self.values[rows]
        )

    def truncate(self, end: FloatArray) -> Self:
        """Drop the rows after each patient's `end`, so that the value there holds for ever."""
        kept = self.time <= end[self.patient_index]
        kept[self._offsets[:-1]] = True
        return replace(
            self,
            patient_index=self.patient_index[kept],
            time=self.time[kept],
            values=self.values[kept],
        )


type Covariates = Mapping[str, Column | StepFunction]
"""Patients' covariates: one value each, or a step function of time."""


def select_grouped_rows(offsets: IntArray, indices: IntArray) -> tuple[IntArray, IntArray | slice]:
    """Return the new group index and the old row of each row of the groups at `indices`.

    The rows of consecutive groups are a slice, so that selecting them copies nothing.
    """
    starts, ends = offsets[indices], offsets[indices + 1]
    counts = ends - starts
    group_index = np.repeat(np.arange(len(indices)), counts)
    if len(indices) and (starts[1:] == ends[:-1]).all():
        return group_index, slice(starts[0], ends[-1])
    shifts = starts - (np.cumsum(counts) - counts)
    return group_index, np.arange(len(group_index)) + shifts[group_index]
