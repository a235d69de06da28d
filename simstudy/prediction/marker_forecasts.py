"""The distributions of future measurements and of the latent markers, as arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.inference import compute_critical_value
from simstudy.core.progress import report_progress
from simstudy.formula.design import IndexedColumns
from simstudy.likelihood.mixed import estimate_random_effects
from simstudy.likelihood.posterior import Posterior, compute_posterior_moments, iterate_batches
from simstudy.likelihood.serial import SerialFilter
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import MixedModel, get_censoring, select_measured_visits
from simstudy.models.marker_forecast import MarkerForecast, Target
from simstudy.prediction.sampling import (
    ParameterDraws,
    Sample,
    compute_weighted_quantiles,
    iterate_samples,
)

type ForecastColumns = dict[str, FloatArray]
"""The result of `MarkerForecast.to_columns`."""

COLUMN_NAMES = ("mean", "lower", "upper", "latent_lower", "latent_upper")
_SAMPLE_SIZE = 4096
_SAMPLING_LEVEL = 2  # the index in `RULES` of the time nodes of a sampled history
_MIXTURE_SIZE = 200  # the quantiles of the latent marker that a count's distribution mixes over
_MAX_COUNT = 2.0**40


class _Predictor(NamedTuple):
    """``fixed @ beta + random @ u + shift``, plus an error whose scale is ``error_scale`` sigma."""

    fixed: FloatArray
    random: FloatArray
    shift: FloatArray
    error_scale: FloatArray


class _Predictors(NamedTuple):
    """They differ only under serial errors."""

    latent: _Predictor
    measurement: _Predictor


@dataclass(frozen=True)
class SerialForecast(MarkerForecast):
    """A measurement's forecast, whose mean has a serial error that the `latent` marker lacks."""

    latent: MarkerForecast

    def compute_probability_below(self, threshold: FloatArray, target: Target) -> FloatArray:
        if target == "latent":
            return self.latent.compute_probability_below(threshold, target)
        return super().compute_probability_below(threshold, target)

    def to_columns(self, level: float = 0.95) -> ForecastColumns:
        latent = self.latent.to_columns(level)
        return super().to_columns(level) | {name: latent[name] for name in COLUMN_NAMES[3:]}


def forecast_mixed_marker(
    model: MixedModel, history: Cohort, patient_index: IntArray, columns: Columns
) -> MarkerForecast:
    """Predict the marker in each row of `columns`, given that patient's visits in `history`."""
    if get_censoring(model.response, history) is not None:
        raise InputError(
            f"'{model.response}' has values past a detection limit, which a mixed model cannot "
            "predict from. Use a joint fit and predict_marker."
        )
    moments = estimate_random_effects(model, history)
    predictors = _build_predictors(model, history, patient_index, columns)
    return _build_normal_forecast(model, predictors, moments, patient_index)


def forecast_markers(
    model: JointModel, cohort: Cohort, horizons: FloatArray, draws: ParameterDraws, level: float
) -> list[ForecastColumns]:
    """Return each marker's mean and limits by (patient, horizon).

    They are normal if all of the patient's measurements are, and otherwise sampled.
    """
    compute_critical_value(level)
    results = np.empty((len(model.markers), len(COLUMN_NAMES), len(cohort), len(horizons)))
    is_sampled = np.full(len(cohort), not all(marker.is_normal for marker in model.markers))
    for marker in model.markers:
        if (signs := get_censoring(marker.response, cohort)) is not None:
            is_sampled[cohort.visit_patient[signs != 0]] = True
    if len(indices := np.flatnonzero(~is_sampled)):
        normal_cohort = cohort.select_patients(indices)
        results[:, :, indices] = _forecast_normal(model, normal_cohort, horizons, draws, level)
    if is_sampled.any():
        levels = np.where(is_sampled, _SAMPLING_LEVEL, -1)
        for sample in iterate_samples(model, cohort, levels, draws, len(horizons), _SAMPLE_SIZE):
            results[:, :, sample.indices] = _forecast_sample(sample, horizons, draws.thetas, level)
    return [dict(zip(COLUMN_NAMES, columns, strict=True)) for columns in results]


