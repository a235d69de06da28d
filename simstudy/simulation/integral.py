"""Each patient's integral over time and its inverse, to about nine digits.

The integrand is a Chebyshev series on each panel. A patient's panel is split until its series
has converged, so steep hazards, spikes and kinks cost time but not accuracy.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.errors import InputError
from simstudy.numerics.jit import compile_kernel, compile_subroutine

type RateFunction = Callable[[IntArray, FloatArray], FloatArray]
"""A function of patient indices and times, which broadcast."""
type _Panels = tuple[IntArray, FloatArray, FloatArray, FloatArray]
"""Each panel's patient, lower and upper bound, and Chebyshev series of the integral."""
type _Bound = float | FloatArray
"""A time that the patients of a block share, or one for each of them."""
type _Table = tuple[Any, ...]
"""The arrays of a kernel, followed by whether it computes the inverse."""

_NODES = chebyshev.chebpts2(16)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, 15))
_TO_INTEGRAL = np.ascontiguousarray(chebyshev.chebint(_TO_SERIES, lbnd=-1).T)
_TO_ERROR_TERMS = np.column_stack([_TO_SERIES[-1], _TO_SERIES[-2], _TO_INTEGRAL.sum(axis=1)])
_TOLERANCE = 1e-8
_MAX_FIRST_SCALE = 3.0
"""Under a fractional power the series at 0 converges slowly, and its error swamps the small values
there. So that panel's tolerance is relative to at most this total."""
_MAX_DEPTH = 22
_MAX_PANEL_COUNT = 1000
_COMMON_NODE_THRESHOLD = 200
"""Above this many patients, panels have common nodes, so functions of time are evaluated once."""
_BLOCK_SIZE = 4096
"""Patients per block, which bounds the size of temporary arrays."""


class LinearIntegral:
    """The integral of a rate that is constant in time."""

    def __init__(self, rate: FloatArray) -> None:
        self.rate = rate

    def evaluate(self, patient: IntArray, time: FloatArray) -> FloatArray:
        return self.rate[patient] * time

    def invert(self, patient: IntArray, target: FloatArray) -> FloatArray:
        with np.errstate(divide="ignore"):
            return target / self.rate[patient]


