"""Estimating a study's estimands from the fit of any estimator."""

import math
import re
from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simstudy.core.cohort import Cohort, Recurrences
from simstudy.core.errors import FitError, suggest_choice
from simstudy.core.estimands import (
    DISCONTINUED,
    ESTIMAND_PREFIX,
    Estimand,
    LinearContrast,
    TrialEstimand,
    UnsupportedEstimandError,
)
from simstudy.core.fit import Fit
from simstudy.core.inference import Interval
from simstudy.core.parameters import ParameterKey
from simstudy.core.protocols import Estimator
from simstudy.plugins.estimators import create_estimator_input, run_estimator

_MISSING_INTERVAL = Interval(math.nan, math.nan, math.nan, math.nan)
_DISCONTINUATION_TERM = re.compile(rf"\b{DISCONTINUED}\b")


class TargetedFit(NamedTuple):
    fit: Fit[Any]
    declined: dict[str, str]
    """The reason for each estimand that the estimator does not target, by the estimand's name."""


def fit_with_estimands(
    estimator: Estimator,
    estimands: Mapping[str, Estimand],
    cohort: Cohort,
    rng: np.random.Generator,
) -> TargetedFit:
    """Fit `cohort` as `run_estimator` does, and add `estimands` if the fit converges."""
    fit = run_estimator(estimator, cohort, rng)
    if not (estimands and fit.converged):
        return TargetedFit(fit, {})
    return EstimandAnalysis(estimator, fit, cohort, rng).extend_fit(estimands)


class EstimandAnalysis:
    """One estimator's converged `fit` of `cohort`, from which estimands are estimated."""

    def __init__(
        self, estimator: Estimator, fit: Fit[Any], cohort: Cohort, rng: np.random.Generator
    ) -> None:
        self._estimator = estimator
        self._fit = fit
        self._cohort = cohort
        self._rng = rng

    def extend_fit(self, estimands: Mapping[str, Estimand]) -> TargetedFit:
        """Add the parameter ``estimand.NAME`` for each estimand that the estimator targets.

        A parameter of that name which the fit has already is kept. A failed estimate is NaN.
        """
        fit = self._fit
        intervals, declined, notes = {}, {}, [*fit.notes]
        for name, estimand in estimands.items():
            if (parameter := ESTIMAND_PREFIX + name) in fit.parameters:
                continue
            try:
                intervals[parameter] = self.estimate(estimand)
            except UnsupportedEstimandError as error:
                declined[name] = str(error)
                notes.append(f"{parameter} is not targeted. {error}")
            except FitError as error:
                intervals[parameter] = _MISSING_INTERVAL
                notes.append(f"{parameter} has no estimate: {error}")
        return TargetedFit(
            _append_parameters(replace(fit, notes=tuple(notes)), intervals), declined
        )

    def estimate(self, estimand: Estimand) -> Interval:
        """Return the estimate, or raise `UnsupportedEstimandError` or `FitError`."""
        method = getattr(self._estimator, "estimate_estimand", None)
        try:
            if method is None:
                raise UnsupportedEstimandError("The estimator reports only its own parameters.")
            fit, cohort = self._fit, self._cohort
            if not isinstance(estimand, LinearContrast) and self._needs_censoring(estimand):
                fit, cohort = self._censored_fit, self._censored_cohort
            interval: Interval = method(
                estimand, fit, create_estimator_input(self._estimator, cohort)
            )
        except UnsupportedEstimandError:
            if not isinstance(estimand, LinearContrast):
                raise
            return _estimate_contrast(estimand, self._fit)
        return interval

    def _needs_censoring(self, estimand: TrialEstimand) -> bool:
        """Return whether the data after discontinuation must be left out."""
        if DISCONTINUED not in self._cohort.covariate_paths:
            return False
        is_hypothetical = estimand.strategy == "hypothetical"
        if not any(map(_DISCONTINUATION_TERM.search, self._fit.parameters)):
            return is_hypothetical
        if not is_hypothetical:
            raise UnsupportedEstimandError(
                f"A model that adjusts for `{DISCONTINUED}` targets only the hypothetical "
                "strategy. Remove that term from the formulas."
            )
        return False

    @cached_property
    def _censored_cohort(self) -> Cohort:
        return censor_at_discontinuation(self._cohort)

    @cached_property
    def _censored_fit(self) -> Fit[Any]:
        fit = run_estimator(self._estimator, self._censored_cohort, self._rng)
        if not fit.converged:
            raise FitError(fit.reason or "not converged", "Censored at discontinuation.")
        return fit


