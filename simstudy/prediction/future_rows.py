"""Time nodes after each patient's landmark, as unobserved rows of the integrand."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.likelihood.packing import HazardRows, RowFamily
from simstudy.likelihood.posterior import Posterior
from simstudy.likelihood.rules import choose_power
from simstudy.models.processes import RECURRENT
from simstudy.models.time_parts import pad_times
from simstudy.numerics.quadrature import build_legendre_rule, build_time_rule


class Partition(NamedTuple):
    """Each patient's intervals, in which the hazards are smooth. The patient is the last axis."""

    edges: FloatArray
    positions: IntArray
    """The index in `edges` of each of the times that were split."""


def split_times(times: FloatArray, break_points: Sequence[FloatArray | float]) -> Partition:
    """Sort `times` (time, patient) together with the `break_points` that lie between them."""
    first, last = times.min(axis=0), times.max(axis=0)
    inner = [np.where((first < x) & (x < last), x, last) for x in break_points]
    inner = [x for x in np.sort(inner, axis=0) if (x < last).any()] if inner else []
    unsorted = np.vstack([times, *inner])
    order = unsorted.argsort(axis=0, stable=True)
    return Partition(np.take_along_axis(unsorted, order, 0), order.argsort(axis=0)[: len(times)])


def get_renewal_times(posterior: Posterior) -> FloatArray:
    """Return the end of each patient's last episode, or else their time of entry."""
    index, cohort = posterior.model.processes.index(RECURRENT), posterior.data.cohort
    covariates, never = posterior.data.hazard_covariates[index], np.full(len(cohort), np.inf)
    return posterior.model.hazards[index].get_renewal_times(
        covariates, np.arange(len(cohort)), never
    )


def build_future_rows(
    posterior: Posterior, hazard_indices: Sequence[int], times: FloatArray, node_count: int
) -> tuple[Partition, list[HazardRows]]:
    """Return the hazards' rows between `times`, with `node_count` in each interval.

    All hazards have the same nodes. A recurrent hazard is that of the next event.
    """
    data, model = posterior.data, posterior.model
    hazards = [model.hazards[index] for index in hazard_indices]
    break_points: list[FloatArray | float] = [*{x for item in hazards for x in item.break_points}]
    for index in hazard_indices:
        break_points += pad_times(data.individual_break_points[index], np.arange(times.shape[1]))
    partition = split_times(times, break_points)
    starts = partition.edges[:-1]
    origins = []
    if any(hazard.is_gap_time for hazard in hazards):
        renewal = get_renewal_times(posterior)
        origins = list(np.where(renewal <= starts, renewal, 0.0))
    power = max(choose_power(data.get_shape_at_zero(x, model.theta)) for x in hazard_indices)
    rules = [(build_legendre_rule(node_count), power)] * len(starts)
    nodes, weights = build_time_rule(list(partition.edges), rules, origins)
    rows = []
    for index, hazard in zip(hazard_indices, hazards, strict=True):
        row_weights = weights
        if hazard.process == RECURRENT:
            row_weights = weights * (get_renewal_times(posterior) <= starts).repeat(node_count, 0)
        rows.append(data.build_rows(index, RowFamily.UNOBSERVED, nodes, row_weights))
    return partition, rows
