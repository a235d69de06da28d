"""A marker's cross-products under serial errors, by a Kalman filter that is linear in visits.

R is the covariance of a patient's errors over sigma squared. The filter's standardised innovations
are the whitened columns L^-1 [Z X r], where R = L L', and their variances multiply to |R|.

Each result is a jet: its leading axis holds the value, and its derivatives d_a, d_b, d_aa, d_ab and
d_bb in the parameters a and b of `SerialErrors`. They come from forward-mode differentiation.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.models.longitudinal import LongitudinalSubmodel, select_measured_visits
from simstudy.models.serial_errors import SerialErrors
from simstudy.numerics.jit import compile_kernel, compile_subroutine
from simstudy.numerics.simd import (
    LANE_COUNT,
    SimdPointer,
    SimdVector,
    allocate_vectors,
    broadcast,
    fill_zeros,
    sum_lanes,
    to_pointer,
)

JET_SIZE = 6
_INFINITE_LAG = 1e100  # in ranges; finite, so that its product with a correlation of 0 is 0
_PENALTY_WEIGHT = 1e-3  # on the log range, that of a prior with an SD of 32

type _Jet = tuple[SimdVector, SimdVector, SimdVector, SimdVector, SimdVector, SimdVector]


class SerialSums(NamedTuple):
    """Jets of the cross-products in the metric of R^-1."""

    by_patient: FloatArray
    """Z' R^-1 [Z X r], with the patient as the last axis."""
    total: FloatArray
    """[X r]' R^-1 [X r] over all visits."""
    log_determinants: FloatArray
    """log|R| of each patient."""
    whitened: FloatArray
    """L^-1 [Z X r], with the visit as the last axis. That axis is empty unless it is requested."""


def compute_lags(cohort: Cohort) -> FloatArray:
    """Return the time since each patient's previous visit, which is infinite at a first visit."""
    lags = np.empty(len(cohort.visit_time))
    np.subtract(cohort.visit_time[1:], cohort.visit_time[:-1], out=lags[1:])
    lags[cohort.visit_offsets[cohort.visit_offsets < len(lags)]] = np.inf
    return lags


def choose_initial_range(lags: FloatArray) -> float:
    """Return a range on the scale of the time between visits."""
    intervals = lags[(lags > 0) & (lags < np.inf)]
    return 2 * float(intervals.mean()) if len(intervals) else 1.0


class SerialFilter:
    """The filter for `stacked`, which is [Z X r] transposed, at the visits of `cohort`."""

    def __init__(self, stacked: FloatArray, effect_count: int, cohort: Cohort) -> None:
        self.stacked = stacked
        self.effect_count = effect_count
        self.cohort = cohort
        self._offsets = np.array(cohort.visit_offsets)
        # Patients with similar visit counts share a block, which leaves little padding.
        self._patient_order = np.argsort(-np.diff(self._offsets), kind="stable")
        self.lags = compute_lags(cohort)
        self.initial_errors = SerialErrors.from_reported(0.5, choose_initial_range(self.lags))

    @classmethod
    def from_marker(cls, marker: LongitudinalSubmodel, cohort: Cohort, beta: FloatArray) -> Self:
        """Return the filter for the measurements of `marker`, with r = y - X `beta`."""
        visits = select_measured_visits(marker.response, cohort)
        stacked, effect_count = marker.stack_columns(visits), len(marker.random.names)
        stacked[-1] -= beta @ stacked[effect_count:-1]
        return cls(stacked, effect_count, visits)

    def compute_sums(self, errors: SerialErrors, by_visit: bool = False) -> SerialSums:
        """Run the filter. The whitened columns are kept only with `by_visit`."""
        column_count, visit_count = self.stacked.shape
        patient_count = len(self._patient_order)
        by_patient = np.empty((JET_SIZE, self.effect_count, column_count, patient_count))
        log_determinants = np.empty((JET_SIZE, patient_count))
        whitened = np.empty((JET_SIZE, column_count, visit_count if by_visit else 0))
        products = allocate_vectors(column_count, column_count, JET_SIZE)
        total = np.empty((JET_SIZE, *(column_count - self.effect_count,) * 2))
        _filter_visits(
            self.stacked,
            self.lags,
            self._offsets,
            self._patient_order,
            errors.theta,
            allocate_vectors(3, column_count + 1, JET_SIZE),
            products,
            by_patient,
            total,
            log_determinants,
            whitened,
        )
        return SerialSums(by_patient, total, log_determinants, whitened)

    def compute_penalty(self, errors: SerialErrors) -> FloatArray:
        """Return the jet of a penalty to subtract from the log-likelihood during the search.

        Without a serial variance the likelihood is flat in the range, at a range of 0 it is flat in
        that variance, and its supremum can be at an infinite range. The penalty makes each of these
        a regular maximum. It moves a log range with an SE of 0.5 by 0.0005 SE for each unit of
        distance from `initial_errors`, and the serial proportion by less.
        """
        distance = errors.log_range - self.initial_errors.log_range
        slope, curvature = math.sin(2 * errors.angle), 2 * math.cos(2 * errors.angle)
        value = errors.serial + distance**2 / 2
        jet: FloatArray = np.array([value, slope, distance, curvature, 0.0, 1.0])
        return _PENALTY_WEIGHT * jet


