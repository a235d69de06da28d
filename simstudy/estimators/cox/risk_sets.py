"""Risk sets as ranges of event-time indices, and sums over them in one sweep.

Adding a row on entry and subtracting it on exit loses all precision after a row with a dominant
weight, so nothing is subtracted. Level k divides the event times into blocks of 2**(k - 1). At some
level, any risk period is a suffix of one block and a prefix of the next, so it is recorded in two
cells of a table of levels by times. Level 0 is one block, for periods that start with the panel.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.numerics.jit import compile_kernel, compile_subroutine

_TIE_TOLERANCE = 1e-9  # relative; 0.1 + 0.2 and 0.3 are one time
_SEARCH_BATCH_SIZE = 256

type _IndexArray = NDArray[np.uint64]


class PanelRows(NamedTuple):
    """Rows, each at risk from the time index `first` up to, but not including, `stop`."""

    row_index: IntArray
    patient: IntArray
    first: IntArray
    stop: IntArray

    def select(self, selection: IntArray | BoolArray) -> PanelRows:
        return PanelRows(*(column[selection] for column in self))


class EventTimes:
    """The distinct event times, sorted by stratum and then time.

    Patients are at risk in (start, end]. An event with no time at risk before it is excluded.
    """

    def __init__(
        self,
        start: FloatArray,
        end: FloatArray,
        has_event: BoolArray,
        stratum: IntArray | None = None,
    ) -> None:
        self.start, self.end, self._stratum = start, end, stratum
        (patient,) = has_event.nonzero()
        patient = patient[end[patient].argsort(kind="stable")]
        times = end[patient]
        lower_bounds = times - _TIE_TOLERANCE * np.abs(times)
        is_new = np.ones(len(times), bool)
        np.greater(lower_bounds[1:], times[:-1], out=is_new[1:])
        times, lower_bounds = times[is_new], lower_bounds[is_new]
        time_index = is_new.cumsum() - 1
        is_at_risk = start[patient] < lower_bounds[time_index]
        if not is_at_risk.all():
            patient = patient[is_at_risk]
            used, time_index = np.unique(time_index[is_at_risk], return_inverse=True)
            times, lower_bounds = times[used], lower_bounds[used]
        self._lower_bounds = lower_bounds
        self.times: FloatArray = times
        self.strata: IntArray = np.zeros(len(times), np.int64)
        """The stratum of each of `times`."""
        if stratum is not None:
            keys = self._encode_key(patient, end[patient])
            self._keys, time_index = np.unique(keys, return_inverse=True)
            self.strata, rank = np.divmod(self._keys, len(lower_bounds) + 1)
            self.times = times[rank - 1]
            order = time_index.argsort(kind="stable")
            patient, time_index = patient[order], time_index[order]

        self.patient: IntArray = patient
        """The patient index of each event, in order of time."""
        self.time_index: IntArray = time_index
        """For each event, its index in `times`."""
        tie_counts = np.bincount(self.time_index)
        self.offsets: IntArray = tie_counts.cumsum() - tie_counts
        """For each time, the index of its first event."""
        tie_rank = np.arange(len(patient)) - self.offsets[self.time_index]
        self.tie_fraction: FloatArray = tie_rank / tie_counts[self.time_index]
        """For each event, the fraction of its tied group that Efron's method removes."""

    def __len__(self) -> int:
        return len(self.times)

    def find_next_index(self, patient: IntArray, time: FloatArray) -> IntArray:
        """Return the index of the first event time after `time`, in each patient's stratum."""
        keys = self._encode_key(patient, time)
        return keys if self._stratum is None else self._keys.searchsorted(keys, "right")

    def find_index_ranges(self, patient: IntArray, start: FloatArray) -> PanelRows:
        """Return those of the sorted rows that contain an event time."""
        first = self.find_next_index(patient, start)
        stop = self.find_next_index(np.arange(len(self.end)), self.end)[patient]
        np.copyto(stop[:-1], first[1:], where=patient[1:] == patient[:-1])
        (used,) = (first < stop).nonzero()
        return PanelRows(used, patient[used], first[used], stop[used])

    def _encode_key(self, patient: IntArray, time: FloatArray) -> IntArray:
        rank = count_at_most(self._lower_bounds, time)
        if self._stratum is None:
            return rank
        return self._stratum[patient] * (len(self._lower_bounds) + 1) + rank


