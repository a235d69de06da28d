"""Multiple imputation of the latent trajectories, pooled by Rubin's rules."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from pydantic import Field
lazy from scipy.special import stdtrit

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.fit import Fit
from simstudy.estimators.cox.columns import TimeDependentColumn
from simstudy.estimators.cox.first_stage import (
    FirstStage,
    build_trajectory_column,
    check_defined_between_visits,
    fit_mixed_models,
)
from simstudy.estimators.cox.regression import CoxOptions
from simstudy.estimators.cox.risk_sets import EventTimes
from simstudy.estimators.cox.solver import CoxRegression, RiskPeriods
from simstudy.estimators.cox.terms import select_independent_columns
from simstudy.likelihood.mixed import estimate_random_effects
from simstudy.models.longitudinal import MixedModel
from simstudy.numerics.linalg import compute_square_root, whiten_cross_products

_NAME = "multiple_imputation"
_TOLERANCE = 0.02  # in SEs, before the last Newton step squares it; far below the Monte Carlo error
_MAX_DF = 1e12
_RIDGE = 1e-13
_AUXILIARY_PREFIX = "imputation_column_"


class MultipleImputation(CoxOptions):
    """Cox models on trajectories that are drawn given the measurements and the outcome.

    The mean of each random effect depends on the event indicator, the Nelson-Aalen cumulative
    hazard, the hazard's fixed covariates and the other markers. Rubin's rules pool the fits.

    References
    ----------
    Moreno-Betancur, Carlin, Brilleman, Tanamas, Peeters and Wolfe (2018). Biostatistics 19,
    479-496. doi:10.1093/biostatistics/kxx046.

    Barnard and Rubin (1999). Biometrika 86, 948-955. doi:10.1093/biomet/86.4.948.
    """

    imputations: int = Field(default=10, ge=2, le=10_000)
    """The number of draws."""

    def fit(self, cohort: Cohort, rng: np.random.Generator) -> Fit[None]:
        periods, terms = self.build_periods(cohort, cohort.entry_times), self.build_terms(cohort)
        auxiliary = [*terms.fixed.T, *_list_outcome_columns(periods)]
        models = self._fit_imputation_models(cohort, auxiliary)
        estimates: list[FloatArray] = []
        within = []
        for columns in zip(*(x.draw_columns(self.imputations, rng) for x in models), strict=True):
            markers = {x.marginal.response: y for x, y in zip(models, columns, strict=True)}
            initial = np.mean(estimates, axis=0) if estimates else None
            regression = CoxRegression(periods, terms.add_markers(markers), initial, _TOLERANCE)
            estimates.append(regression.estimate)
            within.append(self.compute_covariance(regression, cohort)[0])
        fit = self.build_fit(regression, cohort, _NAME)
        return pool_estimates(fit, np.array(estimates), np.mean(within, axis=0))

    def _fit_imputation_models(
        self, cohort: Cohort, auxiliary: list[FloatArray]
    ) -> list[ImputationModel]:
        marginals = [fit.model for fit in fit_mixed_models(self, cohort)]
        for marginal in marginals:
            check_defined_between_visits(marginal, cohort, _NAME)
        models = []
        for marginal in marginals:
            others = (estimate_random_effects(x, cohort)[0] for x in marginals if x is not marginal)
            columns = [*auxiliary, *(column for effects in others for column in effects.T)]
            models.append(ImputationModel(self, marginal, cohort, np.array(columns)))
        return models


class ImputationModel:
    """The mixed model `marginal`, with random effects whose means are linear in `auxiliary`.

    `auxiliary` has a row for each column, and a value for each patient.
    """

    def __init__(
        self, options: CoxOptions, marginal: MixedModel, cohort: Cohort, auxiliary: FloatArray
    ) -> None:
        self.marginal, self._cohort = marginal, cohort
        self._auxiliary = auxiliary - auxiliary.mean(axis=1, keepdims=True)
        stage = FirstStage(marginal, cohort)
        random, fixed = np.split(stage.columns[:-1], [stage.effect_count])
        products = random[:, None] * self._auxiliary[:, stage.visits.visit_patient]
        products = products.reshape(-1, products.shape[-1])
        self._product_indices = select_independent_columns(fixed, products)
        columns = {f"{_AUXILIARY_PREFIX}{k}": products[k] for k in self._product_indices}
        visits = replace(stage.visits, measurements={**stage.visits.measurements, **columns})

        formulas = options.resolve_model(cohort.model).markers[marginal.response]
        extended = options.model_copy(
            update={
                "marker": " + ".join([formulas.formula, *columns]),
                "random": formulas.random,
                "family": formulas.family,
                "centre": None,
                "cluster": None,
            }
        )
        (fit,) = fit_mixed_models(extended, visits)
        self._stage = FirstStage(fit.model, visits)
        grams = self._stage.cross_products[:, : stage.effect_count].T
        ridge = _RIDGE * np.diag(grams.max(axis=0).diagonal())  # one visit has a singular Z'Z
        self._gram_roots = np.linalg.cholesky(grams + ridge).transpose(1, 2, 0).copy()
        names = fit.model.fixed.names
        self._beta_indices = [names.index(name) for name in marginal.fixed.names]
        self._auxiliary_indices = [names.index(name) for name in columns]

    def draw_columns(self, count: int, rng: np.random.Generator) -> Iterator[TimeDependentColumn]:
        """Draw the parameters, and then every patient's trajectory given them, `count` times."""
        stage, model = self._stage, self._stage.model
        normals = rng.standard_normal((count, len(stage.covariance)))
        shifts = normals @ np.linalg.cholesky(stage.covariance).T
        beta_shifts, entry_shifts, log_variance_shifts = np.split(shifts, [len(model.beta), -1], 1)
        sigmas = model.sigma * np.exp(log_variance_shifts[:, 0] / 2)
        relatives = stage.factor @ stage.factor.T + np.tensordot(entry_shifts, stage.directions, 1)
        for beta_shift, sigma, relative in zip(beta_shifts, sigmas, relatives, strict=True):
            # The square root sets any negative eigenvalue of the draw to 0.
            effects = self._draw_effects(beta_shift, compute_square_root(relative), sigma, rng)
            beta = model.beta + beta_shift
            coefficients = np.zeros(stage.effect_count * len(self._auxiliary))
            coefficients[self._product_indices] = beta[self._auxiliary_indices]
            effects += coefficients.reshape(stage.effect_count, -1) @ self._auxiliary
            drawn = replace(self.marginal, beta=beta[self._beta_indices])
            yield build_trajectory_column(drawn, effects.T, self._cohort)

    def _draw_effects(
        self, beta_shift: FloatArray, factor: FloatArray, sigma: float, rng: np.random.Generator
    ) -> FloatArray:
        """Draw the random effects from their posterior, for a shifted beta and R = F F'.

        For u and e from their priors, u + R Z' V^-1 (r - Z u - e) has that distribution.
        """
        zz = self._stage.cross_products[:, : len(factor)]
        normals = sigma * rng.standard_normal((2, *zz.shape[1:]))
        prior = factor @ normals[0]
        residual_sums = np.append(-beta_shift, 1.0) @ self._stage.cross_products[:, len(factor) :]
        residual_sums -= (zz * prior + self._gram_roots * normals[1]).sum(axis=1)
        sums = np.concatenate([zz, residual_sums[:, None]], axis=1)
        whitened, *_ = whiten_cross_products(sums, np.zeros((1, 1)), factor)
        return np.asarray(prior + factor @ factor.T @ whitened[:, -1])