class PanelIntegral:
    """The integral of `integrand`, valid from each patient's `start` to `end`.

    `breaks` are its non-smooth points, and each array in `individual_breaks` has one more for each
    patient. The variable of integration is s, where t = s^power, which removes a Weibull
    singularity at 0. Integration stops once a patient exceeds `threshold`.
    """

    def __init__(
        self,
        integrand: RateFunction,
        start: FloatArray,
        end: FloatArray,
        breaks: Iterable[float] = (),
        power: float = 1.0,
        threshold: FloatArray | None = None,
        individual_breaks: Sequence[FloatArray] = (),
    ) -> None:
        self._integrand, self._power = integrand, power
        blocks = [(np.empty(0, np.int64), np.empty(0), np.empty(0), np.empty((0, len(_NODES) + 1)))]
        accumulated = np.zeros(len(end))
        for low, high in pairwise(_find_edges(start.min(), end.max(), breaks, power)):
            active = (start < high) & (end > low)
            if threshold is not None:
                active &= accumulated <= threshold
            patients = np.flatnonzero(active)
            for first in range(0, len(patients), _BLOCK_SIZE):
                block = patients[first : first + _BLOCK_SIZE]
                for interval in _split_interval(block, low, high, individual_breaks):
                    for panels, totals in self._subdivide(*interval):
                        blocks.append(panels)
                        np.add.at(accumulated, panels[0], totals)
        patient, lows, highs, series = map(np.concatenate, zip(*blocks, strict=True))
        order = np.argsort(patient + 1j * lows, kind="stable")  # by patient, then by time
        offsets = np.searchsorted(patient[order], np.arange(len(end) + 1))
        totals = np.empty(len(order))
        _accumulate_panels(offsets, order, series, totals)
        self._table = offsets, order, lows, highs, series, totals

    def _subdivide(
        self, patient: IntArray, start: _Bound, end: _Bound
    ) -> Iterator[tuple[_Panels, FloatArray]]:
        """Yield converged panels that cover one smooth interval, with their integrals."""
        low, high = (np.atleast_1d(time ** (1 / self._power)) for time in (start, end))
        block = patient
        stack, remaining = [(patient, low, high, 0)], _MAX_PANEL_COUNT * len(patient)
        while stack:
            patient, low, high, depth = stack.pop()
            bounds = (
                x if isinstance(x, float) else x[np.searchsorted(block, patient), None]
                for x in (start, end)
            )
            values = self._evaluate_nodes(patient, low, high, *bounds)
            last, second_last, total = (values @ _TO_ERROR_TERMS).T
            if not np.isfinite(total).all():
                raise InputError("A hazard or trajectory is undefined at times. Check its terms.")
            if (remaining := remaining - len(patient)) < 0:
                raise InputError(
                    "A hazard or trajectory changes too fast to integrate. Check its coefficients, "
                    "and that a plug-in gives the same value each time that it is called."
                )
            is_singular = (low == 0) & (self._power % 1 > 0)
            scale = (
                np.minimum(np.abs(total), np.where(is_singular, _MAX_FIRST_SCALE, np.inf)) + 1e-2
            )
            error = (np.abs(last) + np.abs(second_last)) / (_TOLERANCE * scale)
            failed = error > 1
            lows, highs = (np.full(len(patient), bounds) for bounds in (low, high))
            if depth == _MAX_DEPTH and (error[lows == 0] > 1e3).any():
                raise InputError("A hazard rises too steeply towards time 0. Check its terms.")
            if depth == _MAX_DEPTH or not failed.any():
                yield (patient, lows, highs, values @ _TO_INTEGRAL), total
                continue
            passed, pending = ~failed, patient[failed]
            series = values[passed] @ _TO_INTEGRAL
            yield (patient[passed], lows[passed], highs[passed], series), total[passed]
            if len(low) == 1 and len(pending) > _COMMON_NODE_THRESHOLD:
                is_coarse = np.count_nonzero(error > 1e3) > _COMMON_NODE_THRESHOLD
                cuts = np.linspace(low, high, 5 if is_coarse else 3)
                stack += [(pending, *edges, depth + 1) for edges in pairwise(cuts)]
            else:
                cuts = lows[failed] + (highs - lows)[failed] * np.arange(5)[:, None] / 4
                stack.append((np.tile(pending, 4), cuts[:-1].ravel(), cuts[1:].ravel(), depth + 1))

    def _evaluate_nodes(
        self, patient: IntArray, low: FloatArray, high: FloatArray, start: _Bound, end: _Bound
    ) -> FloatArray:
        half_width = (high - low)[:, None] / 2
        # A Weibull hazard is undefined at 0.
        min_s = np.maximum(1e-12 * half_width, 1e-250 ** (1 / self._power))
        s = np.maximum(low[:, None] + half_width * (_NODES + 1), min_s)
        # Nodes are strictly inside the interval, to get one-sided limits at a discontinuity.
        time = np.minimum(np.maximum(s**self._power, start * (1 + 1e-15)), end * (1 - 1e-15))
        jacobian = self._power * half_width * time / s
        values = np.empty((len(patient), len(_NODES)))
        np.multiply(self._integrand(patient[:, None], time), jacobian, out=values)
        return values

    def evaluate(self, patient: IntArray, time: FloatArray) -> FloatArray:
        s = time if self._power == 1 else time ** (1 / self._power)
        return _call_kernel(_look_up_panels, (*self._table, False), patient, s)

    def invert(self, patient: IntArray, target: FloatArray) -> FloatArray:
        return _call_kernel(_look_up_panels, (*self._table, True), patient, target) ** self._power


class ScaledIntegral:
    """The integral of the rate of `base` times `factor`, which changes at each visit."""

    def __init__(
        self, base: TimeIntegral, size: int, patient: IntArray, time: FloatArray, factor: FloatArray
    ) -> None:
        offsets = np.searchsorted(patient, np.arange(size + 1))
        self._base, self._table = base, (offsets, base.evaluate(patient, time), factor)

    def evaluate(self, patient: IntArray, time: FloatArray) -> FloatArray:
        unscaled = self._base.evaluate(patient, time)
        return _call_kernel(_rescale, (*self._table, False), patient, unscaled)

    def invert(self, patient: IntArray, target: FloatArray) -> FloatArray:
        unscaled = _call_kernel(_rescale, (*self._table, True), patient, target)
        return self._base.invert(patient, unscaled)


def _call_kernel(
    kernel: Callable[..., None], table: _Table, patient: IntArray, value: FloatArray
) -> FloatArray:
    """Call `kernel` on flat copies, so that it is compiled for one array layout."""
    shape = np.broadcast_shapes(np.shape(patient), np.shape(value))
    patients, values = np.full(shape, patient, np.int64), np.full(shape, value, float)
    result = np.empty(values.size)
    kernel(table, patients.ravel(), values.ravel(), result)
    return result.reshape(shape)


