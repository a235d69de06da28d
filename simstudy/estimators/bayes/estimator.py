"""The joint model, fitted by sampling its posterior."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list
from simstudy.core.fit import Fit
from simstudy.core.options import flatten_dotted_keys
from simstudy.estimators.bayes.coordinates import PosteriorCoordinates
from simstudy.estimators.bayes.distributions import PriorDistribution
from simstudy.estimators.bayes.posterior import JointPosterior
from simstudy.estimators.bayes.priors import JointPrior, is_unit_free
from simstudy.estimators.bayes.quadrature import CorrectedLikelihood, iterate_likelihoods
from simstudy.estimators.bayes.sampling import (
    NormalApproximation,
    PosteriorSample,
    refine_approximation,
    sample_by_importance,
    sample_by_nuts,
)
from simstudy.estimators.joint.estimator import Joint, iterate_notes
from simstudy.estimators.joint.optimizer import JointMaximum
from simstudy.models.joint import JointModel
from simstudy.numerics.newton import maximize

_MIN_INITIAL_SCALE = 0.01  # of a positive parameter's unit, for an estimate on the boundary
_MODE_TOLERANCE = 0.1  # in SDs; the mode only centres the proposal
_MODE_VALUE_ERROR = 0.05
_DIFFERENCE_STEP = 0.02  # in SDs
_CHECK_DRAW_COUNT, _RECHECK_DRAW_COUNT = 16, 200
# Relative errors of the likelihood: the median that chooses a rule, and the limit of the mean.
_TARGET_QUADRATURE_ERROR, _MAX_QUADRATURE_ERROR = 0.015, 0.03
# A rule's gradient differs from the slope of its value by its error, which shortens NUTS's steps.
_MAX_ERROR_BEFORE_NUTS = 0.01


@dataclass(frozen=True, eq=False)
class BayesianJointModel(JointModel):
    """A joint model at the posterior means of its parameters, with the posterior `covariance`."""

    posterior: Mapping[str, FloatArray] = field(default_factory=dict)
    """Each parameter's equally weighted draws, with the shape (chains, draws) that ArviZ takes."""
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    """`pareto_k` or else `rhat` and `divergences`; `ess`; and `quadrature_error`."""
    priors: Mapping[str, str] = field(default_factory=dict)
    """Each parameter's marginal prior."""


