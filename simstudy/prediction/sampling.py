"""Importance samples of the parameters and of each patient's random effects."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy import special
lazy from scipy.stats import qmc

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.progress import report_progress
from simstudy.likelihood.posterior import Posterior, iterate_batches
from simstudy.models.joint import JointModel
from simstudy.numerics.jit import compile_kernel
from simstudy.numerics.linalg import compute_square_root
from simstudy.numerics.simd import unpack_blocks
from simstudy.prediction.future import format_patients

_PROPOSAL_DF = 6
"""Tails that are heavier than any posterior's bound the weights, and sample the limits densely."""
_SAMPLE_SIZES = (0, 4096, 65_536)
"""The numbers of points that a patient is tried with, if they exceed that of the draws."""
_MIN_EFFICIENCY, _SUFFICIENT_SIZE = 1 / 3, 512
_MAX_ERROR_PARAMETER_SE = 1.0
"""A log shape with a larger SE is near a boundary, where its normal approximation is invalid."""
_HALF_SOBOL_SPACING = 2.0**-31


class Proposals(NamedTuple):
    """Quasi-random numbers by (theta, point)."""

    points: FloatArray
    """The argument of `Posterior.draw_points`."""
    error_probabilities: FloatArray
    """Uniform numbers, for measurement errors."""


class ParameterDraws:
    """Draws of theta, and the proposals of the random effects under each.

    They come from one Sobol sequence, whose quantiles vary less than those of independent draws.
    Every patient gets the same ones, so that no prediction depends on the other patients. With a
    `count` of 0, the only theta is the model's.
    """

    def __init__(self, model: JointModel, count: int, seed: int) -> None:
        self.count = count
        self._model = model
        self._seed = seed
        self._effect_count = len(model.cholesky)
        self._width = self._effect_count + 2  # then a radius and a measurement error
        self._stride = 2 ** max(count - 1, 0).bit_length()
        self._uniform = np.empty((0, self._width + len(model.theta)))

    @cached_property
    def _engine(self) -> qmc.Sobol:
        return qmc.Sobol(self._uniform.shape[1], rng=self._seed)

    def _generate_uniform(self, point_count: int) -> FloatArray:
        """Return the first points of the sequence, strictly between 0 and 1."""
        if point_count > len(self._uniform):
            further = self._engine.random(2 ** (point_count - 1).bit_length() - len(self._uniform))
            self._uniform = np.vstack([self._uniform, further + _HALF_SOBOL_SPACING])
        return self._uniform[:point_count]

    @cached_property
    def thetas(self) -> FloatArray:
        if not self.count:
            return self._model.theta[None]
        return _draw_thetas(self._model, self._generate_uniform(self.count)[:, self._width :])

    def build_proposals(self, min_count: int) -> Proposals:
        """Return multivariate t proposals: at least one for each theta, and `min_count` in all."""
        point_count = max(1, math.ceil(min_count / self._stride))
        # Each run of `_stride` points is a digital shift of the first, so it suits the same thetas.
        runs = self._generate_uniform(point_count * self._stride)[:, : self._width]
        uniform = runs.reshape(point_count, self._stride, -1)[:, : len(self.thetas)].swapaxes(0, 1)
        chi_square = special.chdtri(_PROPOSAL_DF, uniform[..., -2:-1])
        coordinates = special.ndtri(uniform[..., :-2]) * np.sqrt(_PROPOSAL_DF / chi_square)
        squared_radius = (coordinates**2).sum(axis=-1, keepdims=True)
        weights = (1 + squared_radius / _PROPOSAL_DF) ** ((_PROPOSAL_DF + self._effect_count) / 2)
        points = np.ascontiguousarray(np.concatenate([weights, coordinates], axis=-1))
        return Proposals(points, uniform[..., -1])


