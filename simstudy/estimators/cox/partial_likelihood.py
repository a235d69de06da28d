"""The partial likelihood with Efron's method for ties, and its derivatives.

Each of d tied events has a risk set of its own, without 0, 1/d, 2/d and so on of the tied patients.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.estimators.cox.panels import ColumnPanels, list_row_batches
from simstudy.estimators.cox.risk_sets import EventTimes, RiskPanel
from simstudy.numerics.newton import NewtonState


class _RiskSets(NamedTuple):
    """The weights of each patient (`scale`) and panel at given coefficients."""

    scale: FloatArray
    panels: list[tuple[RiskPanel, FloatArray]]
    jump: FloatArray
    """For each event, the reciprocal of the total weight at risk."""
    mean: FloatArray
    """For each event, the weighted mean of the covariates at risk."""


class ScoreDerivative(NamedTuple):
    """The derivative of the score in one column's values, by coefficient, time and row."""

    row_index: IntArray
    time: FloatArray
    values: FloatArray


class PartialLikelihood:
    """A function of the coefficients of the `fixed` columns (by patient) and the `varying` ones."""

    def __init__(self, events: EventTimes, fixed: FloatArray, varying: ColumnPanels) -> None:
        self.events, self._varying = events, varying
        self._has_ties = len(events) < len(events.patient)
        self._fixed_count = fixed.shape[1]
        means = fixed[events.patient].sum(axis=0) / len(events.patient)
        self._patient_columns = np.ones((1 + self._fixed_count, len(fixed)))
        self._fixed = np.subtract(fixed.T, means[:, None], out=self._patient_columns[1:])
        self.centre: FloatArray = np.concatenate([means, varying.centre])
        self._event_rows = np.ones((len(events.patient), 1 + len(self.centre)))
        self._covariates = self._event_rows[:, 1:]
        self._covariates[:, : self._fixed_count] = self._fixed[:, events.patient].T
        self._covariates[:, self._fixed_count :] = varying.event_values.T
        self._event_total = self._covariates.sum(axis=0)

    def compute_max_deviations(self) -> FloatArray:
        """Return each covariate's maximum absolute deviation from its centre."""
        maxima = [np.abs(panel.values).max(axis=(1, 2)) for panel in self._varying.panels]
        return np.concatenate([np.abs(self._fixed).max(axis=1), reduce(np.maximum, maxima)])

    def __call__(self, theta: FloatArray) -> NewtonState:
        sets, split = self._sum_risk_sets(theta), self._fixed_count
        exposure, varying_moments = self._sum_exposure(sets, sets.jump)
        moments = np.empty((len(theta), len(theta)))
        moments[:split, :split] = (self._fixed * exposure[:, 0]) @ self._fixed.T
        moments[:split, split:] = self._fixed @ exposure[:, 1:]
        moments[split:, :split] = moments[:split, split:].T
        moments[split:, split:] = varying_moments
        hessian = sets.mean.T @ sets.mean - moments
        if self._has_ties:
            correction = self._sum_removed_exposure(theta, sets.jump)
            hessian += (self._covariates.T * correction) @ self._covariates
        value = float(self._event_total @ theta + np.log(sets.jump).sum())
        gradient = self._event_total - self._event_rows[:, 0] @ sets.mean
        return NewtonState(theta, value, gradient, hessian)

    def compute_score_residuals(self, theta: FloatArray) -> FloatArray:
        """Return each patient's contribution to the gradient, for the sandwich estimator."""
        sets = self._sum_risk_sets(theta)
        exposure, _ = self._sum_exposure(sets, sets.jump)
        mean_jumps = sets.mean.T * sets.jump
        residuals = np.column_stack([self._sum_exposure(sets, x)[0][:, 0] for x in mean_jumps])
        residuals -= np.column_stack([self._fixed.T * exposure[:, :1], exposure[:, 1:]])
        by_event = self._covariates.T - self._average_ties(sets.mean.T)
        residuals[self.events.patient] += (by_event + self._correct_score_for_ties(theta, sets)).T
        return residuals

    def differentiate_score(self, theta: FloatArray, column: int) -> Iterator[ScoreDerivative]:
        """Yield the derivative of the gradient in every value of the varying `column`."""
        events, sets = self.events, self._sum_risk_sets(theta)
        own_index = self._fixed_count + column
        derivative = theta[own_index] * self._correct_score_for_ties(theta, sets)
        derivative[own_index] += 1 + self._sum_removed_exposure(theta, sets.jump)
        event_times = events.times[events.time_index]
        yield ScoreDerivative(self._varying.event_row_index, event_times[None], derivative[:, None])

        hazards = [self._sum_by_time(x) for x in (sets.jump, *(sets.mean.T * sets.jump))]
        for panel, weights in sets.panels:
            exposure, *mean_exposures = (
                panel.compute_exposure(weights, sets.scale, hazard) for hazard in hazards
            )
            for rows in list_row_batches(weights.shape[1]):
                covariates = (*self._fixed[:, panel.rows.patient[rows]], *panel.values[..., rows])
                derivative = np.empty((len(theta), *exposure[:, rows].shape))
                for target, values, means in zip(
                    derivative, covariates, mean_exposures, strict=True
                ):
                    np.multiply(values, exposure[:, rows], out=target)
                    np.subtract(means[:, rows], target, out=target)
                derivative *= theta[own_index]
                derivative[own_index] -= exposure[:, rows]
                row_index = panel.rows.row_index[rows]
                yield ScoreDerivative(row_index, panel.get_node_times(rows), derivative)

    def compute_baseline_increments(self, theta: FloatArray) -> FloatArray:
        """Return the increment of the cumulative hazard at each event time, at `centre`."""
        return self._sum_by_time(self._sum_risk_sets(theta).jump)

    def differentiate_baseline(
        self, theta: FloatArray, multipliers: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Differentiate `multipliers` @ increments in each patient's weight, and in `theta`."""
        sets = self._sum_risk_sets(theta)
        by_event = multipliers[self.events.time_index] * sets.jump
        by_patient = -self._sum_exposure(sets, by_event * sets.jump)[0][:, 0]
        by_patient[self.events.patient] += self._average_ties(by_event)
        by_patient[self.events.patient] += self._sum_removed_exposure(theta, by_event * sets.jump)
        return by_patient, -by_event @ sets.mean

    def _sum_risk_sets(self, theta: FloatArray) -> _RiskSets:
        events, split = self.events, self._fixed_count
        scale = np.exp(theta[:split] @ self._fixed)
        by_patient = self._patient_columns * scale
        panels = self._varying.compute_weights(theta[split:])
        sums = np.zeros((len(events), len(theta) + 1))
        for panel, weights in panels:
            panel.add_risk_sums(sums, weights, by_patient)
        if self._has_ties:
            tied_sums = self._sum_ties(self._event_rows.T * np.exp(self._covariates @ theta))
            sums = sums[events.time_index] - (events.tie_fraction * tied_sums).T
        jump = 1 / sums[:, 0]
        return _RiskSets(scale, panels, jump, sums[:, 1:] * jump[:, None])

    def _sum_exposure(self, sets: _RiskSets, by_event: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Sum weight x `by_event` x (1, varying) by patient, and x varying^2 over all patients."""
        hazard, count = self._sum_by_time(by_event), len(self._varying.centre)
        totals, moments = np.zeros((len(sets.scale), 1 + count)), np.zeros((count, count))
        for panel, weights in sets.panels:
            panel.add_exposure(totals, moments, weights, sets.scale, hazard)
        return totals, moments

    def _correct_score_for_ties(self, theta: FloatArray, sets: _RiskSets) -> FloatArray:
        """Return what each event adds to the gradient by leaving the risk sets of its ties."""
        removed = self._sum_removed_exposure(theta, sets.jump)
        removed_mean = self._sum_removed_exposure(theta, sets.mean.T * sets.jump)
        return self._covariates.T * removed - removed_mean

    def _sum_removed_exposure(self, theta: FloatArray, by_event: FloatArray) -> FloatArray:
        """Sum weight x `by_event` over the fractions of each event that Efron's method removes."""
        weights: FloatArray = np.exp(self._covariates @ theta)
        return weights * self._sum_ties(self.events.tie_fraction * by_event)

    def _sum_by_time(self, by_event: FloatArray) -> FloatArray:
        if not self._has_ties:
            return np.ascontiguousarray(by_event)
        return np.add.reduceat(by_event, self.events.offsets, axis=-1)

    def _sum_ties(self, by_event: FloatArray) -> FloatArray:
        """For each event, sum the last axis of `by_event` over the events that are tied with it."""
        return self._sum_by_time(by_event).take(self.events.time_index, axis=-1)

    def _average_ties(self, by_event: FloatArray) -> FloatArray:
        return self._sum_ties(by_event) / self._sum_ties(self._event_rows[:, 0])