def count_at_most(bounds: FloatArray, values: FloatArray) -> IntArray:
    """Return ``bounds.searchsorted(values, "right")``, several times faster."""
    counts = np.zeros(len(values), np.int64)
    # A read-only array would need a kernel of its own.
    _search_bounds(counts.view(np.uint64), bounds, np.require(values, float, ["C", "W"]))
    return counts


class RiskPanel:
    """The values of `rows` at the event times whose indices are in `span`.

    Within the indices `span`, any smooth function of a row's columns is a weighted sum of that
    function at a few nodes: `values` is columns by nodes by rows, and `basis` is nodes by times.
    Columns that are constant along their row need one node.
    `node_times` is nodes by rows, or has one column if the rows share their nodes.
    """

    def __init__(
        self,
        span: slice,
        rows: PanelRows,
        node_times: FloatArray,
        values: FloatArray,
        basis: FloatArray,
    ) -> None:
        self.span, self.rows, self.node_times = span, rows, node_times
        self.is_interpolated = 1 < len(basis) < basis.shape[1]
        self.values, self.basis = np.ascontiguousarray(values), np.ascontiguousarray(basis)
        # Unsigned indices spare the kernels a test for negative ones.
        left, right = np.empty((2, len(rows.patient)), np.uint64)
        self._indices = rows.patient.view(np.uint64), left, right
        bit_lengths = _tabulate_bit_lengths(basis.shape[1].bit_length())
        self._cell_count = _locate_cells(
            left, right, rows.first, rows.stop, bit_lengths, span.start, span.stop
        )

    def get_node_times(self, rows: slice) -> FloatArray:
        """Return the columns of `node_times` that apply to `rows`."""
        return self.node_times if self.node_times.shape[1] == 1 else self.node_times[:, rows]

    def add_risk_sums(self, sums: FloatArray, weights: FloatArray, by_patient: FloatArray) -> None:
        """Add the rows at risk to `sums`: for each time, `weights` x (`by_patient`, `values`).

        `weights` is by node and row. The first row of `by_patient` also multiplies `values`.
        """
        table = np.zeros(self._cell_count)
        _accumulate_risk_sums(
            sums[self.span], table, by_patient, weights, self.values, self.basis, *self._indices
        )

    def add_exposure(
        self,
        totals: FloatArray,
        moments: FloatArray,
        weights: FloatArray,
        scale: FloatArray,
        hazard: FloatArray,
    ) -> None:
        """Add each patient's sums of `weights` x `scale` x `hazard` x (1, `values`) to `totals`.

        The same sums of products of `values`, over all patients, are added to `moments`.
        """
        scratch = np.empty((1, weights.shape[1])), np.zeros(self._cell_count)
        inputs = hazard[self.span], scale, weights, self.values, self.basis
        _accumulate_exposure(totals, moments, *scratch, *inputs, *self._indices)

    def compute_exposure(
        self, weights: FloatArray, scale: FloatArray, hazard: FloatArray
    ) -> FloatArray:
        """Return the terms of the first sum of `add_exposure`, by node and row."""
        exposure, table = np.empty(weights.shape), np.zeros(self._cell_count)
        unused_sums = np.zeros((len(scale), 1)), np.empty((0, 0))
        inputs = hazard[self.span], scale, weights, self.values[:0], self.basis
        _accumulate_exposure(*unused_sums, exposure, table, *inputs, *self._indices)
        return exposure


@cache
def _tabulate_bit_lengths(max_length: int) -> NDArray[np.int8]:
    _, exponents = np.frexp(np.arange(1 << max_length))
    return np.asarray(exponents, np.int8)


@compile_kernel
def _search_bounds(counts: _IndexArray, bounds: FloatArray, values: FloatArray) -> None:
    """Bisect for a batch of values in step, with no branch, so that their memory reads overlap."""
    for start in range(0, len(values), _SEARCH_BATCH_SIZE):
        batch_counts = counts[start : start + _SEARCH_BATCH_SIZE]
        batch_values = values[start : start + _SEARCH_BATCH_SIZE]
        remaining = len(bounds) + 1  # the number of counts that are still possible
        while remaining > 1:
            step = np.uint64(remaining >> 1)
            for index in range(len(batch_values)):
                is_passed = bounds[batch_counts[index] + step - np.uint64(1)] <= batch_values[index]
                batch_counts[index] += step * np.uint64(is_passed)
            remaining -= remaining >> 1