type TimeIntegral = LinearIntegral | PanelIntegral | ScaledIntegral
"""Has `evaluate(patient, time)`, and `invert(patient, target)`, which is infinite if unreached."""


def _find_edges(start: float, end: float, breaks: Iterable[float], power: float) -> list[float]:
    edges = sorted({float(start), float(end), *(time for time in breaks if start < time < end)})
    if power != 1 and start == 0 and end > 0:
        edges[1:1] = [edges[1] * 0.55**power]
    return edges


def _split_interval(
    patient: IntArray, low: float, high: float, individual_breaks: Sequence[FloatArray]
) -> Iterator[tuple[IntArray, _Bound, _Bound]]:
    """Yield the patients and bounds of the smooth parts of the interval from `low` to `high`."""
    if not individual_breaks:
        yield patient, float(low), float(high)
        return
    breaks = np.array([times[patient] for times in individual_breaks])
    edges = np.sort(np.where((low < breaks) & (breaks < high), breaks, high), axis=0)
    for start, end in pairwise([np.full(len(patient), low), *edges, np.full(len(patient), high)]):
        if (is_nonempty := start < end).any():
            yield patient[is_nonempty], start[is_nonempty], end[is_nonempty]


@compile_subroutine
def _evaluate_series(series: FloatArray, row: int, x: float) -> tuple[float, float]:
    """Evaluate a Chebyshev series and its derivative by Clenshaw's recurrence."""
    b1 = b2 = d1 = d2 = 0.0
    for k in range(series.shape[1] - 1, 0, -1):
        d1, d2 = (2 * b1 - d2) + 2 * x * d1, d1
        b1, b2 = (series[row, k] - b2) + 2 * x * b1, b1
    return series[row, 0] + x * b1 - b2, b1 + x * d1 - d2


@compile_subroutine
def _invert_series(series: FloatArray, row: int, target: float, total: float) -> float:
    """Solve series(x) = `target` by bracketed Newton iteration. It increases from 0 to `total`."""
    low, high, x = -1.0, 1.0, 2 * target / total - 1
    for _ in range(100):
        value, slope = _evaluate_series(series, row, x)
        step = (target - value) / slope
        if abs(step) < 1e-7:  # the error after this step is of the order of its square
            return min(max(x + step, low), high)
        low, high = (x, high) if value < target else (low, x)
        x = x + step if low < x + step < high else (low + high) / 2
    return x


@compile_kernel
def _accumulate_panels(
    offsets: IntArray, order: IntArray, series: FloatArray, totals: FloatArray
) -> None:
    for patient in range(len(offsets) - 1):
        total = 0.0
        for index in range(offsets[patient], offsets[patient + 1]):
            for k in range(series.shape[1]):
                total += series[order[index], k]
            totals[index] = total


@compile_kernel
def _look_up_panels(
    table: _Table, patient: IntArray, value: FloatArray, result: FloatArray
) -> None:
    offsets, order, lows, highs, series, totals, inverse = table
    for query in range(len(value)):
        index, stop, previous = offsets[patient[query]], offsets[patient[query] + 1], 0.0
        while index < stop and (totals[index] if inverse else highs[order[index]]) <= value[query]:
            previous = totals[index]
            index += 1
        if index == stop:
            result[query] = math.inf if inverse else previous
            continue
        row = order[index]
        half_width = (highs[row] - lows[row]) / 2
        if inverse:
            x = _invert_series(series, row, value[query] - previous, totals[index] - previous)
            result[query] = lows[row] + half_width * max(x + 1, 1e-15)
        elif value[query] <= lows[row]:
            result[query] = previous
        else:
            x = (value[query] - lows[row]) / half_width - 1
            result[query] = previous + _evaluate_series(series, row, x)[0]


@compile_kernel
def _rescale(table: _Table, patient: IntArray, value: FloatArray, result: FloatArray) -> None:
    """Apply the piecewise linear map with slope 1 until the first step, then each `factor`."""
    offsets, steps, factor, inverse = table
    for query in range(len(value)):
        x, y, slope, target = 0.0, 0.0, 1.0, value[query]
        for index in range(offsets[patient[query]], offsets[patient[query] + 1]):
            next_y = y + slope * (steps[index] - x)
            if (next_y if inverse else steps[index]) >= target:
                break
            x, y, slope = steps[index], next_y, factor[index]
        result[query] = x + (target - y) / slope if inverse else y + slope * (target - x)
