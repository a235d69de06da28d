"""The expected events of a joint model's processes, and the residuals from them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import xlogy

from simstudy.analysis.diagnostics.marker_residuals import MarkerPosterior, compute_root
from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.likelihood.posterior import Posterior, WeightedNodes, iterate_batches
from simstudy.likelihood.rules import select_rules
from simstudy.models.hazard import Hazard
from simstudy.models.joint import JointModel
from simstudy.models.processes import RECURRENT, EventHistory, get_event_history
from simstudy.models.time_parts import IndividualTimes, merge_times
from simstudy.numerics.quadrature import build_legendre_rule, build_time_rule

_INTERVAL_COUNT = 12
_TIME_RULE = build_legendre_rule(5), 4
_MOMENT_TOLERANCE = 0.005
"""The change between rules, in prior SDs and variances, at which a posterior has converged."""
_MAX_LOG_HAZARD = 500  # keeps exp finite at nodes of negligible weight


class EventExpectations:
    """The posterior expectations of a joint model for each patient, given all their data.

    Attributes
    ----------
    marker_posteriors
        For each marker, the posterior of its random effects.
    edges
        The boundaries of the time intervals.
    counts
        For each process, the expected event counts by patient and interval.
    """

    def __init__(self, model: JointModel, cohort: Cohort, rng: np.random.Generator) -> None:
        self.model, self.cohort, self.edges = model, cohort, _choose_interval_edges(model, cohort)
        mean = np.empty((len(cohort), len(model.cholesky)))
        covariance = np.empty((*mean.shape, len(model.cholesky)))
        self._drawn_effects = np.empty_like(mean)
        self.counts = {x: np.zeros((len(cohort), len(self.edges) - 1)) for x in model.processes}
        self._cox_snell = {process: np.empty(len(cohort)) for process in model.processes}
        uniform, normal = rng.random((len(cohort), 1)), rng.standard_normal(mean.shape)
        for rows, posterior in _iterate_posteriors(model, cohort):
            batch = cohort.select_patients(rows)
            mean[rows], covariance[rows] = posterior.compute_moments()
            node_index = (posterior.weights.cumsum(axis=1)[:, :-1] < uniform[rows]).sum(axis=1)
            drawn = np.arange(len(batch)), node_index
            # The nodes span only the directions in which the posterior is not normal.
            centre, spread = posterior.nodes[drawn], posterior.covariance
            if posterior.weights.min() < 0:  # a sparse grid, whose weights are no probabilities
                centre, spread = mean[rows], covariance[rows]
            self._drawn_effects[rows] = centre + np.matvec(compute_root(spread), normal[rows])
            for hazard in model.hazards:
                total, self.counts[hazard.process][rows] = self._integrate_hazard(
                    hazard, batch, posterior.nodes, posterior.weights
                )
                self._cox_snell[hazard.process][rows] = total[drawn]
        markers = model.specification.markers
        self.marker_posteriors = [
            MarkerPosterior(
                mean[:, block],
                covariance[:, block, block],
                self._drawn_effects[:, block],
                self._drawn_effects[:, markers.log_sigma_effects[index]]
                if index in markers.log_sigma_effects
                else np.zeros(len(cohort)),
            )
            for index, block in enumerate(markers.effect_slices)
        ]

    def _integrate_hazard(
        self, hazard: Hazard, batch: Cohort, nodes: FloatArray, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the cumulative hazard at each node, and its posterior mean in each interval."""
        covariates, interval_count = hazard.get_covariates(batch), len(self.edges) - 1
        interval, patient, lower, upper = _split_time_at_risk(
            get_event_history(hazard.process, batch),
            self.edges,
            merge_times(hazard.find_individual_break_points(covariates)),
        )
        origin = np.zeros(len(patient))
        if hazard.process == RECURRENT:
            middle = (lower + upper) / 2
            renewal = hazard.get_renewal_times(covariates, patient, middle)
            if hazard.is_gap_time:
                origin = np.minimum(renewal, lower)
            is_at_risk = renewal < middle
            interval, patient = interval[is_at_risk], patient[is_at_risk]
            lower, upper, origin = lower[is_at_risk], upper[is_at_risk], origin[is_at_risk]
        total, means = np.zeros_like(weights), np.zeros((len(batch), interval_count))
        if not len(patient):
            return total, means
        time, time_weights = build_time_rule([lower, upper], [_TIME_RULE], [origin])
        arguments = hazard.process, covariates, patient[:, None], time.T
        offsets, loadings = self.model.compute_log_hazard(*arguments)
        offsets, nodes = offsets + np.log(time_weights.T), np.ascontiguousarray(nodes.mT)
        # A loop bounds the memory, as there can be thousands of nodes.
        for first in range(0, len(patient), len(batch)):
            pieces = slice(first, first + len(batch))
            rows = patient[pieces]
            log_hazard = offsets[pieces, :, None] + loadings[pieces] @ nodes[rows]
            increments = np.exp(np.minimum(log_hazard, _MAX_LOG_HAZARD)).sum(axis=1)
            starts = np.flatnonzero(np.diff(rows, prepend=-1))
            total[rows[starts]] += np.add.reduceat(increments, starts)
            np.add.at(means, (rows, interval[pieces]), np.vecdot(increments, weights[rows]))
        return total, means

    def tabulate_residuals(self) -> pd.DataFrame:
        """Return a row for each patient and process."""
        cohort, markers, tables = self.cohort, self.model.specification.markers, []
        for process, counts in self.counts.items():
            start, end, event_patient, _ = get_event_history(process, cohort)
            events, mean = np.bincount(event_patient, minlength=len(cohort)), counts.sum(axis=1)
            deviance = 2 * (xlogy(events, events) - xlogy(events, mean) - (events - mean))
            arguments = cohort.get_covariates(), np.arange(len(cohort)), start
            columns = {
                "id": cohort.ids,
                "process": process,
                "time": end,
                "events": events,
                "expected": mean,
                "martingale": events - mean,
                "deviance": np.sign(events - mean) * np.sqrt(np.maximum(deviance, 0)),
                "cox_snell": self._cox_snell[process],
            }
            for model, label, block in zip(
                self.model.markers, markers.labels, markers.effect_slices, strict=True
            ):
                name = f"drawn_at_entry.{label}" if label else "drawn_at_entry"
                columns[name] = model.compute_trajectory(*arguments, self._drawn_effects[:, block])
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)