@compile_kernel
def _locate_cells(
    left: _IndexArray,
    right: _IndexArray,
    first: IntArray,
    stop: IntArray,
    bit_lengths: NDArray[np.int8],
    begin: int,
    end: int,
) -> int:
    """Find each row's two cells in the table of the times `begin` to `end`, and return its size.

    Cell 0 is never summed. It is the left cell of a period that needs only one.
    """
    time_count, cell_count = end - begin, 0
    for row in range(len(first)):
        low, high = first[row] - begin, stop[row] - 1 - begin
        level = bit_lengths[(low ^ high) | 1] if low else 0
        offset = 1 + level * time_count
        left[row] = offset + low if 0 < low < high else 0
        right[row] = offset + high
        if offset + time_count > cell_count:
            cell_count = offset + time_count
    return cell_count


@compile_subroutine
def _get_block_range(level: int, start: int, length: int, time_count: int) -> tuple[int, int, int]:
    """Return a block's first index, size and step, in the order that its cells are accumulated."""
    count = length if start + length < time_count else time_count - start
    if level > 0 and not start & length:
        return start, count, 1
    return start + count - 1, count, -1


@compile_kernel
def _accumulate_risk_sums(
    sums: FloatArray,
    table: FloatArray,
    by_patient: FloatArray,
    weights: FloatArray,
    values: FloatArray,
    basis: FloatArray,
    patient: _IndexArray,
    left: _IndexArray,
    right: _IndexArray,
) -> None:
    time_count, width = sums.shape
    level_count = (len(table) - 1) // time_count
    for node in range(len(basis)):
        for column in range(width):
            value_index = column - len(by_patient)
            source = column if value_index < 0 else 0
            for row in range(len(patient)):
                term = weights[node, row] * by_patient[source, patient[row]]
                if value_index >= 0:
                    term *= values[value_index, node, row]
                table[right[row]] += term
                if level_count > 1:
                    table[left[row]] += term
            for level in range(level_count):
                length = 1 << (level - 1) if level else time_count
                for start in range(0, time_count, length):
                    time, count, step = _get_block_range(level, start, length, time_count)
                    partial_sum = 0.0
                    for _ in range(count):
                        index, cell = np.uint64(time), np.uint64(1 + level * time_count + time)
                        partial_sum += table[cell]
                        table[cell] = 0.0
                        sums[index, column] += basis[node, index] * partial_sum
                        time += step


@compile_kernel
def _accumulate_exposure(
    totals: FloatArray,
    moments: FloatArray,
    exposure: FloatArray,
    table: FloatArray,
    hazard: FloatArray,
    scale: FloatArray,
    weights: FloatArray,
    values: FloatArray,
    basis: FloatArray,
    patient: _IndexArray,
    left: _IndexArray,
    right: _IndexArray,
) -> None:
    time_count = len(hazard)
    for node in range(len(basis)):
        for level in range((len(table) - 1) // time_count):
            length = 1 << (level - 1) if level else time_count
            for start in range(0, time_count, length):
                time, count, step = _get_block_range(level, start, length, time_count)
                time += step * count
                partial_sum = 0.0
                for _ in range(count):
                    time -= step
                    index = np.uint64(time)
                    partial_sum += basis[node, index] * hazard[index]
                    table[np.uint64(1 + level * time_count + time)] = partial_sum
        slot = node % len(exposure)  # one row suffices if the caller needs only the sums
        for row in range(len(patient)):
            cumulative = table[left[row]] + table[right[row]]
            exposure[slot, row] = weights[node, row] * cumulative * scale[patient[row]]
            totals[patient[row], 0] += exposure[slot, row]
        for column in range(len(values)):
            for other in range(column + 1):
                cross_sum = 0.0
                for row in range(len(patient)):
                    product = exposure[slot, row] * values[column, node, row]
                    cross_sum += product * values[other, node, row]
                    if other == column:
                        totals[patient[row], column + 1] += product
                moments[column, other] += cross_sum
                moments[other, column] = moments[column, other]
