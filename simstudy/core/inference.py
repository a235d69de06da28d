"""Wald intervals and hazard ratios from estimates and SEs."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
lazy from scipy.special import stdtrit

from simstudy.core.errors import InputError


def compute_critical_value(level: float, cluster_count: int = 0) -> float:
    """Return the quantile of a two-sided interval: normal, or t on `cluster_count` - 1 df."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
    if cluster_count:
        return float(stdtrit(cluster_count - 1, (1 + level) / 2))
    return NormalDist().inv_cdf((1 + level) / 2)


Z_95 = compute_critical_value(0.95)


@dataclass(frozen=True)
class Interval:
    """An estimate with its SE and confidence limits."""

    estimate: float
    se: float
    lower: float
    upper: float


def compute_wald_interval(
    estimate: float, se: float, level: float = 0.95, cluster_count: int = 0
) -> Interval:
    """Return the symmetric interval with the quantile of `compute_critical_value`."""
    half_width = compute_critical_value(level, cluster_count) * se
    return Interval(estimate, se, estimate - half_width, estimate + half_width)


def compute_t_interval(estimate: float, se: float, df: float, level: float = 0.95) -> Interval:
    """Return the symmetric interval from the t distribution with `df` degrees of freedom."""
    half_width = float(stdtrit(df, NormalDist().cdf(compute_critical_value(level)))) * se
    return Interval(estimate, se, estimate - half_width, estimate + half_width)


@dataclass(frozen=True)
class HazardRatio:
    """A hazard ratio for a stated contrast, with 95% limits."""

    contrast: float
    estimate: float
    lower: float
    upper: float
    label: str = ""
    """The event, the adjustment and the quantity, where a fit supplies them."""

    def __str__(self) -> str:
        label = self.label or f"hazard ratio for a contrast of {self.contrast:+g}"
        estimate, lower, upper = (
            f"{value:#.3g}".removesuffix(".") for value in (self.estimate, self.lower, self.upper)
        )
        limits = "" if math.isnan(self.lower) else f" (95% CI {lower} to {upper})"
        return f"{label}: {estimate}{limits}"


def hazard_ratio(
    coefficient: float,
    se: float = math.nan,
    contrast: float = 10.0,
    *,
    limits: tuple[float, float] | None = None,
) -> HazardRatio:
    """Compute exp(contrast x coefficient) with its 95% interval.

    Parameters
    ----------
    coefficient, se
        The log hazard ratio per unit, and its SE.
    contrast
        The number of units.
    limits
        The coefficient's 95% limits, in place of Wald limits from `se`.

    Returns
    -------
    HazardRatio
        With NaN limits if neither `se` nor `limits` is given.
    """
    limits = limits or (coefficient - Z_95 * se, coefficient + Z_95 * se)
    with np.errstate(over="ignore"):
        estimate, *bounds = np.exp(contrast * np.array([coefficient, *limits])).tolist()
    return HazardRatio(contrast, estimate, *sorted(bounds))