def _iterate_posteriors(
    model: JointModel, cohort: Cohort
) -> Iterator[tuple[IntArray, WeightedNodes]]:
    """Yield batches of patients with the first quadrature rule that a coarser one confirms.

    A heavy-tailed posterior that no rule confirms gets the finest, as residuals need few digits.
    """
    scale = np.linalg.norm(model.cholesky, axis=1).clip(min=1e-100)
    last_level = len(select_rules(model.specification.compute_rank(cohort))) - 1
    moments = np.full((len(cohort), 2, len(scale)), np.inf)
    is_pending = np.ones(len(cohort), bool)
    for level in range(last_level + 1):
        for rows, rule in iterate_batches(model, np.where(is_pending, level, -1)):
            posterior = Posterior(model, cohort.select_patients(rows), rule).compute_nodes()
            mean, covariance = posterior.compute_moments()
            finer = np.stack([mean / scale, covariance.diagonal(0, 1, 2) / scale**2], axis=1)
            is_done = np.abs(finer - moments[rows]).max(axis=(1, 2)) < _MOMENT_TOLERANCE
            is_done |= level == last_level
            moments[rows], is_pending[rows] = finer, ~is_done
            if is_done.any():
                yield rows[is_done], WeightedNodes(*(values[is_done] for values in posterior))


def _choose_interval_edges(model: JointModel, cohort: Cohort) -> FloatArray:
    """Merge an equally spaced grid, quantiles of the event times and the hazards' break points."""
    first, last = cohort.entry_times.min(), cohort.time.max()
    levels, times = np.linspace(0, 1, _INTERVAL_COUNT + 1)[:-1], cohort.time[cohort.status > 0]
    quantiles = np.quantile(times, levels, method="lower") if len(times) else times
    edges = np.hstack([first + levels * (last - first), quantiles, model.break_points, last])
    return np.unique(edges.clip(first, last))


def _split_time_at_risk(
    history: EventHistory, edges: FloatArray, break_points: IndividualTimes
) -> tuple[IntArray, IntArray, FloatArray, FloatArray]:
    """Split at `edges` and `break_points`. Return each piece's interval, patient and bounds."""
    patient = np.append(np.arange(len(history.end)).repeat(len(edges)), break_points[0])
    time = np.append(np.tile(edges, len(history.end)), break_points[1])
    order = np.lexsort((time, patient))
    patient = patient[order]
    time = time[order].clip(history.start[patient], history.end[patient])
    first = np.flatnonzero((np.diff(patient) == 0) & (np.diff(time) > 0))
    interval = edges.searchsorted(time[first], "right") - 1
    return interval, patient[first], time[first], time[first + 1]
