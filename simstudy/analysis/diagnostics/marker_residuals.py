"""Residuals of the longitudinal submodels, and their variogram.

Residuals at the empirical Bayes estimates are shrunk, and show trends under a correct model. Those
at random effects drawn from each patient's posterior have the distribution of the model's errors.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from simstudy.analysis.diagnostics.bins import assign_bins, compute_bin_means
from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.inference import Z_95
from simstudy.likelihood.serial import SerialFilter
from simstudy.models.families import GAUSSIAN, Family
from simstudy.models.longitudinal import (
    MixedModel,
    evaluate_response,
    get_censoring,
    get_visit_columns,
    select_measured_visits,
)

_HERMITE_NODE_COUNT = 15
_MIN_PROBABILITY = 1e-300
_MAX_VISIT_DISTANCES = 12
"""The variogram pairs each visit with at most this many later ones, so its cost is linear."""
_MAX_FIRST_VISITS = 100_000
"""In a larger cohort, a systematic sample of the visits start a pair."""


class MarkerPosterior(NamedTuple):
    """Each patient's posterior of one marker's random effects, with one draw from it."""

    mean: FloatArray
    covariance: FloatArray
    drawn: FloatArray
    drawn_log_sigma: FloatArray
    """The drawn deviation of each patient's log sigma, which is 0 without `variability`."""

    @classmethod
    def from_normal(
        cls, mean: FloatArray, covariance: FloatArray, rng: np.random.Generator
    ) -> Self:
        deviations = np.matvec(compute_root(covariance), rng.standard_normal(mean.shape))
        return cls(mean, covariance, mean + deviations, np.zeros(len(mean)))


def compute_root(covariance: FloatArray) -> FloatArray:
    """Return R with R R' = `covariance`, for a stack of matrices that may be singular."""
    variances, axes = np.linalg.eigh(covariance)
    root: FloatArray = axes * np.sqrt(variances.clip(0))[:, None]
    return root


def compute_marker_residuals(
    model: MixedModel, cohort: Cohort, posterior: MarkerPosterior, rng: np.random.Generator
) -> pd.DataFrame:
    """Return a row for each measurement of the marker."""
    cohort = select_measured_visits(model.response, cohort)
    patient, columns = cohort.visit_patient, get_visit_columns(cohort)
    observed = evaluate_response(model.response, cohort)
    censoring = get_censoring(model.response, cohort)
    offset = model.evaluate_offset(cohort)
    fixed = model.fixed.build_matrix(columns, len(patient)) @ model.beta
    random = model.random.build_matrix(columns, len(patient))
    latent = fixed + np.vecdot(random, posterior.mean[patient])
    drawn = fixed + np.vecdot(random, posterior.drawn[patient])
    axes = np.unstack(compute_root(posterior.covariance), axis=-1)
    variance = np.sum([np.vecdot(random, axis[patient]) ** 2 for axis in axes], axis=0)
    prior_variance = np.square(random @ model.cholesky).sum(axis=1)
    fitted = _average_mean(model.family, latent + offset, variance)
    residual = observed - fitted

    sigma = model.sigma * np.exp(posterior.drawn_log_sigma)[patient]
    if model.family == GAUSSIAN and censoring is None:
        error = (observed - drawn) / sigma
    else:
        distribution = model.family.build_distribution(drawn + offset, sigma, model.shape)
        error = draw_quantile_residuals(distribution, observed, censoring, rng)
        if censoring is not None:  # a limit is no measurement, so draw one from beyond it
            imputed = np.where(
                error < 0, distribution.ppf(ndtr(error)), distribution.isf(ndtr(-error))
            )
            residual = np.where(censoring, imputed - fitted, residual)
    residual_sd = np.sqrt(np.maximum(model.sigma**2 - variance, 1e-12 * model.sigma**2))
    table = {
        "id": cohort.ids[patient],
        "time": cohort.visit_time,
        "observed": observed,
        "population": _average_mean(model.family, fixed + offset, prior_variance),
        "fitted": fitted,
        "residual": residual,
        "standardised": residual / residual_sd if model.is_normal and censoring is None else np.nan,
        "drawn": drawn,
        "drawn_residual": _decorrelate_errors(model, cohort, error),
        "marker": model.response,
        "drawn_error": error,
        "censored": 0 if censoring is None else censoring,
    }
    return pd.DataFrame(table, copy=False)