def _build_predictors(
    marker: MixedModel, history: Cohort, patient_index: IntArray, columns: Columns
) -> _Predictors:
    """Return the predictors in the rows of `columns`.

    With serial errors, let k be the correlations of a new error with the patient's past ones, and
    R theirs. Given u, its mean is k' R^-1 (y - X beta - Z u), and its variance is 1 - k' R^-1 k.
    """
    row_count = len(patient_index)
    fixed = marker.fixed.build_matrix(columns, row_count)
    random = marker.random.build_matrix(columns, row_count)
    latent = _Predictor(fixed, random, np.zeros(row_count), np.ones(row_count))
    if (errors := marker.serial) is None:
        return _Predictors(latent, latent)
    visits = select_measured_visits(marker.response, history).select_patients(patient_index)
    lags = np.abs(np.asarray(columns["time"])[visits.visit_patient] - visits.visit_time)
    correlations = errors.serial * np.exp(-lags / errors.range)
    stacked = np.vstack([correlations, marker.stack_columns(visits)])
    products = SerialFilter(stacked, 1, visits).compute_sums(errors).by_patient[0, 0].T
    explained, by_random, by_fixed, shift = np.hsplit(products, [1, 1 + random.shape[1], -1])
    error_scale = np.sqrt((1 - explained[:, 0]).clip(min=0.0))
    return _Predictors(
        latent, _Predictor(fixed - by_fixed, random - by_random, shift[:, 0], error_scale)
    )


def _build_horizon_predictors(
    marker: MixedModel, cohort: Cohort, horizons: FloatArray
) -> _Predictors:
    """Return the predictors with the leading axes (patient, horizon)."""
    time = cohort.time[:, None] + horizons
    patient_index = np.arange(len(cohort)).repeat(len(horizons))
    columns = IndexedColumns(cohort.get_covariates(), patient_index, {"time": time.ravel()})
    reshaped = (
        _Predictor(*(array.reshape(*time.shape, *array.shape[1:]) for array in predictor))
        for predictor in _build_predictors(marker, cohort, patient_index, columns)
    )
    return _Predictors(*reshaped)


def _build_normal_forecast(
    marker: MixedModel,
    predictors: _Predictors,
    moments: tuple[FloatArray, FloatArray],
    patient_index: IntArray,
    parameter_variances: tuple[FloatArray | float, ...] = (0.0, 0.0),
) -> MarkerForecast:
    forecasts = []
    for predictor, variance in zip(predictors, parameter_variances, strict=True):
        fixed_mean = predictor.fixed @ marker.beta + predictor.shift
        forecast = MarkerForecast.from_posterior(
            fixed_mean, predictor.random, moments, patient_index, marker.sigma
        )
        error_variance = (marker.sigma * predictor.error_scale) ** 2
        forecasts.append((forecast.mean, forecast.latent_variance + variance, error_variance))
    latent = MarkerForecast(*forecasts[0])
    return SerialForecast(*forecasts[1], latent) if marker.serial else latent


def _evaluate_predictor(
    model: JointModel,
    marker_index: int,
    predictor: _Predictor,
    thetas: FloatArray,
    effects: FloatArray,
) -> FloatArray:
    """Return (patient, horizon, theta, point), given `effects` (patient, theta, point, effect)."""
    markers = model.specification.markers
    own_effects = effects[..., markers.effect_slices[marker_index]]
    values = predictor.random @ own_effects.reshape(len(effects), -1, own_effects.shape[-1]).mT
    fixed = predictor.fixed @ thetas[:, markers.beta_slices[marker_index]].T
    fixed += predictor.shift[..., None]
    return np.asarray(values.reshape(*fixed.shape, -1) + fixed[..., None])