def pool_estimates(fit: Fit[None], estimates: FloatArray, within: FloatArray) -> Fit[None]:
    """Return `fit` with the result of Rubin's rules, and Barnard and Rubin's t intervals.

    `estimates` has a row for each imputation, and `within` is the mean of their covariances.
    """
    count = len(estimates)
    between = (1 + 1 / count) * np.atleast_2d(np.cov(estimates.T))
    covariance = within + between
    compute_df = partial(_compute_pooled_df, fit, between, covariance, count)
    estimate, se = estimates.mean(axis=0), np.sqrt(covariance.diagonal())
    half_width = stdtrit([compute_df({name: 1.0}) for name in fit.parameters], 0.975) * se
    return replace(
        fit,
        estimate=estimate,
        se=se,
        lower=estimate - half_width,
        upper=estimate + half_width,
        covariance=covariance,
        contrast_df=compute_df,
        loglik=math.nan,
        likelihood="",
    )


def _compute_pooled_df(
    fit: Fit[None],
    between: FloatArray,
    covariance: FloatArray,
    count: int,
    weights: Mapping[str, float],
) -> float:
    """Return Barnard and Rubin's degrees of freedom of a contrast, from `count` imputations."""
    vector = np.array([weights.get(name, 0.0) for name in fit.parameters])
    missing_proportion = (vector @ between @ vector) / (vector @ covariance @ vector)
    inverse_df = missing_proportion**2 / (count - 1)
    if "clusters" in fit.counts:
        complete_df = fit.counts["clusters"] - 1
        observed_df = complete_df * (complete_df + 1) / (complete_df + 3)
        inverse_df += 1 / (observed_df * (1 - missing_proportion))
    return float(1 / max(inverse_df, 1 / _MAX_DF))


def _list_outcome_columns(periods: RiskPeriods) -> Iterator[FloatArray]:
    """Yield each cause's event indicator, and its cumulative hazard over each patient's period."""
    for events in periods.events.values():
        yield np.bincount(events.patient, minlength=len(periods.end)).astype(float)
        yield compute_nelson_aalen(events)


def compute_nelson_aalen(events: EventTimes) -> FloatArray:
    """Return the Nelson-Aalen cumulative hazard of each period at risk, within its stratum."""
    patient = np.arange(len(events.end))
    first = events.find_next_index(patient, np.minimum(events.start, events.end))
    stop = events.find_next_index(patient, events.end)
    entries, exits = (np.bincount(x, minlength=len(events) + 1) for x in (first, stop))
    increments = np.bincount(events.time_index) / np.cumsum(entries - exits)[:-1]
    cumulative: FloatArray = np.append(0.0, increments.cumsum())
    return cumulative[stop] - cumulative[first]
