"""Row-wise statistics of a matrix, with their Monte Carlo SEs. NaN marks a missing entry."""

from dataclasses import dataclass

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray

_ROUNDING_TOLERANCE = 1e-14
"""The relative SD that rounding alone can give to a row of equal numbers."""


@dataclass(frozen=True)
class RowStatistic:
    """A statistic of each row, with its Monte Carlo SE and sample size. NaN means undefined."""

    value: FloatArray
    mcse: FloatArray
    n: IntArray

    @property
    def variance(self) -> FloatArray:
        """For a mean, the sample variance of the averaged values."""
        return self.mcse**2 * self.n

    def restrict_to(self, is_defined: BoolArray) -> RowStatistic:
        return RowStatistic(np.where(is_defined, self.value, np.nan), self.mcse, self.n)

    def scale_by(self, factor: float | FloatArray) -> RowStatistic:
        return RowStatistic(self.value * factor, self.mcse * np.abs(factor), self.n)

    def take_square_root(self) -> RowStatistic:
        """Return the square root, with its SE by the delta method."""
        value = np.sqrt(self.value)
        return RowStatistic(value, np.where(self.mcse == 0, 0.0, self.mcse / (2 * value)), self.n)


def compute_mean(values: FloatArray) -> RowStatistic:
    n = np.full(len(values), values.shape[1])
    total = values.sum(axis=1)
    is_missing = np.isnan(values) if np.isnan(total).any() else None
    if is_missing is not None:
        n -= _count_true(is_missing)
        total = np.where(is_missing, 0, values).sum(axis=1)
    mean = total / n
    centred = values - mean[:, None]
    if is_missing is not None:
        centred[is_missing] = 0
    variance = np.vecdot(centred, centred) / (n - 1)
    variance[variance < (_ROUNDING_TOLERANCE * mean) ** 2] = 0
    return RowStatistic(mean, np.sqrt(variance / n), n)


def _count_true(mask: BoolArray) -> IntArray:
    """Count by row. Packing the bits is several times faster than `count_nonzero`."""
    return np.asarray(np.bitwise_count(np.packbits(mask, axis=1)).sum(axis=1, dtype=np.int64))


@dataclass(frozen=True)
class BernoulliTrials:
    """A binary outcome for each entry, which counts only where `is_observed`."""

    is_success: BoolArray
    is_observed: BoolArray

    def estimate_proportion(self) -> RowStatistic:
        success_count = _count_true(self.is_success & self.is_observed)
        return estimate_proportion(success_count, _count_true(self.is_observed))

    def estimate_difference(self, reference_rows: IntArray) -> RowStatistic:
        """Return the paired difference in proportion from the row at `reference_rows`."""
        is_paired = self.is_observed & self.is_observed[reference_rows]
        is_discordant = is_paired & (self.is_success != self.is_success[reference_rows])
        n, discordant_count = _count_true(is_paired), _count_true(is_discordant)
        mean = (2 * _count_true(is_discordant & self.is_success) - discordant_count) / n
        return RowStatistic(mean, np.sqrt((discordant_count / n - mean**2) / (n - 1)), n)


def estimate_proportion(success_count: IntArray, n: IntArray) -> RowStatistic:
    proportion = success_count / n
    return RowStatistic(proportion, np.sqrt(proportion * (1 - proportion) / n), n)


def estimate_count(success_count: IntArray, n: IntArray) -> RowStatistic:
    """Return `success_count` with its binomial SE."""
    mcse = estimate_proportion(success_count, n).mcse * n
    return RowStatistic(np.where(n > 0, success_count, np.nan), mcse, n)


def mask_unpaired(first: FloatArray, second: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return both matrices with NaN wherever either is missing."""
    is_unpaired = np.isnan(first) != np.isnan(second)
    if not is_unpaired.any():
        return first, second
    return np.where(is_unpaired, np.nan, first), np.where(is_unpaired, np.nan, second)


def compute_correlation(first: FloatArray, second: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the correlation of each row's complete pairs, and their number."""
    first, second = mask_unpaired(first, second)
    x, y, difference = map(compute_mean, (first, second, first - second))
    covariance = (x.variance + y.variance - difference.variance) / 2
    return np.clip(covariance / np.sqrt(x.variance * y.variance), -1, 1), difference.n


@dataclass(frozen=True)
class OrderStatistics:
    """Sorted rows, of which the first `n` entries are not NaN."""

    values: FloatArray
    n: IntArray

    def compute_quantile(self, probability: float) -> FloatArray:
        index = probability * np.maximum(self.n - 1, 0)
        rows = np.arange(len(index))
        low, high = (self.values[rows, bound(index).astype(int)] for bound in (np.floor, np.ceil))
        return np.asarray(low + (high - low) * (index % 1))

    def compute_median(self) -> RowStatistic:
        """Return the median, with the SD of its bootstrap distribution as its SE.

        No resampling is needed: a resample's median is the order statistic at a
        Beta((n+1)/2, (n+1)/2) quantile (Maritz and Jarrett 1978).
        """
        median = self.compute_quantile(0.5)
        mcse = np.full(len(median), np.nan)
        for n in np.unique(self.n[self.n > 1]):
            rows = self.n == n
            half_width = min(int(6 * n**0.5), n // 2)  # 12 SDs of that quantile
            ranks = np.arange(n // 2 - half_width, (n + 1) // 2 + half_width)
            weights = (4 * (ranks + 0.5) * (n - ranks - 0.5) / n**2) ** ((n - 1) / 2)
            weights /= weights.sum()
            offsets = self.values[rows, ranks[0] : ranks[-1] + 1] - median[rows, None]
            mcse[rows] = np.sqrt((offsets - (offsets @ weights)[:, None]) ** 2 @ weights)
        return RowStatistic(median, mcse, self.n)


def sort_rows(values: FloatArray) -> OrderStatistics:
    return OrderStatistics(np.sort(values, axis=1), _count_true(values == values))