class JointBayes(Joint):
    """The posterior of any joint model, with the random effects integrated out.

    A fit's estimates are posterior means, its SEs are posterior SDs, and its limits are those of
    equal-tailed 95% credible intervals.

    References
    ----------
    Vehtari, Simpson, Gelman, Yao and Gabry (2024). Pareto smoothed importance sampling. Journal of
    Machine Learning Research 25(72).

    Hoffman and Gelman (2014). The no-U-turn sampler. Journal of Machine Learning Research 15.
    """

    needs_rng: ClassVar[bool] = True

    priors: dict[str, str] = Field(default_factory=dict)
    """Priors by parameter name, such as ``{"assoc.value": "normal(0, 0.05)"}``."""
    draws: int = Field(4000, ge=500, le=1_000_000)
    """The number of posterior draws, of which NUTS takes a quarter in each of four chains."""
    sampler: Literal["auto", "importance", "nuts"] = "auto"
    """With "auto", NUTS runs only if importance sampling is unreliable."""

    @field_validator("priors", mode="before")
    @classmethod
    def _flatten_priors(cls, given: Any) -> Any:
        return flatten_dotted_keys(given)

    @field_validator("priors")
    @classmethod
    def _validate_priors(cls, given: dict[str, str]) -> dict[str, str]:
        for text in given.values():
            PriorDistribution.parse(text)
        return given

    @model_validator(mode="after")
    def _refuse_frequentist_options(self) -> Self:
        if given := [name for name in ("robust", "cluster", "profile") if getattr(self, name)]:
            raise InputError(
                f"{format_list(given)}: a posterior has no such option. Use the estimator 'joint'."
            )
        return self

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[JointModel]:
        rng = np.random.default_rng(0 if rng is None else rng)
        with np.errstate(all="ignore"):  # a density that is not finite has no weight
            maximum = self.find_maximum(cohort)
            posterior = self._build_posterior(maximum)
            sample = self._sample_posterior(posterior, maximum, rng)
            return self._summarize_sample(sample, posterior, maximum, rng)

    def _build_posterior(self, maximum: JointMaximum) -> JointPosterior:
        data = maximum.likelihood.data
        bounded = [data.specification.keys[index] for index in maximum.bounded_indices]
        unscaled = [
            key.name
            for key in bounded
            if key.block == "assoc" and not is_unit_free(key) and key.name not in self.priors
        ]
        if unscaled:
            raise FitError(
                "infinite estimate",
                f"The likelihood has no finite maximum in {format_list(unscaled)}, so the default "
                "prior has no scale. Give one in `priors`.",
            )
        coordinates = PosteriorCoordinates(data.specification)
        given = {name: PriorDistribution.parse(text) for name, text in self.priors.items()}
        prior = JointPrior(coordinates, data, -maximum.state.hessian, given)
        return JointPosterior(maximum.likelihood, prior, coordinates)

    def _sample_posterior(
        self, posterior: JointPosterior, maximum: JointMaximum, rng: np.random.Generator
    ) -> PosteriorSample:
        """Sample under the coarsest rule that is accurate, as checked before and afterwards."""
        laplace = _approximate_at_mode(posterior, maximum.state.predicted_theta)
        to_theta = posterior.coordinates.to_theta
        standardised = rng.standard_normal((_CHECK_DRAW_COUNT // 2, len(laplace.mean)))
        thetas = to_theta(laplace.transform(np.vstack([standardised, -standardised])))
        centre = to_theta(laplace.mean)
        steps = to_theta(laplace.mean + _DIFFERENCE_STEP * laplace.root.T) - centre
        error = np.inf
        for likelihood in iterate_likelihoods(maximum, self.nodes, centre, steps):
            # The median ignores the approximation's draws that the posterior excludes.
            error = float(np.median(likelihood.measure_errors(thetas)))
            if error > _TARGET_QUADRATURE_ERROR:
                continue
            corrected = replace(posterior, likelihood=likelihood)
            approximation = refine_approximation(corrected, laplace)
            sample = sample_by_importance(corrected, approximation, self.draws, rng)
            needs_nuts = self.sampler == "nuts" or (self.sampler == "auto" and bool(sample.reason))
            limit = _MAX_ERROR_BEFORE_NUTS if needs_nuts else _MAX_QUADRATURE_ERROR
            error = _measure_mean_error(likelihood, to_theta(sample.resample(rng)), limit)
            if error > limit:
                continue
            if needs_nuts:
                sample = sample_by_nuts(corrected, approximation, self.draws, rng)
                draws = to_theta(sample.resample(rng))
                error = _measure_mean_error(likelihood, draws, _MAX_QUADRATURE_ERROR)
            if sample.reason or error <= _MAX_QUADRATURE_ERROR:
                return sample._replace(
                    diagnostics={**sample.diagnostics, "quadrature_error": error}
                )
        raise FitError(
            "quadrature did not settle",
            f"Over the posterior, the likelihoods of the finest two rules differ by {error:.1%}. "
            "Reduce `association` or `random`, or give narrower `priors`.",
        )

    def _summarize_sample(
        self,
        sample: PosteriorSample,
        posterior: JointPosterior,
        maximum: JointMaximum,
        rng: np.random.Generator,
    ) -> Fit[JointModel]:
        coordinates, weights = posterior.coordinates, sample.weights
        likelihood_fit = self._build_fit(maximum)
        thetas = coordinates.to_theta(sample.positions)
        values = coordinates.to_reported(sample.positions)
        resampled = sample.resample(rng)
        draws = values if sample.chain_count > 1 else coordinates.to_reported(resampled)
        chains = draws.T.reshape(draws.shape[1], sample.chain_count, -1)
        model = BayesianJointModel(
            coordinates.specification,
            coordinates.to_identified_theta(weights @ values),
            np.cov(thetas.T, aweights=weights),
            likelihood_fit.model.follow_up,
            likelihood_fit.model.first_entry,
            posterior_draws=coordinates.to_theta(resampled),
            posterior=dict(zip(likelihood_fit.parameters, chains, strict=True)),
            diagnostics=sample.diagnostics,
            priors=posterior.prior.describe(),
        )
        covariance = np.cov(values.T, aweights=weights)
        limits = np.quantile(values, [0.025, 0.975], 0, weights=weights, method="inverted_cdf")
        notes = [
            "Estimates are posterior means, with posterior SDs and 95% credible intervals.",
            sample.note,
            *iterate_notes(maximum._replace(bounded_indices=[]), likelihood_fit.counts["events"]),
        ]
        if sample.reason:
            notes.append("Raise `draws`, give narrower `priors`, or leave `sampler` at 'auto'.")
        return Fit(
            likelihood_fit.parameters,
            weights @ values,
            np.sqrt(covariance.diagonal()),
            limits[0],
            limits[1],
            covariance,
            keys=likelihood_fit.keys,
            estimator="joint_bayes",
            converged=not sample.reason,
            reason=sample.reason,
            notes=tuple(notes),
            counts=likelihood_fit.counts,
            model=model,
        )


def _measure_mean_error(likelihood: CorrectedLikelihood, draws: FloatArray, limit: float) -> float:
    """Return the mean error over a few `draws`, or over more if that is above `limit`."""
    error = likelihood.measure_errors(draws[:_CHECK_DRAW_COUNT]).mean()
    if error > limit:  # one draw in the tail can dominate so few
        error = likelihood.measure_errors(draws[:_RECHECK_DRAW_COUNT]).mean()
    return float(error)


def _approximate_at_mode(posterior: JointPosterior, theta: FloatArray) -> NormalApproximation:
    """Return the Laplace approximation, by Newton iteration from `theta`."""
    min_values = _MIN_INITIAL_SCALE * posterior.prior.units
    initial_state = posterior.evaluate(
        posterior.coordinates.find_nearby_position(theta, min_values)
    )
    state, converged = maximize(
        posterior.evaluate, initial_state, _MODE_TOLERANCE, value_error=_MODE_VALUE_ERROR
    )
    if not converged or state.eigendecomposition[0][0] <= 0:
        raise FitError(
            "no convergence",
            "Newton iteration did not find the mode of the posterior. Check that `priors` are in "
            "the units of the data.",
        )
    eigenvalues, eigenvectors = state.eigendecomposition
    scaled = eigenvectors / np.sqrt(eigenvalues)
    # A triangular root keeps each coordinate's skewness on few axes.
    root = np.linalg.qr(scaled.T).R.T
    return NormalApproximation(state.predicted_theta, root * np.sign(root.diagonal()))