@compile_kernel
def _filter_visits(
    stacked: FloatArray,
    lags: FloatArray,
    offsets: IntArray,
    patient_order: IntArray,
    theta: FloatArray,
    memory: FloatArray,
    products: FloatArray,
    by_patient: FloatArray,
    total: FloatArray,
    log_determinants: FloatArray,
    whitened: FloatArray,
) -> None:
    """Filter one patient in each lane. `products` accumulates an upper triangle of sums.

    A lane without a visit gets zeros at an infinite lag, which add nothing to any sum.
    """
    _, effect_count, column_count, patient_count = by_patient.shape
    # Each holds a jet for each column, and then the lag, the state variance and log|R| in turn.
    inputs, states, outputs = memory[0], memory[1], memory[2]
    last = column_count * JET_SIZE
    angle, rate = theta[0], math.exp(-theta[1])
    for start in range(0, patient_count, LANE_COUNT):
        patients = patient_order[start : start + LANE_COUNT]
        fill_zeros(to_pointer(memory), memory.size // LANE_COUNT)
        fill_zeros(to_pointer(products), effect_count * last)
        for step in range(offsets[patients[0] + 1] - offsets[patients[0]]):
            for lane in range(LANE_COUNT):
                patient = patient_order[min(start + lane, patient_count - 1)]
                visit = np.uint64(offsets[patient] + step)  # unsigned, so it is not checked
                if lane < len(patients) and offsets[patient] + step < offsets[patient + 1]:
                    inputs[column_count, 0, lane] = min(lags[visit] * rate, _INFINITE_LAG)
                    for column in range(column_count):
                        inputs[column, 0, lane] = stacked[column, visit]
                else:
                    inputs[column_count, 0, lane] = _INFINITE_LAG
                    for column in range(column_count):
                        inputs[column, 0, lane] = 0.0
            _update_filter(to_pointer(inputs), to_pointer(states), to_pointer(outputs), last, angle)
            _add_outer_product(to_pointer(products), to_pointer(outputs), column_count)
            for lane in range(len(patients) if whitened.size else 0):
                visit = np.uint64(offsets[patients[lane]] + step)
                if offsets[patients[lane]] + step < offsets[patients[lane] + 1]:
                    for column in range(column_count):
                        for order in range(JET_SIZE):
                            whitened[order, column, visit] = outputs[column, order, lane]
        for order in range(JET_SIZE):
            for lane, patient in enumerate(patients):
                log_determinants[order, patient] = outputs[column_count, order, lane]
                for row in range(effect_count):
                    for column in range(column_count):
                        entry = products[min(row, column), max(row, column), order, lane]
                        by_patient[order, row, column, patient] = entry
    for row in range(effect_count, column_count):
        for column in range(row, column_count):
            jet = to_pointer(products) + (row * column_count + column) * JET_SIZE
            for order in range(JET_SIZE):
                entry = sum_lanes(jet[order])
                total[order, row - effect_count, column - effect_count] = entry
                total[order, column - effect_count, row - effect_count] = entry


@compile_subroutine
def _update_filter(
    inputs: SimdPointer, states: SimdPointer, outputs: SimdPointer, last: int, angle: float
) -> None:
    """Advance the filter by one visit. The columns' jets end at the offset `last`.

    A state is the conditional mean of a column's serial part. The one at `last` is the part of the
    serial variance that earlier visits explain.
    """
    zero = broadcast(0.0)
    lag = inputs[last]
    decay = math.exp(-lag)
    correlation = (decay, zero, decay * lag, zero, zero, decay * lag * (lag - 1.0))
    slope, curvature = broadcast(math.sin(2 * angle)), broadcast(2 * math.cos(2 * angle))
    serial = (broadcast(math.sin(angle) ** 2), slope, zero, curvature, zero, zero)

    explained = _multiply_jets(_multiply_jets(correlation, correlation), _load_jet(states + last))
    variance = _subtract_from_constant(broadcast(1.0), explained)
    inverse = 1.0 / variance[0]
    root = math.sqrt(inverse)
    scale = _apply_chain_rule(
        variance, root, -0.5 * root * inverse, 0.75 * root * inverse * inverse
    )
    log_variance = _apply_chain_rule(variance, math.log(variance[0]), inverse, -inverse * inverse)
    _store_jet(outputs + last, _add_jets(_load_jet(outputs + last), 1.0, log_variance))
    gain = _multiply_jets(_add_jets(serial, -1.0, explained), scale)
    _store_jet(states + last, _add_jets(explained, 1.0, _multiply_jets(gain, gain)))
    for offset in range(0, last, JET_SIZE):
        predicted = _multiply_jets(correlation, _load_jet(states + offset))
        innovation = _multiply_jets(_subtract_from_constant(inputs[offset], predicted), scale)
        _store_jet(outputs + offset, innovation)
        _store_jet(states + offset, _add_jets(predicted, 1.0, _multiply_jets(gain, innovation)))


@compile_subroutine
def _add_outer_product(products: SimdPointer, columns: SimdPointer, column_count: int) -> None:
    """Add to the upper triangle of the square matrix of jets `products`."""
    for row in range(column_count):
        left = _load_jet(columns + row * JET_SIZE)
        for column in range(row, column_count):
            target = products + (row * column_count + column) * JET_SIZE
            product = _multiply_jets(left, _load_jet(columns + column * JET_SIZE))
            _store_jet(target, _add_jets(_load_jet(target), 1.0, product))


@compile_subroutine
def _load_jet(source: SimdPointer) -> _Jet:
    return source[0], source[1], source[2], source[3], source[4], source[5]


@compile_subroutine
def _store_jet(target: SimdPointer, jet: _Jet) -> None:
    target[0], target[1], target[2], target[3], target[4], target[5] = jet


@compile_subroutine
def _add_jets(x: _Jet, weight: float, y: _Jet) -> _Jet:
    """Return x + `weight` y."""
    return (
        x[0] + weight * y[0],
        x[1] + weight * y[1],
        x[2] + weight * y[2],
        x[3] + weight * y[3],
        x[4] + weight * y[4],
        x[5] + weight * y[5],
    )


@compile_subroutine
def _subtract_from_constant(constant: SimdVector, x: _Jet) -> _Jet:
    return constant - x[0], -x[1], -x[2], -x[3], -x[4], -x[5]


@compile_subroutine
def _multiply_jets(x: _Jet, y: _Jet) -> _Jet:
    return (
        x[0] * y[0],
        x[1] * y[0] + x[0] * y[1],
        x[2] * y[0] + x[0] * y[2],
        x[3] * y[0] + x[0] * y[3] + 2.0 * x[1] * y[1],
        x[4] * y[0] + x[0] * y[4] + x[1] * y[2] + x[2] * y[1],
        x[5] * y[0] + x[0] * y[5] + 2.0 * x[2] * y[2],
    )


@compile_subroutine
def _apply_chain_rule(x: _Jet, value: SimdVector, slope: SimdVector, curvature: SimdVector) -> _Jet:
    """Return the jet of f(x), given f and its first two derivatives at the value of `x`."""
    return (
        value,
        slope * x[1],
        slope * x[2],
        slope * x[3] + curvature * x[1] * x[1],
        slope * x[4] + curvature * x[1] * x[2],
        slope * x[5] + curvature * x[2] * x[2],
    )
