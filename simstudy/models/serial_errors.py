"""Errors that are exponentially correlated in time plus independent.

Two errors of one patient at a time lag d have the covariance ``sigma^2 serial exp(-d / range)``,
and each has the variance sigma^2.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.inference import Z_95
from simstudy.core.parameters import ParameterKey

# An angle this many SEs from a boundary gains under 0.001 in log-likelihood over the boundary.
_BOUNDARY_DISTANCE = 0.05
_MAX_LOG_RANGE_SE = 3.0  # above it, the limits of the range are over 100,000 times apart
_NO_SERIAL_NOTE = (
    "The serial variance is on its boundary of 0, so the errors are independent and their range "
    "is arbitrary. Those two have no SE; the other SEs hold."
)
_NO_INDEPENDENT_NOTE = (
    "The serial proportion of the error variance is on its boundary of 1. It has no SE; the other "
    "SEs hold."
)
_NO_RANGE_NOTE = (
    "The data do not bound the range of the serial errors away from 0 or infinity. It has no SE, "
    "and sigma, the serial proportion and the intercept's SD may be poorly determined too."
)


class SerialInference(NamedTuple):
    """The 95% limits of (serial, range), the indices of those that have none, and the reason."""

    lower: FloatArray
    upper: FloatArray
    boundary_indices: list[int]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class SerialErrors:
    """The two unconstrained parameters. A proportion of 0 or 1 is an interior point of them."""

    angle: float
    log_range: float

    @classmethod
    def from_reported(cls, serial: float, time_range: float) -> Self:
        return cls(math.asin(math.sqrt(serial)), math.log(time_range))

    @staticmethod
    def get_keys(marker: str = "") -> tuple[ParameterKey, ...]:
        return tuple(ParameterKey("errors", term, marker=marker) for term in ("serial", "range"))

    @property
    def serial(self) -> float:
        """The proportion of the error variance that is serially correlated."""
        return math.sin(self.angle) ** 2

    @property
    def range(self) -> float:
        """The time lag at which the correlation of the serial part is 1/e."""
        return math.exp(self.log_range)

    @property
    def theta(self) -> FloatArray:
        return np.array([self.angle, self.log_range], float)

    def to_reported(self) -> tuple[FloatArray, FloatArray]:
        """Return (serial, range), and their Jacobian in `theta`."""
        return np.array([self.serial, self.range]), np.diag([math.sin(2 * self.angle), self.range])

    def compute_inference(self, covariance: FloatArray) -> SerialInference:
        """Return Wald limits, the range's on the log scale, given the `covariance` of `theta`."""
        angle_se, log_range_se = np.sqrt(covariance.diagonal())
        angle = math.asin(abs(math.sin(self.angle)))
        boundary_indices: list[int] = []
        notes: list[str] = []
        if angle <= min(_BOUNDARY_DISTANCE * angle_se, math.pi / 4):
            boundary_indices += [0, 1]
            notes.append(_NO_SERIAL_NOTE)
        else:
            if math.pi / 2 - angle <= _BOUNDARY_DISTANCE * angle_se:
                boundary_indices.append(0)
                notes.append(_NO_INDEPENDENT_NOTE)
            if log_range_se > _MAX_LOG_RANGE_SE:
                boundary_indices.append(1)
                notes.append(_NO_RANGE_NOTE)
        quantiles = np.array([-Z_95, Z_95])
        serial_limits = np.clip(self.serial + quantiles * math.sin(2 * angle) * angle_se, 0, 1)
        range_limits = np.exp(self.log_range + quantiles * min(log_range_se, _MAX_LOG_RANGE_SE))
        limits = np.column_stack([serial_limits, range_limits])
        limits[:, boundary_indices] = np.nan
        return SerialInference(limits[0], limits[1], boundary_indices, tuple(notes))
