"""The log posterior density of a joint model, with the random effects integrated out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.estimators.bayes.coordinates import PosteriorCoordinates
from simstudy.estimators.bayes.priors import JointPrior
from simstudy.estimators.bayes.quadrature import CorrectedLikelihood
from simstudy.likelihood.joint import JointLikelihood
from simstudy.likelihood.kernel import GRADIENT, VALUE
from simstudy.numerics.newton import NewtonState

_RELATIVE_STEP = 1e-4


@dataclass(frozen=True)
class JointPosterior:
    """The likelihood times the prior, as a density over `coordinates`.

    The likelihood has analytic derivatives. The prior and the map to theta are cheap and take
    many positions at once, so they are differentiated by central differences.
    """

    likelihood: JointLikelihood | CorrectedLikelihood
    prior: JointPrior
    coordinates: PosteriorCoordinates

    def compute_log_densities(self, positions: FloatArray) -> FloatArray:
        """Return the log density of each row, which is minus infinity where it overflows."""
        thetas = self.coordinates.to_theta(positions)
        values = self.prior.compute_log_density(positions)
        values += [self.likelihood.evaluate(theta, VALUE).value for theta in thetas]
        return np.where(np.isfinite(values), values, -np.inf)

    def compute_gradient(self, position: FloatArray) -> tuple[FloatArray, float]:
        """Return the gradient of the log density, and its value."""
        positions = position + self._offsets
        thetas = self.coordinates.to_theta(positions)
        state = self.likelihood.evaluate(thetas[-1], GRADIENT)
        log_priors = self.prior.compute_log_density(positions)
        gradient = self._difference(log_priors + (thetas - thetas[-1]) @ state.gradient)
        return gradient, state.value + log_priors[-1]

    def evaluate(self, position: FloatArray) -> NewtonState:
        """Return the log density with its gradient and Hessian."""
        theta = self.coordinates.to_theta(position)
        state = self.likelihood.evaluate(theta)

        def compute_linearised_density(positions: FloatArray) -> FloatArray:
            changes = (self.coordinates.to_theta(positions) - theta) @ state.gradient
            return self.prior.compute_log_density(positions) + changes

        gradients = np.array(
            [self._differentiate(compute_linearised_density, position + x) for x in self._offsets]
        )
        jacobian = self._differentiate(self.coordinates.to_theta, position)
        hessian = self._difference(gradients) + jacobian @ state.hessian @ jacobian.T
        value = state.value + float(self.prior.compute_log_density(position))
        return NewtonState(position, value, gradients[-1], (hessian + hessian.T) / 2)

    @cached_property
    def _steps(self) -> FloatArray:
        units = self.prior.units.copy()
        units[self.coordinates.positive_indices] = 1.0
        return _RELATIVE_STEP * units

    @cached_property
    def _offsets(self) -> FloatArray:
        """A step up in each coordinate, a step down in each, and then no step."""
        return np.vstack([np.diag(self._steps), -np.diag(self._steps), 0 * self._steps])

    def _difference(self, values: FloatArray) -> FloatArray:
        """Return the derivatives, on the first axis, of a function with `values` at `_offsets`."""
        size = len(self._steps)
        return ((values[:size] - values[size:-1]).T / (2 * self._steps)).T

    def _differentiate(
        self, function: Callable[[FloatArray], FloatArray], position: FloatArray
    ) -> FloatArray:
        return self._difference(function(position + self._offsets))
