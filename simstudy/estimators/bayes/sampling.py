"""Sampling a posterior that is nearly normal: by importance sampling, or else by NUTS."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
lazy import mici
lazy from arviz_stats.base.array import array_stats

from simstudy.core.arrays import FloatArray
from simstudy.estimators.bayes.posterior import JointPosterior

_REFINEMENT_COUNT = 2
_SIGMA_POINT_DISTANCE = math.sqrt(3)  # the node of the three-point Gauss-Hermite rule
_ADAPTED_PROPOSAL_DF = 5
_EXTRA_PROPOSAL_DF = 8  # beyond the dimension, so that heavier tails cost a constant efficiency
_MIN_LOG_RATIO = -500.0  # such a draw has no weight, and the smoothing needs finite values
_MAX_PARETO_K = 0.7
_MIN_EFFECTIVE_DRAWS = 400
_CHAIN_COUNT = 4
_WARM_UP_COUNT = 200
_TARGET_ACCEPTANCE = 0.8
_MAX_TREE_DEPTH = 6
_MAX_RHAT = 1.01
_MAX_DIVERGENT_PROPORTION = 0.005


class NormalApproximation(NamedTuple):
    """A normal distribution with the covariance ``root @ root.T``."""

    mean: FloatArray
    root: FloatArray

    def transform(self, standardised: FloatArray) -> FloatArray:
        """Map standard normal coordinates, on the last axis, to positions."""
        return self.mean + standardised @ self.root.T


class PosteriorSample(NamedTuple):
    """Weighted draws, and the verdict of their diagnostics."""

    positions: FloatArray
    """With the shape (draws, parameters). Each chain's draws are consecutive."""
    weights: FloatArray
    """They sum to 1."""
    diagnostics: Mapping[str, float]
    note: str
    """The diagnostics and their limits, as a sentence."""
    reason: str
    """The failure reason, or "" if the draws are reliable."""
    chain_count: int = 1

    def resample(self, rng: np.random.Generator) -> FloatArray:
        """Return as many equally weighted positions, in random order, by systematic resampling."""
        count = len(self.weights)
        indices = np.searchsorted(np.cumsum(self.weights), (np.arange(count) + 0.5) / count)
        return self.positions.take(rng.permutation(indices), axis=0)


def refine_approximation(
    posterior: JointPosterior, approximation: NormalApproximation
) -> NormalApproximation:
    """Move a Laplace approximation from the mode of a skewed posterior towards its mean.

    Each Newton step averages the gradient and the curvature over the current approximation, at two
    points on each of its axes. Its fixed point is the Gaussian variational approximation.
    """
    for _ in range(_REFINEMENT_COUNT):
        axes = _SIGMA_POINT_DISTANCE * np.eye(len(approximation.mean))
        points = approximation.transform(np.vstack([axes, -axes, np.zeros(len(axes))]))
        gradients = (
            np.array([posterior.compute_gradient(x)[0] for x in points]) @ approximation.root
        )
        if not np.isfinite(gradients).all():
            break
        upper, lower, central = np.split(gradients, [len(axes), -1])
        skew = (upper + lower - 2 * central).sum(axis=0) / (2 * _SIGMA_POINT_DISTANCE**2)
        curvature = (lower - upper) / (2 * _SIGMA_POINT_DISTANCE)
        eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
        # The limits keep one step within the region that the points cover.
        covariance = (eigenvectors / eigenvalues.clip(0.5, 2.0)) @ eigenvectors.T
        step = (covariance @ (central[0] + skew)).clip(-1.0, 1.0)
        root = approximation.root @ np.linalg.cholesky(covariance)
        approximation = NormalApproximation(approximation.transform(step), root)
    return approximation


def sample_by_importance(
    posterior: JointPosterior,
    approximation: NormalApproximation,
    draw_count: int,
    rng: np.random.Generator,
) -> PosteriorSample:
    """Sample around `approximation`; if that is unreliable, adapt the proposal and sample again."""
    size = len(approximation.mean)
    sample = _draw_and_weight(posterior, approximation, size + _EXTRA_PROPOSAL_DF, draw_count, rng)
    if not sample.reason:
        return sample
    # Few effective draws give noisy moments, so `approximation` counts as one for each parameter.
    proportion = sample.diagnostics["ess"] / (sample.diagnostics["ess"] + size)
    standardised = np.linalg.solve(approximation.root, (sample.positions - approximation.mean).T)
    mean = approximation.transform(proportion * standardised @ sample.weights)
    covariance = proportion * np.cov(standardised, aweights=sample.weights, ddof=0)
    root = approximation.root @ np.linalg.cholesky(covariance + (1 - proportion) * np.eye(size))
    adapted = NormalApproximation(mean, root)
    return _draw_and_weight(posterior, adapted, _ADAPTED_PROPOSAL_DF, draw_count, rng)


