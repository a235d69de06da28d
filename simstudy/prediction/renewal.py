"""The expected count of recurrent events, where each event changes the intensity after it.

That is so in gap time, and if an episode has a duration. Given the random effects, the intensity at
time t after a renewal at time a is b(t - a) c(t), where b is the baseline in gap time and 1 in
calendar time. The density of events then solves a renewal equation, here on equal cells.
"""

import math

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.likelihood.integrand import Integrand, KernelInput, build_integrand, update_rates
from simstudy.likelihood.packing import HazardRows
from simstudy.likelihood.posterior import Posterior
from simstudy.likelihood.rules import choose_power
from simstudy.models.baselines import LINEAR_TIME
from simstudy.models.processes import RECURRENT
from simstudy.numerics.jit import compile_kernel, compile_subroutine
from simstudy.numerics.quadrature import build_legendre_rule, build_time_rule
from simstudy.numerics.simd import (
    LANE_COUNT,
    SimdVector,
    allocate_vectors,
    fill_zeros,
    select_max,
    to_pointer,
    unpack_blocks,
)
from simstudy.prediction.future_rows import (
    Partition,
    build_future_rows,
    get_renewal_times,
    split_times,
)

_NODE_COUNT = 2  # in each interval
_CELLS_PER_TIME_NODE = 2
_MIN_HAZARD = 1e-8
# The sums over a cell: of the terminal hazards, of the intensity of the next event, of c over the
# cell's width, and of b at a lag of that many cells. The last is the kernel's scratch space.
_TERMINAL, _NEXT_EVENT, _MULTIPLIER, _BASELINE, _WAITING = range(5)


class RenewalCount:
    """The expected number of events within `horizon`, if each episode lasts `episode_duration`.

    Cell 0 is the rest of any current episode. The other cells divide the remaining time equally.
    """

    def __init__(self, posterior: Posterior, horizon: float, episode_duration: float) -> None:
        model, now = posterior.model, posterior.data.cohort.time
        self._posterior = posterior
        self._hazard_index = model.processes.index(RECURRENT)
        self._cell_count = _CELLS_PER_TIME_NODE * posterior.rule.time_nodes + 1
        start = get_renewal_times(posterior).clip(now, now + horizon)
        times = np.vstack([now, np.linspace(start, now + horizon, self._cell_count)])
        width = times[2] - times[1]
        hazard_indices = [*range(len(model.causes)), self._hazard_index]
        partition, self.rows = build_future_rows(posterior, hazard_indices, times, _NODE_COUNT)
        next_event = self.rows[-1]
        hazard = model.hazards[self._hazard_index]
        self._gap_features = {
            name: index
            for name, index in hazard.expansion.feature_indices.items()
            if hazard.is_gap_time and isinstance(name, str)
        }
        features = next_event.features.copy()
        features[list(self._gap_features.values())] = 0.0
        mean_weights = next_event.weights / np.where(width > 0, width, 1.0)
        self.rows.append(next_event._replace(features=features, weights=mean_weights))
        gap_partition, baseline = self._build_baseline_rows(width, episode_duration)
        self.rows.append(baseline)
        sums = [_TERMINAL] * len(model.causes) + [_NEXT_EVENT, _MULTIPLIER]
        cells = _find_cells(partition)
        targets = [cells + index * self._cell_count for index in sums]
        targets.append(_find_cells(gap_partition) + _BASELINE * self._cell_count)
        self._targets = np.ascontiguousarray(np.vstack(targets))
        """(row, patient): the sum that each rate adds to."""

    def _build_baseline_rows(
        self, width: FloatArray, episode_duration: float
    ) -> tuple[Partition, HazardRows]:
        """Return the rows of b over each cell, after an event in the middle of cell 0."""
        model, template = self._posterior.model, self.rows[-1]
        hazard = model.hazards[self._hazard_index]
        lags = np.outer(np.arange(self._cell_count + 1) - 0.5, width)
        knots = hazard.baseline.break_points if hazard.is_gap_time else ()
        partition = split_times((lags - episode_duration).clip(min=0.0), knots)
        shape = self._posterior.data.get_shape_at_zero(self._hazard_index, model.theta)
        rule = build_legendre_rule(_NODE_COUNT), choose_power(shape) if hazard.is_gap_time else 1
        gaps, weights = build_time_rule(list(partition.edges), [rule] * (len(partition.edges) - 1))
        columns = {LINEAR_TIME: gaps, **hazard.baseline.evaluate_columns(gaps)}
        features = np.zeros((len(template.features), *gaps.shape))
        for name, index in self._gap_features.items():
            features[index] = columns[name]
        return partition, template._replace(features=features, weights=weights)

    def evaluate(
        self, inputs: KernelInput, parameters: FloatArray, points: FloatArray, is_averaged: bool
    ) -> FloatArray:
        """Return the counts in the layout of `Incidence.evaluate`."""
        counts = allocate_vectors(*points.shape[:3])
        sums = allocate_vectors(_WAITING + 1, self._cell_count)
        _fill_counts(inputs, parameters, points, self._targets, sums, counts)
        if is_averaged:
            counts = (counts * points[:, :, :, 0]).sum(axis=2, keepdims=True)
        patient_count = self._targets.shape[1]
        return unpack_blocks(counts.swapaxes(0, 1), patient_count).reshape(patient_count, 1, 1, -1)


