"""The performance measures (Morris, White and Crowther 2019), each with its Monte Carlo SE."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.metrics import row_statistics
from simstudy.metrics.estimate_matrices import (
    ESTIMATE_OUTLIER_IQRS,
    SE_OUTLIER_IQRS,
    EstimateMatrices,
)
from simstudy.metrics.row_statistics import RowStatistic, compute_correlation, compute_mean

type _Formula = Callable[[EstimateMatrices], RowStatistic]
type _Unit = Literal["number", "proportion", "percent", "count"]


@dataclass(frozen=True)
class Measure:
    """A performance measure.

    `formula` is None for a measure of whole fits. `ideal` is the value for a perfect estimator.
    """

    label: str
    meaning: str
    formula: _Formula | None = None
    unit: _Unit = "number"
    ideal: float | None = None


def _compute_relative_bias(cells: EstimateMatrices) -> RowStatistic:
    """Undefined for a cell in which any truth is 0."""
    is_defined = (cells.truth != 0).all(axis=1)
    if cells.truth.shape[1] == 1:
        return cells.bias.scale_by(1 / cells.truth[:, 0]).restrict_to(is_defined)
    return compute_mean(cells.error / cells.truth).restrict_to(is_defined)


def _compute_median_bias(cells: EstimateMatrices) -> RowStatistic:
    if cells.truth.shape[1] == 1:  # a shift preserves the order, which saves a sort
        errors = cells.sorted_estimate.values - cells.truth
        return row_statistics.OrderStatistics(errors, cells.bias.n).compute_median()
    return row_statistics.sort_rows(cells.error).compute_median()


def _compute_median_variance(cells: EstimateMatrices) -> RowStatistic:
    variances = row_statistics.OrderStatistics(cells.sorted_se.values**2, cells.sorted_se.n)
    return variances.compute_median()


def _compute_empirical_se(cells: EstimateMatrices) -> RowStatistic:
    sd, n = np.sqrt(cells.adjusted_mean.variance), cells.adjusted_mean.n
    return RowStatistic(sd, sd * np.sqrt((cells.kurtosis - 1) / (4 * (n - 1))), n)


def _compute_model_se(cells: EstimateMatrices) -> RowStatistic:
    return cells.mean_variance.take_square_root()


def _compute_se_error(cells: EstimateMatrices) -> RowStatistic:
    model, empirical = _compute_model_se(cells), _compute_empirical_se(cells)
    ratio = np.where(empirical.value > 0, model.value / empirical.value, np.nan)
    mcse = np.hypot(model.mcse, ratio * empirical.mcse) / empirical.value
    return RowStatistic(ratio - 1, mcse, model.n).scale_by(100)


def _compute_relative_precision(cells: EstimateMatrices) -> RowStatistic:
    """Each variance uses all of its estimator's successful fits; only the paired fits covary."""
    variance, n, reference = cells.adjusted_mean.variance, cells.adjusted_mean.n, cells.reference
    ratio = np.where(cells.is_paired & (variance > 0), variance[reference] / variance, np.nan)
    correlation, pair_count = compute_correlation(cells.adjusted, cells.adjusted[reference])
    correlation **= 2  # now that of the squared deviations, if they are normal
    if (is_heavy_tailed := np.maximum(cells.kurtosis, cells.kurtosis[reference]) > 3).any():
        empirical = compute_correlation(cells.squared_deviation, cells.squared_deviation[reference])
        correlation[is_heavy_tailed] = empirical[0][is_heavy_tailed]
    log_variance = (cells.kurtosis - 1) / (n - 1)  # the variance of the log of a sample variance
    overlap = (pair_count - 1) / np.sqrt((n - 1) * (n[reference] - 1))
    sd_product = np.sqrt(log_variance * log_variance[reference])
    covariance = np.nan_to_num(correlation) * overlap * sd_product
    log_ratio_se = np.sqrt(np.maximum(log_variance + log_variance[reference] - 2 * covariance, 0))
    return RowStatistic(ratio - 1, ratio * log_ratio_se, n).scale_by(100)


def _compute_bias_eliminated_coverage(cells: EstimateMatrices) -> RowStatistic:
    target = cells.adjusted_mean.value[:, None] + cells.truth_offset
    return cells.evaluate_coverage(target).estimate_proportion()


def _count_outliers(cells: EstimateMatrices) -> RowStatistic:
    return row_statistics.estimate_count(cells.is_outlier.sum(axis=1), cells.mean.n)


def _compute_mean_hr(
    cells: EstimateMatrices, log_ratios: FloatArray, exp: np.ufunc = np.exp
) -> RowStatistic:
    if np.isnan(cells.contrast).all():  # as for most parameters; it saves the exponentials
        return _get_hr_contrast(cells)
    return compute_mean(exp(cells.contrast[:, None] * log_ratios))


def _get_hr_contrast(cells: EstimateMatrices) -> RowStatistic:
    return RowStatistic(cells.contrast, 0 * cells.contrast, cells.mean.n)


def _compute_true_hr(cells: EstimateMatrices) -> RowStatistic:
    truth = cells.mean_truth
    ratio = np.exp(cells.contrast * truth.value)
    return RowStatistic(ratio, ratio * np.abs(cells.contrast) * truth.mcse, truth.n)


def _compute_rmse_difference(cells: EstimateMatrices) -> RowStatistic:
    """The SE is that of the mean of the linearised difference (the delta method)."""
    pair = row_statistics.mask_unpaired(cells.squared_error, cells.squared_error[cells.reference])
    rmses = [np.sqrt(compute_mean(squared_error).value) for squared_error in pair]
    gradients = [np.where(rmse > 0, 0.5 / rmse, 0)[:, None] for rmse in rmses]
    linearised = compute_mean(pair[0] * gradients[0] - pair[1] * gradients[1])
    return RowStatistic(rmses[0] - rmses[1], linearised.mcse, linearised.n)


