"""Unconstrained coordinates in which every parameter of a joint model is identified.

The signs of the Cholesky factor's columns are arbitrary in theta, so a posterior has a mode for
each. A position has one coordinate for each of the specification's `keys`: a coefficient itself,
the logarithm of a positive parameter, the logit of a proportion, or the inverse tanh of a partial
correlation.
"""

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.models.joint import JointSpecification

_MAX_INITIAL_CORRELATION = 0.99
_MIN_INITIAL_PROPORTION = 0.05


class PosteriorCoordinates:
    """The maps from positions, on the last axis of an array, to theta and to reported values."""

    def __init__(self, specification: JointSpecification) -> None:
        self.specification = specification
        self._effects = specification.markers.random_effects
        self._cholesky_slice = specification.markers.cholesky_slice
        blocks = np.array([key.block for key in specification.keys])
        serial_slices = specification.markers.serial_slices.values()
        self.proportion_indices = np.array([block.start for block in serial_slices], np.int64)
        is_positive = np.isin(blocks, ("sigma", "errors", "sd"))
        is_positive[self.proportion_indices] = False
        self.positive_indices = np.flatnonzero(is_positive)
        self.correlation_indices = np.flatnonzero(blocks == "corr")
        self.sd_indices = self._cholesky_slice.start + np.arange(len(self._effects))
        # Reported correlations run down the columns of the factor.
        entries = sorted(zip(*self._effects.entry_indices[::-1], strict=True))
        pairs = np.array([x for x in entries if x[0] != x[1]], np.int64).reshape(-1, 2)
        self.correlation_columns, self._correlation_rows = pairs.T

    def to_theta(self, positions: FloatArray) -> FloatArray:
        theta = positions.copy()
        # A proportion is the squared sine of its angle in theta.
        odds = np.exp(positions[..., self.proportion_indices])
        theta[..., self.proportion_indices] = np.atan(np.sqrt(odds))
        sds = np.exp(positions[..., self.sd_indices, None])
        cholesky = sds * self._build_correlation_factor(positions)
        theta[..., self._cholesky_slice] = cholesky[..., *self._effects.entry_indices]
        if self.specification.frailty_indices:
            sd, *associations = self.specification.frailty_indices
            theta[..., sd] = np.exp(positions[..., sd])
            theta[..., associations] *= theta[..., sd, None]
        return theta

    def to_bounded(self, positions: FloatArray) -> FloatArray:
        """Return the reported values, except that the correlations' coordinates are unchanged."""
        values = positions.copy()
        values[..., self.positive_indices] = np.exp(positions[..., self.positive_indices])
        inverse_odds = np.exp(-positions[..., self.proportion_indices])
        values[..., self.proportion_indices] = 1 / (1 + inverse_odds)
        return values

    def to_reported(self, positions: FloatArray) -> FloatArray:
        values = self.to_bounded(positions)
        factor = self._build_correlation_factor(positions)
        values[..., self.correlation_indices] = np.vecdot(
            factor[..., self._correlation_rows, :], factor[..., self.correlation_columns, :]
        )
        return values

    def to_identified_theta(self, values: FloatArray) -> FloatArray:
        """Return the theta of these reported `values` that has the signs of `to_theta`."""
        theta = self.specification.from_reported(values)
        entries = theta[self._cholesky_slice]
        _, columns = self._effects.entry_indices
        entries *= np.copysign(1.0, entries[self._effects.diagonal_indices])[columns]
        return theta

    def find_nearby_position(self, theta: FloatArray, min_values: FloatArray) -> FloatArray:
        """Return an interior position near `theta`. `min_values` bounds the positive values."""
        position, _ = self.specification.to_reported(theta)
        positive = self.positive_indices
        for index in self.specification.frailty_indices[1:]:  # keep its product with the SD
            sd = self.specification.frailty_indices[0]
            position[index] *= min(1.0, position[sd] / min_values[sd])
        position[positive] = np.log(np.maximum(position[positive], min_values[positive]))
        proportions = position[self.proportion_indices].clip(
            _MIN_INITIAL_PROPORTION, 1 - _MIN_INITIAL_PROPORTION
        )
        position[self.proportion_indices] = np.log(proportions / (1 - proportions))
        cholesky = self._effects.to_cholesky(theta[self._cholesky_slice])
        cholesky *= np.copysign(1.0, cholesky.diagonal())
        remaining_norms = np.sqrt(np.cumsum(cholesky[:, ::-1] ** 2, axis=1))[:, ::-1]
        partial = cholesky / np.where(remaining_norms > 0, remaining_norms, 1.0)
        position[self.correlation_indices] = np.atanh(
            partial[self._correlation_rows, self.correlation_columns].clip(
                -_MAX_INITIAL_CORRELATION, _MAX_INITIAL_CORRELATION
            )
        )
        return position

    def _build_correlation_factor(self, positions: FloatArray) -> FloatArray:
        """Return the Cholesky factor of the correlation matrix, whose rows have unit length."""
        size = len(self._effects)
        factor = np.zeros((*positions.shape[:-1], size, size)) + np.eye(size)
        partial = np.tanh(positions[..., self.correlation_indices])
        factor[..., self._correlation_rows, self.correlation_columns] = partial
        factor[..., 1:] *= np.sqrt(np.cumprod(1 - factor[..., :-1] ** 2, axis=-1))
        return factor