def _draw_and_weight(
    posterior: JointPosterior,
    approximation: NormalApproximation,
    df: int,
    draw_count: int,
    rng: np.random.Generator,
) -> PosteriorSample:
    """Draw from a multivariate t distribution, and Pareto-smooth the importance ratios."""
    size = len(approximation.mean)
    standardised = rng.standard_normal((draw_count, size))
    standardised /= np.sqrt(rng.chisquare(df, (draw_count, 1)) / df)
    positions = approximation.transform(standardised)
    log_proposal = -(df + size) / 2 * np.log1p(np.vecdot(standardised, standardised) / df)
    log_ratios = posterior.compute_log_densities(positions) - log_proposal
    log_ratios = np.maximum(log_ratios - log_ratios.max(), _MIN_LOG_RATIO)
    # psislw negates its argument, as it is written for leave-one-out log-likelihoods.
    log_weights, pareto_k = array_stats.psislw(-log_ratios)  # type: ignore[no-untyped-call]
    weights = np.exp(log_weights)
    effective_count = float(1 / (weights @ weights))
    max_pareto_k = min(_MAX_PARETO_K, 1 - 1 / math.log10(draw_count))
    note = (
        f"Importance sampling: Pareto k is {pareto_k:.2f} (limit {max_pareto_k:.2f}), and "
        f"{draw_count:,} draws have an effective sample size of {effective_count:,.0f} (minimum "
        f"{_MIN_EFFECTIVE_DRAWS})."
    )
    reason = ""
    if not pareto_k <= max_pareto_k:
        reason = "Pareto k too high"
    elif effective_count < _MIN_EFFECTIVE_DRAWS:
        reason = "too few effective draws"
    diagnostics = {"pareto_k": float(pareto_k), "ess": effective_count}
    return PosteriorSample(positions, weights, diagnostics, note, reason)


def sample_by_nuts(
    posterior: JointPosterior,
    approximation: NormalApproximation,
    draw_count: int,
    rng: np.random.Generator,
) -> PosteriorSample:
    """Run the no-U-turn sampler in the standardised coordinates of `approximation`."""

    def compute_gradient(standardised: FloatArray) -> tuple[FloatArray, float]:
        gradient, value = posterior.compute_gradient(approximation.transform(standardised))
        if not np.isfinite(value + gradient.sum()):
            return np.zeros(len(gradient)), math.inf
        return -gradient @ approximation.root, -value

    _, traces, statistics = mici.sample_hmc_chains(
        _WARM_UP_COUNT,
        math.ceil(draw_count / _CHAIN_COUNT),
        list(rng.standard_normal((_CHAIN_COUNT, len(approximation.mean)))),
        lambda standardised: compute_gradient(standardised)[1],
        grad_neg_log_dens=compute_gradient,
        seed=rng,
        sampler_kwargs={"max_tree_depth": _MAX_TREE_DEPTH},
        adapters=[mici.adapters.DualAveragingStepSizeAdapter(_TARGET_ACCEPTANCE)],
        display_progress=False,
    )
    chains = approximation.transform(np.array(traces["pos"]))
    if np.isnan(chains).any():  # mici catches an interrupt, and returns incomplete chains
        raise KeyboardInterrupt
    values = np.moveaxis(posterior.coordinates.to_reported(chains), -1, 0)
    rhat = float(array_stats.rhat(values).max())  # type: ignore[no-untyped-call]
    bulk_counts = array_stats.ess(values, method="bulk")  # type: ignore[no-untyped-call]
    tail_counts = array_stats.ess(values, method="tail", prob=(0.025, 0.975))  # type: ignore[no-untyped-call]
    effective_count = float(np.minimum(bulk_counts, tail_counts).min())
    positions = chains.reshape(-1, chains.shape[-1])
    divergence_count = int(np.sum(statistics["diverging"]))
    max_divergence_count = int(_MAX_DIVERGENT_PROPORTION * len(positions))
    note = (
        f"NUTS: R-hat is at most {rhat:.3f} (limit {_MAX_RHAT}), {len(positions):,} draws have an "
        f"effective sample size of at least {effective_count:,.0f} (minimum "
        f"{_MIN_EFFECTIVE_DRAWS}), and {divergence_count} diverged (limit {max_divergence_count})."
    )
    reason = ""
    if divergence_count > max_divergence_count:
        reason = "divergent transitions"
    elif not rhat <= _MAX_RHAT:
        reason = "R-hat too high"
    elif not effective_count >= _MIN_EFFECTIVE_DRAWS:
        reason = "too few effective draws"
    diagnostics = {"rhat": rhat, "ess": effective_count, "divergences": divergence_count}
    weights = np.full(len(positions), 1 / len(positions))
    return PosteriorSample(positions, weights, diagnostics, note, reason, _CHAIN_COUNT)
