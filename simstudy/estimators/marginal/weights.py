"""Weights of visits, from Cox models whose covariates take their values at the latest visit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError
from simstudy.estimators.cox.columns import Intervals
from simstudy.estimators.cox.optimizer import DEFAULT_TOLERANCE, find_maximum
from simstudy.estimators.cox.panels import ColumnPanels
from simstudy.estimators.cox.partial_likelihood import PartialLikelihood
from simstudy.estimators.cox.risk_sets import EventTimes
from simstudy.formula.design import Design
from simstudy.models.longitudinal import get_visit_columns

_EXIT_MARGIN = 1e-7  # relative to the largest time; beyond the tolerance for tied event times


class _CoxFit(NamedTuple):
    events: EventTimes
    likelihood: PartialLikelihood
    coefficients: FloatArray
    log_relative_hazard: FloatArray
    """For each interval, against the likelihood's centre."""


class VisitIntervals:
    """One risk interval from each distinct visit to the patient's next, or the end of spirometry.

    Parameters
    ----------
    visits
        The cohort, with only the visits at which the marker was measured.
    formula
        The covariates of every hazard. Measurements at one time are averaged.
    """

    def __init__(self, visits: Cohort, formula: str) -> None:
        columns = get_visit_columns(visits)
        design = Design.from_data(formula, columns, intercept=False)
        matrix = design.build_matrix(columns, len(visits.visit_time))
        is_new = np.diff(visits.visit_patient, prepend=-1) != 0
        is_new[1:] |= np.diff(visits.visit_time) != 0
        first_rows = np.flatnonzero(is_new)
        self._names: Sequence[str] = design.names
        self._matrix = np.add.reduceat(matrix, first_rows)
        self._matrix /= np.diff(first_rows, append=len(is_new))[:, None]
        self._interval_index = np.cumsum(is_new) - 1
        self._patient = visits.visit_patient[first_rows]
        self._is_last = np.diff(self._patient, append=-1) != 0
        self._is_first = np.roll(self._is_last, 1)

        visit_time = visits.visit_time[first_rows]
        exit_time = visits.time if visits.dropout_time is None else visits.dropout_time
        # A patient who leaves on the day of a visit leaves after it, with its value known.
        margin = _EXIT_MARGIN * np.abs(visit_time).max()
        exit_time = np.maximum(exit_time[self._patient], visit_time + margin)
        self._end = np.where(self._is_last, exit_time, np.roll(visit_time, -1))
        self._start = np.maximum(visit_time, visits.entry_times[self._patient])

    def count_exits(self, has_exit: BoolArray) -> int:
        """Return the number of patients with `has_exit` who have time at risk after a visit."""
        return int(np.sum(self._is_last & has_exit[self._patient] & (self._start < self._end)))

    def compute_exit_log_weights(self, process: str, has_exit: BoolArray) -> FloatArray:
        """Return each visit's stabilised log weight for the exits of the patients `has_exit`.

        It is the patient's cumulative hazard up to the visit, less that without covariates.
        """
        fit = self._fit_cox(process, self._is_last & has_exit[self._patient])
        indices = np.arange(len(self._start))
        first = fit.events.find_next_index(indices, self._start)
        stop = np.maximum(fit.events.find_next_index(indices, self._end), first)

        def integrate_baseline(coefficients: FloatArray) -> FloatArray:
            increments = fit.likelihood.compute_baseline_increments(coefficients)
            cumulative = np.cumulative_sum(increments, include_initial=True)
            return np.asarray(cumulative[stop] - cumulative[first])

        excess = integrate_baseline(fit.coefficients) * np.exp(fit.log_relative_hazard)
        excess -= integrate_baseline(np.zeros(len(self._names)))
        preceding = np.cumsum(excess) - excess
        preceding -= preceding[self._is_first][np.cumsum(self._is_first) - 1]
        return np.asarray(preceding[self._interval_index])

    def compute_intensity_log_weights(self) -> FloatArray:
        """Return minus each visit's log relative intensity, or 0 for a visit up to entry."""
        fit = self._fit_cox("visits", ~self._is_last)
        ends_in_visit = ~self._is_last & (self._start < self._end)
        log_weights = np.roll(np.where(ends_in_visit, -fit.log_relative_hazard, 0.0), 1)
        return np.asarray(log_weights[self._interval_index])

    def _fit_cox(self, process: str, has_event: BoolArray) -> _CoxFit:
        """Fit the intervals as independent rows, which gives the Andersen-Gill estimate."""
        events = EventTimes(self._start, self._end, has_event)
        if not len(events):
            raise FitError("too few measurements", "Weights need patients with repeated visits.")
        panels = ColumnPanels(events, Intervals(np.arange(len(self._start)), self._start), [])
        likelihood = PartialLikelihood(events, self._matrix, panels)
        try:
            state = find_maximum(
                likelihood, self._names, np.zeros(len(self._names)), DEFAULT_TOLERANCE
            )
        except FitError as error:
            detail = f"In the Cox model for {process}, with `weight_covariates`: {error.detail}"
            raise FitError(error.reason, detail) from None
        coefficients = state.predicted_theta
        log_relative_hazard = (self._matrix - likelihood.centre) @ coefficients
        return _CoxFit(events, likelihood, coefficients, log_relative_hazard)
