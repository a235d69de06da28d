"""Estimates as matrices, with the intermediate results that several measures share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.metrics.row_statistics import (
    BernoulliTrials,
    OrderStatistics,
    RowStatistic,
    compute_mean,
    sort_rows,
)

ESTIMATE_OUTLIER_IQRS, SE_OUTLIER_IQRS = 10, 100
"""The distances from the median, in interquartile ranges, beyond which a value is an outlier."""
_KURTOSIS_THRESHOLD = 5
"""Standard errors of a normal sample's kurtosis, beyond which tails count as heavy."""


@dataclass(frozen=True)
class EstimateMatrices:
    """A row for each cell (scenario, parameter, estimator) and a column for each replicate.

    NaN marks a missing entry.
    """

    truth: FloatArray
    """A single column if the truth is constant within each row."""
    estimate: FloatArray
    se: FloatArray
    lower: FloatArray
    upper: FloatArray
    contrast: FloatArray
    """The contrast of each row's hazard ratio; NaN if the parameter is not a log hazard ratio."""
    reference: IntArray
    """The index of the reference estimator's row, or the row's own index if there is none."""

    @property
    def is_paired(self) -> BoolArray:
        return np.asarray(self.reference != np.arange(len(self.reference)))

    def evaluate_coverage(self, value: FloatArray) -> BernoulliTrials:
        """Return whether each interval contains `value`."""
        is_covered = (self.lower <= value) & (value <= self.upper)
        return BernoulliTrials(is_covered, (self.lower <= self.upper) & ~np.isnan(value))

    @cached_property
    def coverage(self) -> BernoulliTrials:
        return self.evaluate_coverage(self.truth)

    @cached_property
    def rejection(self) -> BernoulliTrials:
        return BernoulliTrials((self.lower >= 0) | (self.upper <= 0), self.lower <= self.upper)

    @cached_property
    def error(self) -> FloatArray:
        return self.estimate - self.truth

    @cached_property
    def squared_error(self) -> FloatArray:
        return self.error**2

    @cached_property
    def mean_truth(self) -> RowStatistic:
        """Averaged as the excess over the minimum, so that a constant truth is exact."""
        minimum = np.fmin.reduce(self.truth, axis=1)
        excess = compute_mean(self.truth - minimum[:, None])
        mcse = np.where(excess.value > 0, excess.mcse, 0.0)
        return RowStatistic(minimum + excess.value, mcse, self.bias.n)

    @cached_property
    def bias(self) -> RowStatistic:
        return compute_mean(self.error)

    @cached_property
    def truth_offset(self) -> FloatArray:
        """Each replicate's truth minus the mean truth."""
        return np.nan_to_num(self.truth - self.mean_truth.value[:, None])

    @cached_property
    def adjusted(self) -> FloatArray:
        """The estimates minus `truth_offset`, which is not part of their sampling variance."""
        return self.estimate - self.truth_offset if self.truth_offset.any() else self.estimate

    @cached_property
    def mean(self) -> RowStatistic:
        return compute_mean(self.estimate)

    @cached_property
    def adjusted_mean(self) -> RowStatistic:
        return self.mean if self.adjusted is self.estimate else compute_mean(self.adjusted)

    @cached_property
    def squared_deviation(self) -> FloatArray:
        return (self.adjusted - self.adjusted_mean.value[:, None]) ** 2

    @cached_property
    def kurtosis(self) -> FloatArray:
        """The sample kurtosis if the tails are heavy, and otherwise the normal value of 3."""
        squares = compute_mean(self.squared_deviation)
        kurtosis = 1 + squares.variance / squares.value**2
        is_heavy_tailed = kurtosis - 3 > _KURTOSIS_THRESHOLD * np.sqrt(24 / self.adjusted_mean.n)
        return np.where(is_heavy_tailed, kurtosis, 3.0)

    @cached_property
    def mse(self) -> RowStatistic:
        return compute_mean(self.squared_error)

    @cached_property
    def mean_variance(self) -> RowStatistic:
        return compute_mean(self.se**2)

    @cached_property
    def sorted_estimate(self) -> OrderStatistics:
        return sort_rows(self.estimate)

    @cached_property
    def sorted_se(self) -> OrderStatistics:
        return sort_rows(self.se)

    @cached_property
    def is_outlier(self) -> BoolArray:
        is_outlier = _flag_outliers(self.estimate, self.sorted_estimate, ESTIMATE_OUTLIER_IQRS)
        return is_outlier | _flag_outliers(self.se, self.sorted_se, SE_OUTLIER_IQRS)


def _flag_outliers(values: FloatArray, sorted_rows: OrderStatistics, iqr_count: float) -> BoolArray:
    low, median, high = (sorted_rows.compute_quantile(p)[:, None] for p in (0.25, 0.5, 0.75))
    scale = np.where(high > low, high - low, np.abs(median))  # the IQR is 0 if most values tie
    max_distance = np.where(scale > 0, iqr_count * scale, np.inf)
    return np.asarray((values < median - max_distance) | (values > median + max_distance))