def _define_difference(name: str, formula: _Formula, unit: _Unit = "number") -> Measure:
    return Measure(
        f"Difference in {name}",
        f"The {name} minus the reference estimator's, on the replicates that both fitted.",
        lambda cells: formula(cells).restrict_to(cells.is_paired),
        unit,
        ideal=0,
    )


def _define_coverage(label: str, target: str, formula: _Formula) -> Measure:
    description = f"The proportion of 95% intervals that contain the {target}."
    return Measure(label, description, formula, "proportion", ideal=0.95)


MEASURES = {
    "truth": Measure("Truth", "The true value.", lambda c: c.mean_truth),
    "mean": Measure("Mean", "The mean estimate.", lambda c: c.mean),
    "median": Measure(
        "Median", "The median estimate.", lambda c: c.sorted_estimate.compute_median()
    ),
    "bias": Measure("Bias", "The mean of estimate minus truth.", lambda c: c.bias, ideal=0),
    "relative_bias": Measure(
        "Relative bias",
        "Bias divided by the truth: negative for attenuation towards 0. Undefined at a truth of 0.",
        _compute_relative_bias,
        "proportion",
        ideal=0,
    ),
    "median_bias": Measure(
        "Median bias", "The median of estimate minus truth.", _compute_median_bias, ideal=0
    ),
    "empirical_se": Measure("Empirical SE", "The SD of the estimates.", _compute_empirical_se),
    "model_se": Measure("Model SE", "The root mean square of the reported SEs.", _compute_model_se),
    "mean_variance": Measure("Mean variance", "The mean squared SE.", lambda c: c.mean_variance),
    "median_variance": Measure(
        "Median variance", "The median squared SE.", _compute_median_variance
    ),
    "se_error_percent": Measure(
        "SE error", "Model SE over empirical SE, minus 1.", _compute_se_error, "percent", ideal=0
    ),
    "mse": Measure("MSE", "The mean squared error.", lambda c: c.mse),
    "rmse": Measure("RMSE", "The root mean squared error.", lambda c: c.mse.take_square_root()),
    "coverage": _define_coverage("Coverage", "truth", lambda c: c.coverage.estimate_proportion()),
    "bias_eliminated_coverage": _define_coverage(
        "Bias-eliminated coverage", "mean estimate", _compute_bias_eliminated_coverage
    ),
    "power": Measure(
        "Power",
        "The proportion of 95% intervals that exclude 0: the type I error rate if the truth is 0.",
        lambda c: c.rejection.estimate_proportion(),
        "proportion",
    ),
    "interval_width": Measure(
        "Interval width", "The mean 95% interval width.", lambda c: compute_mean(c.upper - c.lower)
    ),
    "hr_contrast": Measure(
        "Contrast", "The marker difference that the hazard ratio (HR) is for.", _get_hr_contrast
    ),
    "hr_truth": Measure("True HR", "The true adjusted hazard ratio.", _compute_true_hr),
    "hr_mean": Measure(
        "Mean HR", "The mean adjusted hazard ratio.", lambda c: _compute_mean_hr(c, c.estimate)
    ),
    "hr_relative_bias": Measure(
        "Relative bias of HR",
        "The mean of estimated over true hazard ratio, minus 1.",
        lambda c: _compute_mean_hr(c, c.error, np.expm1),
        "proportion",
        ideal=0,
    ),
    "hr_log_rmse": Measure(
        "RMSE of log HR",
        "The RMSE of the log hazard ratio.",
        lambda c: c.mse.take_square_root().scale_by(np.abs(c.contrast)),
    ),
    "hr_coverage": _define_coverage(
        "Coverage of HR",
        "true hazard ratio",
        lambda c: c.coverage.estimate_proportion().restrict_to(~np.isnan(c.contrast)),
    ),
    "relative_precision_percent": Measure(
        "Precision gain",
        "The increase in precision (1 / empirical variance) over the reference estimator.",
        _compute_relative_precision,
        "percent",
        ideal=0,
    ),
    "mean_difference": _define_difference(
        "mean", lambda c: compute_mean(c.estimate - c.estimate[c.reference])
    ),
    "mse_difference": _define_difference(
        "MSE", lambda c: compute_mean(c.squared_error - c.squared_error[c.reference])
    ),
    "rmse_difference": _define_difference("RMSE", _compute_rmse_difference),
    "coverage_difference": _define_difference(
        "coverage", lambda c: c.coverage.estimate_difference(c.reference), "proportion"
    ),
    "power_difference": _define_difference(
        "power", lambda c: c.rejection.estimate_difference(c.reference), "proportion"
    ),
    "outliers": Measure(
        "Outliers",
        f"Estimates over {ESTIMATE_OUTLIER_IQRS} interquartile ranges from their median, or with "
        f"an SE over {SE_OUTLIER_IQRS} from the median SE. They are included in every measure.",
        _count_outliers,
        "count",
    ),
    "failures": Measure("Failed", "Fits that gave no estimate, or did not converge.", unit="count"),
    "failure_rate": Measure("Failure rate", "The proportion of failed fits.", unit="proportion"),
    "seconds": Measure("Seconds per fit", "The mean time of a fit, including failed fits."),
}


def get_measure(name: str) -> Measure:
    """Return the built-in measure `name`, or a generic description of a custom measure."""
    return MEASURES.get(name) or Measure(name, "A custom measure of this study.")
