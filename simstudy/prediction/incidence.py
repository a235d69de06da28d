"""Cumulative incidences and expected counts of events, given the random effects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.likelihood.integrand import Integrand, KernelInput, build_integrand, update_rates
from simstudy.likelihood.packing import allocate_workspace
from simstudy.likelihood.posterior import Posterior
from simstudy.numerics.jit import compile_kernel, compile_subroutine
from simstudy.numerics.quadrature import build_integration_matrix
from simstudy.numerics.simd import (
    LANE_COUNT,
    SimdPointer,
    SimdVector,
    allocate_vectors,
    broadcast,
    fill_zeros,
    select_max,
    split_memory,
    sum_products,
    to_pointer,
)
from simstudy.prediction.future_rows import build_future_rows

_MIN_RATE = 1e-11  # keeps the ratio of a probability to its quadrature defined


class Incidence:
    """For each hazard in `hazard_indices`, the integral of it times survival up to each horizon.

    Survival is from the first `terminal_count` hazards. The integral is the cumulative incidence
    of such a hazard, and the expected count of a Poisson process with any other.
    """

    def __init__(
        self,
        posterior: Posterior,
        horizons: FloatArray,
        hazard_indices: Sequence[int],
        terminal_count: int,
    ) -> None:
        self._terminal_count = terminal_count
        self._node_count = math.ceil(posterior.rule.time_nodes / 2)
        times = posterior.data.cohort.time + np.append(0.0, horizons)[:, None]
        self._partition, self.rows = build_future_rows(
            posterior, hazard_indices, times, self._node_count
        )

    def evaluate(
        self, inputs: KernelInput, parameters: FloatArray, points: FloatArray, is_averaged: bool
    ) -> FloatArray:
        """Return (patient, horizon, hazard, theta x point), or its mean over the points.

        The unobserved rows of `inputs` must be `rows`.
        """
        horizon_edges = np.ascontiguousarray(self._partition.positions[1:].T)
        sample_size = 1 if is_averaged else len(points) * points.shape[2]
        results = np.empty((*horizon_edges.shape, len(self.rows), sample_size))
        _integrate_hazards(
            inputs,
            parameters,
            points,
            self._terminal_count,
            build_integration_matrix(self._node_count),
            horizon_edges,
            allocate_workspace(_Workspace._fields, self._node_count),
            allocate_vectors(len(self._partition.edges), len(self.rows)),
            results,
        )
        return results


class _Workspace(NamedTuple):
    total_rates: SimdPointer
    """At the nodes of one interval, summed over the terminal hazards."""
    survival: SimdPointer
    """From the interval's first node to each node."""


@compile_kernel
def _integrate_hazards(
    inputs: KernelInput,
    parameters: FloatArray,
    points: FloatArray,
    terminal_count: int,
    integration_matrix: FloatArray,
    horizon_edges: IntArray,
    memory: FloatArray,
    integrals: FloatArray,
    results: FloatArray,
) -> None:
    """Fill `results`. The scratch array `integrals` is (edge, hazard, lane)."""
    work: _Workspace = split_memory(_Workspace, memory)
    point_count, is_averaged = points.shape[2], results.shape[3] == 1
    for block in range(len(inputs.blocks)):
        for draw in range(len(parameters)):
            f = build_integrand(inputs, block, parameters[draw])
            for index in range(point_count):
                point = to_pointer(points[draw, block, index])
                for c in range(1, f.size):
                    f.work.x[c] = point[c]
                if index == 0 or not is_averaged:
                    fill_zeros(to_pointer(integrals), integrals.size // LANE_COUNT)
                weight = point[0] if is_averaged else broadcast(1.0)
                _add_intervals(f, weight, terminal_count, integration_matrix, work, integrals)
                if index == point_count - 1 or not is_averaged:
                    column = 0 if is_averaged else draw * point_count + index
                    _store_results(integrals, horizon_edges, block * LANE_COUNT, column, results)


@compile_subroutine
def _add_intervals(
    f: Integrand,
    weight: SimdVector,
    terminal_count: int,
    integration_matrix: FloatArray,
    work: _Workspace,
    integrals: FloatArray,
) -> None:
    """Add `weight` times each interval's integrals at `f.work.x` to the row of its upper edge.

    An interval's probability of any event comes from its cumulative hazard alone, so probabilities
    never sum to more than 1. Quadrature of hazard times survival only divides it among the hazards.
    """
    edge_count, hazard_count, _ = integrals.shape
    node_count = len(integration_matrix)
    stride = (edge_count - 1) * node_count
    update_rates(f, f.observed_row_count, f.row_count)
    event_free = weight
    for interval in range(edge_count - 1):
        rates = f.work.rates + (f.observed_row_count + interval * node_count)
        output = to_pointer(integrals) + (interval + 1) * hazard_count
        cumulative_hazard = broadcast(0.0)
        for node in range(node_count):
            total_rate = broadcast(_MIN_RATE if hazard_count > 1 else 0.0)
            for hazard in range(terminal_count):
                total_rate += rates[hazard * stride + node]
            work.total_rates[node] = total_rate
            cumulative_hazard += total_rate
        probability = event_free * (1.0 - math.exp(-cumulative_hazard))
        event_free -= probability
        if hazard_count == 1:
            output[0] += probability
            continue
        probability /= _update_survival(integration_matrix, work)
        for hazard in range(hazard_count):
            integral = sum_products(work.survival, rates + hazard * stride, node_count)
            output[hazard] += probability * integral


@compile_subroutine
def _update_survival(integration_matrix: FloatArray, work: _Workspace) -> SimdVector:
    """Set `survival`, and return the integral of the total hazard times it."""
    running_maximum = broadcast(0.0)  # an interpolated cumulative hazard may not be monotone
    work.survival[0] = 1.0
    for node in range(1, len(integration_matrix)):
        cumulative_hazard = broadcast(0.0)
        for other in range(len(integration_matrix)):
            weight = integration_matrix[node, other] - integration_matrix[0, other]
            cumulative_hazard += weight * work.total_rates[other]
        running_maximum = select_max(running_maximum, cumulative_hazard)
        work.survival[node] = math.exp(-running_maximum)
    return sum_products(work.survival, work.total_rates, len(integration_matrix))


@compile_subroutine
def _store_results(
    integrals: FloatArray,
    horizon_edges: IntArray,
    first_patient: int,
    column: int,
    results: FloatArray,
) -> None:
    """Accumulate `integrals` over the edges, and copy each patient's at their horizons."""
    edge_count, hazard_count, _ = integrals.shape
    sums = to_pointer(integrals)
    for index in range(hazard_count, edge_count * hazard_count):
        sums[index] += sums[index - hazard_count]
    for lane in range(min(LANE_COUNT, len(results) - first_patient)):
        patient = first_patient + lane
        for horizon in range(results.shape[1]):
            edge = horizon_edges[patient, horizon]
            for hazard in range(hazard_count):
                results[patient, horizon, hazard, column] = integrals[edge, hazard, lane]
