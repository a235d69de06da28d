"""The layout of an integrand's rows and constants in the memory that the kernels read."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simstudy.core.arrays import FloatArray
from simstudy.likelihood.integrand import IntegrandWorkspace, KernelInput
from simstudy.likelihood.losses import LossFunction
from simstudy.likelihood.marker_data import MeasurementRows
from simstudy.likelihood.term_table import TermTable
from simstudy.numerics.simd import allocate_vectors, pack_blocks


class RowFamily(IntEnum):
    """What a time node adds to the log integrand."""

    HAZARD = 0
    """Minus its rate."""
    UNOBSERVED = 1
    """Nothing: its hazard is to be predicted."""


class HazardRows(NamedTuple):
    """One hazard's features for every patient, who is the last axis."""

    hazard_index: int
    family: RowFamily
    event_sums: FloatArray
    """(features, patients): the sum over each patient's events."""
    features: FloatArray
    """(features, rows, patients)."""
    weights: FloatArray
    """(rows, patients)."""


class _FeatureLocation(NamedTuple):
    event_sum: int
    """The index of an item in a block, as is `values`."""
    values: int
    first_row: int
    row_count: int
    first_paired_row: int
    """The first row with which its own has a second derivative."""
    pairs: int = 0
    """The index of its curvature with an earlier row, less that row."""


class _MeasurementGroup(NamedTuple):
    """Measurement rows. Their log scale is the row `end_row`, and their shape the next."""

    loss: int
    first_row: int
    end_row: int
    shape_weights: int
    """The index of a row's shape weight in a block, less that row."""
    scale_pairs: int
    shape_pairs: int


_FEATURE, _GROUP = (
    np.dtype([(name, int) for name in x._fields]) for x in (_FeatureLocation, _MeasurementGroup)
)
_UNIT_ITEM = 0  # the first constant is 1
_SCALAR_ROW_COUNT = 2  # a group's log scale and shape


class _ProcessShape(NamedTuple):
    """The size of one process's `features`, and its loss function unless it is a hazard."""

    feature_count: int
    row_count: int
    loss: LossFunction | None = None


class _IntegrandLayout(NamedTuple):
    features: NDArray[Any]
    groups: NDArray[Any] | None
    weight_offset: int
    measurement_row_count: int
    row_count: int
    curvature_count: int
    curvature_capacity: int
    """Beyond `curvature_count` is room for the mixed derivatives that no parameter needs."""


def pack_integrand(
    table: TermTable,
    constants: Sequence[FloatArray],
    measurements: Sequence[MeasurementRows],
    hazards: Sequence[HazardRows],
    size: int,
    rank: int,
) -> KernelInput:
    """Lay out the processes of `table`. `size` and `rank` are those of `KernelInput`."""
    patient_count = constants[0].shape[1]
    arrays, weights, shapes = list(constants), [], []
    for group in measurements:
        arrays += [group.event_sums, group.features.reshape(-1, patient_count), group.shape_weights]
        weights += [group.weights, np.zeros((_SCALAR_ROW_COUNT, patient_count))]
        shapes.append(_ProcessShape(len(group.features), len(group.weights), group.loss))
    for rows in hazards:
        arrays += [rows.event_sums, rows.features.reshape(-1, patient_count)]
        weights.append(rows.weights)
        shapes.append(_ProcessShape(len(rows.features), len(rows.weights)))
    layout = _plan_layout(table, sum(map(len, constants)), tuple(shapes))
    unobserved_count = sum(len(x.weights) for x in hazards if x.family is RowFamily.UNOBSERVED)
    length = max(
        len(table.coefficients), size * max(size, layout.row_count), layout.curvature_capacity
    )
    return KernelInput(
        table.terms,
        table.coefficients,
        layout.features,
        layout.groups,
        pack_blocks(arrays + weights),
        layout.weight_offset,
        size,
        rank,
        layout.measurement_row_count,
        layout.row_count - unobserved_count,
        layout.row_count,
        layout.curvature_count,
        allocate_workspace(IntegrandWorkspace._fields, length),
    )


@lru_cache(maxsize=1024)
def _plan_layout(
    table: TermTable, constant_count: int, shapes: tuple[_ProcessShape, ...]
) -> _IntegrandLayout:
    """Locate each feature in the order of `pack_integrand`."""
    measurement_row_count = sum(
        shape.row_count + _SCALAR_ROW_COUNT for shape in shapes if shape.loss is not None
    )
    row_count = measurement_row_count + sum(x.row_count for x in shapes if x.loss is None)
    unused_pairs = row_count + _SCALAR_ROW_COUNT * measurement_row_count
    # The normal markers have one feature, which is 1 and has no rows.
    features: dict[tuple[int, ...], _FeatureLocation] = {
        (len(shapes), 0): _FeatureLocation(_UNIT_ITEM, 0, 0, 0, 0)
    }
    groups = []
    item, first_row, curvature_count = constant_count, 0, row_count
    for process, (count, length, loss) in enumerate(shapes):
        scalar_count = 0 if loss is None else _SCALAR_ROW_COUNT
        event_sums, values = item, item + count + scalar_count
        item, end_row = values + count * length, first_row + length
        for index in range(count):
            features[process, index] = _FeatureLocation(
                event_sums + index, values + index * length, first_row, length, first_row
            )
        pairs = [unused_pairs] * scalar_count
        for offset, index in enumerate(range(count, count + scalar_count)):
            if (process, index) in table.features:
                pairs[offset] = curvature_count - first_row
                curvature_count += length + offset
                features[process, index] = _FeatureLocation(
                    event_sums + index, _UNIT_ITEM, end_row + offset, 1, first_row, pairs[offset]
                )
        if loss is not None:
            groups.append(_MeasurementGroup(loss, first_row, end_row, item - first_row, *pairs))
            item += length
        first_row = end_row + scalar_count
    return _IntegrandLayout(
        np.array([features[key] for key in table.features], _FEATURE),
        np.array(groups, _GROUP) if groups else None,
        item,
        measurement_row_count,
        row_count,
        curvature_count,
        unused_pairs + measurement_row_count,
    )


def allocate_workspace(fields: Sequence[str], length: int) -> FloatArray:
    return allocate_vectors(len(fields), length | 1)  # an odd stride spreads over the cache's sets
