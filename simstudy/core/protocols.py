"""Protocols for estimators and data generators, built-in or user-defined."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

lazy import numpy as np

lazy from simstudy.core.cohort import Cohort
lazy from simstudy.core.estimands import Estimand, EstimandTruth, TrialEstimand
lazy from simstudy.core.fit import Fit
lazy from simstudy.core.inference import Interval


class Estimator(Protocol):
    """Frozen options with one method.

    `fit` receives a cohort without `truth` unless the class sets ``needs_truth = True``, and
    raises `FitError` on failure.
    """

    def fit(self, cohort: Cohort, rng: np.random.Generator) -> Fit: ...


@runtime_checkable
class EstimandEstimator(Estimator, Protocol):
    """An estimator that can target estimands."""

    def estimate_estimand(self, estimand: Estimand, fit: Fit, cohort: Cohort) -> Interval:
        """Return the estimate with its SE and 95% limits, given this estimator's `fit` of `cohort`.

        Under the hypothetical strategy, `cohort` is censored at discontinuation and `fit` is of
        that cohort, unless the fit has a parameter for `discontinued`. A `LinearContrast` that is
        declined here is computed from the fit's covariance.

        Raises
        ------
        UnsupportedEstimandError
            To decline, for a reason that holds in every cohort of the scenario.
        FitError
            If this cohort gives no estimate, which counts as a failure for this estimand.
        """


class Generator(Protocol):
    """A data-generating mechanism with all its values set."""

    def simulate(self, rng: np.random.Generator) -> Cohort:
        """Draw one cohort, with its `model` and `truth`."""

    def truth(self, parameters: Sequence[str]) -> Mapping[str, float]:
        """Return the true values of those of one fit's `parameters` that have one.

        It takes the whole list because a name's meaning depends on the other terms:
        `marker.time` has no truth under a curved trajectory unless the fit has the curve's terms.
        """

    def describe(self) -> Sequence[str]:
        """Describe the mechanism in sentences, for a report."""


@runtime_checkable
class EstimandGenerator(Generator, Protocol):
    """A generator that knows the true values of comparisons between arms."""

    def compute_estimand_truth(self, estimand: TrialEstimand) -> EstimandTruth:
        """Return the true value and its Monte Carlo SE. Every call must give the same result.

        Raises
        ------
        UnsupportedEstimandError
            If the estimand has no true value in this scenario, which is then not scored on it.
        InputError
            If the estimand names a covariate, marker or cause that the scenario lacks.
        """
