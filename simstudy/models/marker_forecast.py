"""The predictive distribution of a marker under a published or fitted mixed model."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import ndtr

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.inference import compute_critical_value

Target = Literal["measurement", "latent"]
"""The predicted quantity: a future measurement, or the latent value without measurement error."""


@dataclass(frozen=True)
class MarkerForecast:
    """Normal distributions, one for each element of the arrays."""

    mean: FloatArray
    latent_variance: FloatArray
    error_variance: float | FloatArray

    @classmethod
    def from_posterior(
        cls,
        fixed_mean: FloatArray,
        random_design: FloatArray,
        posterior_moments: tuple[FloatArray, FloatArray],
        patient_index: IntArray,
        sigma: float,
    ) -> Self:
        """Add the random effects, whose posterior mean and covariance are `posterior_moments`.

        `random_design` has the random effects on its last axis. Its other axes broadcast with
        `patient_index` and `fixed_mean`.
        """
        mean, covariance = (moment[patient_index] for moment in posterior_moments)
        random_mean = np.einsum("...j,...j", random_design, mean)
        variance = np.einsum("...j,...jk,...k", random_design, covariance, random_design)
        return cls(fixed_mean + random_mean, np.maximum(variance, 0.0), sigma**2)

    def compute_sd(self, target: Target) -> FloatArray:
        return np.sqrt(self.latent_variance + self.error_variance * (target == "measurement"))

    def compute_probability_below(self, threshold: FloatArray, target: Target) -> FloatArray:
        """Return the probability that `target` is below `threshold`."""
        return np.asarray(ndtr((threshold - self.mean) / self.compute_sd(target)))

    def to_columns(self, level: float = 0.95) -> dict[str, FloatArray]:
        """Return the mean and both prediction intervals, under their result column names."""
        critical_value = compute_critical_value(level)
        half_width = critical_value * self.compute_sd("measurement")
        latent_half_width = critical_value * self.compute_sd("latent")
        return {
            "mean": self.mean,
            "lower": self.mean - half_width,
            "upper": self.mean + half_width,
            "latent_lower": self.mean - latent_half_width,
            "latent_upper": self.mean + latent_half_width,
        }