def _draw_thetas(model: JointModel, uniform: FloatArray) -> FloatArray:
    """Return a posterior draw, or else an asymptotic normal one, for each row of `uniform`."""
    markers = model.specification.markers
    if model.posterior_draws is not None:
        thetas = model.posterior_draws[np.arange(len(uniform)) % len(model.posterior_draws)]
    else:
        se = np.sqrt(model.covariance.diagonal())
        scale = np.where(se > 0, se, 1.0)
        correlation_root = compute_square_root(model.covariance / scale / scale[:, None])
        for index in markers.shape_indices.values():
            se[index] = min(se[index], _MAX_ERROR_PARAMETER_SE)
        thetas = model.theta + special.ndtri(uniform) @ (correlation_root * se)
    # The sign of a Cholesky column is arbitrary, and must not change what a seed gives.
    entries = thetas[:, markers.cholesky_slice]
    rows, columns = markers.random_effects.entry_indices
    entries *= np.copysign(1.0, entries[:, rows == columns])[:, columns]
    return thetas


class Sample(NamedTuple):
    """The importance sample of some patients."""

    indices: IntArray
    posterior: Posterior
    proposals: Proposals
    points: FloatArray
    weights: FloatArray
    """(patient, theta x point). A patient's weights sum to 1."""


def iterate_samples(
    model: JointModel,
    cohort: Cohort,
    levels: IntArray,
    draws: ParameterDraws,
    values_per_point: int,
    min_size: int = 0,
) -> Iterator[Sample]:
    """Yield a sample for each patient whose index in `RULES`, in `levels`, is not negative.

    A patient whose effective sample size is too small is yielded again, with more points.
    `values_per_point` is the number of results that the caller computes, which limits a batch.

    Raises
    ------
    InputError
        If the largest sample of a patient is too small.
    """
    levels = levels.copy()
    required_size = _MIN_EFFICIENCY * min(max(draws.count, min_size), _SUFFICIENT_SIZE)
    for size in sorted({max(size, min_size) for size in _SAMPLE_SIZES}):
        proposals = draws.build_proposals(size)
        value_count = proposals.error_probabilities.size * values_per_point
        for indices, rule in iterate_batches(model, levels, value_count):
            report_progress(f"Intervals: patient {indices[0] + 1:,} of {len(cohort):,}")
            posterior = Posterior(model, cohort.select_patients(indices), rule)
            points = posterior.draw_points(draws.thetas, proposals.points)
            weights = unpack_blocks(points[:, :, :, 0].swapaxes(0, 1), len(indices))
            weights = weights.reshape(len(indices), -1)
            weights = np.ascontiguousarray(weights / weights.sum(axis=1, keepdims=True))
            effective_size = 1 / np.vecdot(weights, weights)
            levels[indices[effective_size >= required_size]] = -1
            yield Sample(indices, posterior, proposals, points, weights)
        if (levels < 0).all():
            return
    raise InputError(
        f"Importance sampling failed for {format_patients(cohort, levels >= 0)}: the effective "
        f"sample size is below {required_size:.0f}. Check that their times, measurements and "
        "covariates are in the units of the fit."
    )


def compute_weighted_quantiles(
    values: FloatArray, weights: FloatArray, probabilities: FloatArray
) -> FloatArray:
    """Return the quantiles of `values` (patient, ..., point) on a new last axis, by Hazen's rule.

    `weights` is that of `Sample`, and `probabilities` must be increasing.
    """
    series = np.ascontiguousarray(values).reshape(len(values), -1, values.shape[-1])
    quantiles = np.empty((*series.shape[:2], len(probabilities)))
    _fill_quantiles(series, series.argsort(), weights, probabilities, quantiles)
    return quantiles.reshape(*values.shape[:-1], -1)


@compile_kernel
def _fill_quantiles(
    values: FloatArray,
    orders: IntArray,
    weights: FloatArray,
    probabilities: FloatArray,
    quantiles: FloatArray,
) -> None:
    """Interpolate between values, each at the midpoint of its step in the cumulative weight."""
    last = values.shape[2] - 1
    for patient in range(len(values)):
        weight = weights[patient]
        for series in range(values.shape[1]):
            order, value = orders[patient, series], values[patient, series]
            rank = 0
            lower = upper = weight[order[0]] / 2
            for index in range(len(probabilities)):
                while upper < probabilities[index] and rank < last:
                    rank += 1
                    lower = upper
                    upper += (weight[order[rank - 1]] + weight[order[rank]]) / 2
                quantile = value[order[rank]]
                if rank > 0 and upper > probabilities[index]:
                    fraction = (upper - probabilities[index]) / (upper - lower)
                    quantile -= fraction * (quantile - value[order[rank - 1]])
                quantiles[patient, series, index] = quantile