def censor_at_discontinuation(cohort: Cohort) -> Cohort:
    """End each patient's follow-up at discontinuation, and drop the visits from that time on.

    A patient who never starts treatment keeps the visits up to entry, which it cannot affect.
    """
    path = cohort.covariate_paths[DISCONTINUED]
    is_discontinued = path.values != 0
    stop = np.full(len(cohort), np.inf)
    np.minimum.at(stop, path.patient_index[is_discontinued], path.time[is_discontinued])
    end = np.minimum(cohort.time, np.maximum(stop, cohort.entry_times))
    visit_time, visit_patient = cohort.visit_time, cohort.visit_patient
    is_kept = (visit_time < stop[visit_patient]) | (visit_time <= cohort.entry_times[visit_patient])
    censored = replace(
        cohort.select_visits(is_kept),
        time=end,
        status=np.where(end < cohort.time, 0, cohort.status),
        covariate_paths={name: x.truncate(end) for name, x in cohort.covariate_paths.items()},
    )
    if cohort.dropout is not None and cohort.dropout_time is not None:
        dropout = cohort.dropout & (cohort.dropout_time <= end)
        dropout_time = np.minimum(cohort.dropout_time, end)
        censored = replace(censored, dropout=dropout, dropout_time=dropout_time)
    if (events := cohort.recurrences) is not None:
        rows = events.time <= end[events.patient_index]
        recurrences = Recurrences(events.patient_index[rows], events.time[rows], events.end[rows])
        censored = replace(censored, recurrences=recurrences)
    return censored


def _estimate_contrast(contrast: LinearContrast, fit: Fit[Any]) -> Interval:
    for name in contrast.weights:
        if name not in fit.parameters:
            hint = suggest_choice(name, fit.parameters)
            raise UnsupportedEstimandError(f"The fit has no parameter '{name}'. {hint}")
    if len(contrast.weights) == 1:  # its own limits, which may be profiled or a bootstrap's
        ((name, weight),) = contrast.weights.items()
        index = fit.get_index(name)
        lower, upper = sorted(weight * float(limits[index]) for limits in (fit.lower, fit.upper))
        estimate, se = weight * float(fit.estimate[index]), abs(weight) * float(fit.se[index])
        return Interval(estimate, se, lower, upper)
    if fit.covariance is None:
        raise UnsupportedEstimandError(
            "A contrast of several parameters needs their covariance. Return Fit.from_covariance."
        )
    return fit.contrast(contrast.weights)


def _append_parameters(fit: Fit[Any], intervals: Mapping[str, Interval]) -> Fit[Any]:
    if not intervals:
        return fit
    estimate, se, lower, upper = np.array([astuple(x) for x in intervals.values()]).T
    covariance = fit.covariance
    if covariance is not None:
        covariance = np.pad(covariance, (0, len(intervals)), constant_values=np.nan)
    return replace(
        fit,
        parameters=(*fit.parameters, *intervals),
        estimate=np.append(fit.estimate, estimate),
        se=np.append(fit.se, se),
        lower=np.append(fit.lower, lower),
        upper=np.append(fit.upper, upper),
        covariance=covariance,
        degrees=fit.df,
        keys=(*fit.keys, *(ParameterKey("", name) for name in intervals)),
    )
