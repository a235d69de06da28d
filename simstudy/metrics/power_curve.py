"""Power as a function of the sample size, fitted to simulated rejections.

A Wald statistic's mean grows as the square root of n, so power is close to Phi(a + b sqrt(n)).
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from simstudy.core.arrays import FloatArray
from simstudy.core.inference import Z_95

_SCORING_STEP_COUNT = 25


@dataclass(frozen=True, eq=False)
class PowerCurve:
    """The probit model's `coefficients` (a, b), with their Monte Carlo `covariance`."""

    coefficients: FloatArray
    covariance: FloatArray

    @classmethod
    def from_counts(cls, sizes: FloatArray, rejections: FloatArray, trials: FloatArray) -> Self:
        """Fit by Fisher scoring. Counts of 0 or `trials` are moved by 0.5, so a maximum exists."""
        design = np.column_stack([np.ones(len(sizes)), np.sqrt(sizes)])
        proportion = np.clip(rejections, 0.5, trials - 0.5) / trials
        coefficients = np.linalg.lstsq(design, ndtri(proportion))[0]
        for _ in range(_SCORING_STEP_COUNT):
            probit = design @ coefficients
            log_density = -(probit**2 + math.log(2 * math.pi)) / 2
            ratio = trials * np.exp(log_density - log_ndtr(probit) - log_ndtr(-probit))
            covariance = np.linalg.inv(design.T * (ratio * np.exp(log_density)) @ design)
            coefficients += covariance @ design.T @ (ratio * (proportion - ndtr(probit)))
        return cls(coefficients, covariance)

    def compute_power(self, sizes: FloatArray) -> FloatArray:
        return np.asarray(ndtr(self.coefficients[0] + self.coefficients[1] * np.sqrt(sizes)))

    def solve_size(self, power: float) -> tuple[float, float, float] | None:
        """Return the size with `power` and Fieller's 95% limits; None if they are unbounded.

        They are unbounded unless power increases significantly with the size.
        """
        intercept, slope = self.coefficients
        offset = intercept - ndtri(power)
        margin = Z_95**2 * self.covariance
        if slope <= math.sqrt(margin[1, 1]):
            return None
        # The roots in sqrt(n) of (offset + slope sqrt(n))^2 = Z^2 var(offset + slope sqrt(n)).
        limits = np.roots(
            [slope**2 - margin[1, 1], 2 * (offset * slope - margin[0, 1]), offset**2 - margin[0, 0]]
        )
        size, lower, upper = np.maximum([-offset / slope, *np.sort(limits.real)], 0) ** 2
        return float(size), float(lower), float(upper)