def _forecast_normal(
    model: JointModel, cohort: Cohort, horizons: FloatArray, draws: ParameterDraws, level: float
) -> list[list[FloatArray]]:
    """Use the posterior moments, and the variance of the modal trajectory over the parameters."""
    predictors = [_build_horizon_predictors(x, cohort, horizons) for x in model.markers]
    mean, covariance, levels = compute_posterior_moments(model, cohort)
    variances = np.zeros((len(predictors), 2, len(cohort), len(horizons)))
    batches = iterate_batches(model, levels, draws.count * len(horizons)) if draws.count else ()
    for indices, rule in batches:
        report_progress(f"Forecasts: patient {indices[0] + 1:,} of {len(cohort):,}")
        posterior = Posterior(model, cohort.select_patients(indices), rule)
        modes = posterior.find_modes(draws.thetas)[:, :, None]
        for index, marker in enumerate(model.markers):
            for kind in range(2 if marker.serial else 1):
                predictor = _Predictor(*(array[indices] for array in predictors[index][kind]))
                curves = _evaluate_predictor(model, index, predictor, draws.thetas, modes)
                variances[index, kind, indices] = curves.var(axis=(2, 3))
    results = []
    for index, block in enumerate(model.specification.markers.effect_slices):
        forecast = _build_normal_forecast(
            model.markers[index],
            predictors[index],
            (mean[:, block], covariance[:, block, block]),
            np.arange(len(cohort))[:, None],
            tuple(variances[index]),
        )
        results.append(list(forecast.to_columns(level).values()))
    return results


def _forecast_sample(
    sample: Sample, horizons: FloatArray, thetas: FloatArray, level: float
) -> list[list[FloatArray]]:
    """Use weighted means and quantiles. Latent limits are on the scale of a measurement's mean."""
    model, cohort = sample.posterior.model, sample.posterior.data.cohort
    markers, weights = model.specification.markers, sample.weights
    effects = sample.posterior.unpack_effects(thetas, sample.points)
    probabilities = np.array([1 - level, 1 + level]) / 2
    shape = len(cohort), len(horizons), -1
    results = []
    for index, marker in enumerate(model.markers):
        predictors = _build_horizon_predictors(marker, cohort, horizons)
        latent = _evaluate_predictor(model, index, predictors.latent, thetas, effects)
        location = latent
        if marker.serial:
            location = _evaluate_predictor(model, index, predictors.measurement, thetas, effects)
        if marker.family.has_sigma:
            log_sigma = thetas[:, markers.sigma_indices[index], None]
            if marker.has_variability:
                log_sigma = log_sigma + effects[:, None, ..., markers.log_sigma_effects[index]]
            standard = marker.family.build_distribution(0.0, 1.0, marker.shape)
            errors = np.exp(log_sigma) * standard.ppf(sample.proposals.error_probabilities)
            values = location + predictors.measurement.error_scale[..., None, None] * errors
            limits = compute_weighted_quantiles(values.reshape(shape), weights, probabilities)
        else:
            limits = _find_discrete_quantiles(marker, latent.reshape(shape), weights, probabilities)
        latent_limits = compute_weighted_quantiles(latent.reshape(shape), weights, probabilities)
        with np.errstate(over="ignore"):  # at a point of no weight
            means = np.nan_to_num(marker.family.compute_mean(location.reshape(shape)))
        all_limits = np.dstack([limits, marker.family.compute_mean(latent_limits)])
        results.append([np.matvec(means, weights), *np.moveaxis(all_limits, -1, 0)])
    return results


def _find_discrete_quantiles(
    marker: MixedModel, latent: FloatArray, weights: FloatArray, probabilities: FloatArray
) -> FloatArray:
    """Return the least integers at which the mixture's distribution reaches `probabilities`."""
    midpoints = (np.arange(_MIXTURE_SIZE) + 0.5) / _MIXTURE_SIZE
    components = compute_weighted_quantiles(latent, weights, midpoints)[..., None, :]
    distribution = marker.family.build_distribution(components, np.nan, marker.shape)
    lower = np.full((*latent.shape[:2], len(probabilities)), -1.0)
    upper = np.full_like(lower, np.inf)
    while (upper - lower > 1).any():  # doubling until there is an upper bound, then bisection
        trial = np.where(np.isinf(upper), 2 * lower + 2, np.ceil((lower + upper) / 2))
        is_reached = distribution.cdf(trial[..., None]).mean(axis=-1) >= probabilities
        is_reached |= trial > _MAX_COUNT
        lower = np.where(is_reached, lower, trial)
        upper = np.where(is_reached, trial, upper)
    return upper