def _find_cells(partition: Partition) -> IntArray:
    """Return the cell of each row, where the cells are between the times that were split."""
    is_cell_start = np.zeros(partition.edges.shape, np.int64)
    np.put_along_axis(is_cell_start, partition.positions[1:-1], 1, axis=0)
    return is_cell_start[:-1].cumsum(axis=0).repeat(_NODE_COUNT, axis=0)


@compile_kernel
def _fill_counts(
    inputs: KernelInput,
    parameters: FloatArray,
    points: FloatArray,
    targets: IntArray,
    sums: FloatArray,
    counts: FloatArray,
) -> None:
    for block in range(len(inputs.blocks)):
        for draw in range(len(parameters)):
            f = build_integrand(inputs, block, parameters[draw])
            for index in range(points.shape[2]):
                point = to_pointer(points[draw, block, index])
                for c in range(1, f.size):
                    f.work.x[c] = point[c]
                _sum_rates(f, targets, block * LANE_COUNT, sums)
                to_pointer(counts[draw, block])[index] = _solve_renewal_equation(sums)


@compile_subroutine
def _sum_rates(f: Integrand, targets: IntArray, first_patient: int, sums: FloatArray) -> None:
    """Set `sums` (sum, cell, lane) from the unobserved rows' rates at `f.work.x`."""
    update_rates(f, f.observed_row_count, f.row_count)
    flat_sums, rate = sums.flat, sums[_WAITING, 0]
    fill_zeros(to_pointer(sums), sums.size // LANE_COUNT)
    for row in range(len(targets)):
        to_pointer(rate)[0] = f.work.rates[f.observed_row_count + row]
        for lane in range(min(LANE_COUNT, targets.shape[1] - first_patient)):
            flat_sums[targets[row, first_patient + lane] * LANE_COUNT + lane] += rate[lane]


@compile_subroutine
def _solve_renewal_equation(sums: FloatArray) -> SimdVector:
    """Return the expected count of events before a terminal one.

    ``waiting[i]`` is the probability that the latest event so far is in cell i or, for i = 0, that
    there has been none. The result is exact for a Poisson process with constant hazards.
    """
    terminal, next_event = to_pointer(sums[_TERMINAL]), to_pointer(sums[_NEXT_EVENT])
    multiplier, baseline = to_pointer(sums[_MULTIPLIER]), to_pointer(sums[_BASELINE])
    waiting = to_pointer(sums[_WAITING])
    waiting[0] = 1.0
    survival = math.exp(-terminal[0])
    count = 0.0 * survival
    for cell in range(1, sums.shape[1]):
        event_probability = waiting[0] * (1.0 - math.exp(-next_event[cell]))
        waiting[0] -= event_probability
        for earlier in range(1, cell):
            remaining = waiting[earlier] * math.exp(-multiplier[cell] * baseline[cell - earlier])
            event_probability += waiting[earlier] - remaining
            waiting[earlier] = remaining
        waiting[cell] = event_probability
        cell_count = event_probability / _average_survival(2.0 * multiplier[cell] * baseline[0])
        count += survival * _average_survival(terminal[cell]) * cell_count
        survival *= math.exp(-terminal[cell])
    return count


@compile_subroutine
def _average_survival(cumulative_hazard: SimdVector) -> SimdVector:
    """Return the mean survival over a cell with a constant hazard."""
    bounded = select_max(cumulative_hazard, _MIN_HAZARD)
    return (1.0 - math.exp(-bounded)) / bounded