def _average_mean(family: Family, predictor: FloatArray, variance: FloatArray) -> FloatArray:
    """Return the mean measurement, given the mean and variance of a normal predictor."""
    if family.has_sigma:  # an identity link
        return predictor
    nodes, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_NODE_COUNT)
    sd, mean = np.sqrt(variance), np.zeros_like(predictor)
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        mean += weight * family.compute_mean(predictor + node * sd)
    return mean


def draw_quantile_residuals(
    distribution: Any, observed: FloatArray, censoring: IntArray | None, rng: np.random.Generator
) -> FloatArray:
    """Return randomised quantile residuals, which are standard normal under `distribution`.

    Parameters
    ----------
    distribution
        The frozen SciPy distribution of each measurement.
    observed, censoring
        The measurements, and -1 or 1 where the true value is below or above the stored one.
    rng
        Draws a probability within the interval that a discrete or censored value spans.

    Returns
    -------
    numpy.ndarray

    References
    ----------
    Dunn and Smyth (1996), Journal of Computational and Graphical Statistics 5, 236-244.
    """
    is_discrete = hasattr(distribution.dist, "pmf")
    lower, upper = observed - is_discrete, observed
    if censoring is not None:
        lower = np.where(censoring < 0, -np.inf, lower)
        upper = np.where(censoring > 0, np.inf, upper)
    weight = rng.random(len(observed))
    below = weight * distribution.cdf(lower) + (1 - weight) * distribution.cdf(upper)
    # 1 - below would round to 0 in the upper tail.
    above = weight * distribution.sf(lower) + (1 - weight) * distribution.sf(upper)
    quantile: FloatArray = ndtri(np.minimum(below, above).clip(_MIN_PROBABILITY))
    return np.where(below < above, quantile, -quantile)


def _decorrelate_errors(model: MixedModel, cohort: Cohort, error: FloatArray) -> FloatArray:
    """Return the standardised innovations of serial errors, which are independent."""
    if model.serial is None:
        return error
    sums = SerialFilter(error[None], 0, cohort).compute_sums(model.serial, by_visit=True)
    innovations: FloatArray = sums.whitened[0, 0]
    return innovations


def compute_variogram(model: MixedModel, cohort: Cohort, error: FloatArray) -> pd.DataFrame:
    """Average half the squared difference of two of a patient's errors, in bins of their lag.

    The limits are clustered by patient. `error` is the marker's column `drawn_error`.
    """
    cohort = select_measured_visits(model.response, cohort)
    first, second = np.hstack(list(_iterate_visit_pairs(cohort)))
    lag = cohort.visit_time[second] - cohort.visit_time[first]
    semivariance = (error[second] - error[first]) ** 2 / 2
    expected = np.ones(len(lag))
    if model.serial is not None:
        expected -= model.serial.serial * np.exp(-lag / model.serial.range)
    codes = assign_bins(lag, 15)
    pair_counts, observed = np.bincount(codes), compute_bin_means(codes, semivariance)
    cells = codes * len(cohort) + cohort.visit_patient[first]
    sums = np.bincount(cells, semivariance - observed[codes], len(observed) * len(cohort))
    margin = Z_95 * np.linalg.norm(sums.reshape(len(observed), -1), axis=1) / pair_counts
    table = {
        "marker": model.response,
        "lag": compute_bin_means(codes, lag),
        "pairs": pair_counts,
        "observed": observed,
        "lower": observed - margin,
        "upper": observed + margin,
        "fitted": compute_bin_means(codes, expected),
    }
    return pd.DataFrame(table)


def _iterate_visit_pairs(cohort: Cohort) -> Iterator[IntArray]:
    """Yield the rows of the earlier and the later visit of each pair, by their distance in rows.

    The distances are geometrically spaced, so that they cover short and long lags.
    """
    patient = cohort.visit_patient
    max_distance = max(np.diff(cohort.visit_offsets).max() - 1, 1)
    distances = np.geomspace(1, max_distance, _MAX_VISIT_DISTANCES).round().astype(np.int64)
    step = math.ceil(len(patient) / _MAX_FIRST_VISITS)
    for distance in np.unique(distances):
        first = step * np.flatnonzero(patient[distance::step] == patient[:-distance:step])
        yield np.array([first, first + distance])
