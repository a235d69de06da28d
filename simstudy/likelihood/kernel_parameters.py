"""The kernels' parameters: theta, then functions of it in which a log density is a polynomial."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.models.markers import MarkerSet


class _DerivedParameter(NamedTuple):
    row: int
    theta_index: int
    rate: float
    increments: tuple[int, ...]
    """The indices in theta of the increments that multiply it."""


class KernelParameters:
    """The map from theta to (theta, derived parameters, 1).

    A derived parameter is exp(rate x one entry of theta): a precision 1 / sigma^2, or a shape.

    Under serial errors a marker's constants depend on two parameters, a and b. The kernels then get
    their second-order Taylor series about theta: a jet of constants, and a jet of derived
    parameters that are further multiplied by 1, da, db, da^2 / 2, da db and db^2 / 2. All but the
    first are 0 at theta, and only their derivatives count.
    """

    def __init__(self, markers: MarkerSet, theta_count: int) -> None:
        self.theta_count = self.count = theta_count
        self._derived: list[_DerivedParameter] = []
        self.jet_indices: dict[int, list[int]] = {}
        """By marker: the jet of a normal marker's precision, or else of 1 under serial errors."""
        for marker, sigma in markers.sigma_indices.items():
            submodel, a = markers.submodels[marker], markers.error_slices[marker].start
            jet: list[tuple[int, ...]] = [()]
            if submodel.has_serial_errors:
                jet += [(a,), (a + 1,), (a, a), (a, a + 1), (a + 1, a + 1)]
            if submodel.is_normal or submodel.has_serial_errors:
                rate = -2.0 if submodel.is_normal else 0.0
                self.jet_indices[marker] = [self._add_parameter(sigma, rate, x) for x in jet]
        self.shape_indices = {
            marker: self._add_parameter(index, 1.0, ())
            for marker, index in markers.shape_indices.items()
        }

    def _add_parameter(self, index: int, rate: float, increments: tuple[int, ...]) -> int:
        self._derived.append(_DerivedParameter(self.count, index, rate, increments))
        self.count += 1
        return self.count - 1

    def evaluate(self, theta: FloatArray) -> FloatArray:
        """Return the kernels' parameters. Leading axes are kept."""
        parameters = np.ones((*theta.shape[:-1], self.count + 1))
        parameters[..., : self.theta_count] = theta
        for row, index, rate, increments in self._derived:
            parameters[..., row] = 0.0 if increments else np.exp(rate * theta[..., index])
        return parameters

    def compute_jacobian(self, theta: FloatArray) -> FloatArray:
        """Return the derivative of each parameter but the last in theta."""
        jacobian = np.eye(self.count, self.theta_count)
        for row, index, rate, increments in self._derived:
            if not increments:
                jacobian[row, index] = rate * np.exp(rate * theta[index])
            elif len(increments) == 1:
                jacobian[row, increments[0]] = np.exp(rate * theta[index])
        return jacobian

    def apply_chain_rule(
        self, theta: FloatArray, gradient: FloatArray, hessian: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Convert derivatives in the kernels' parameters to derivatives in theta."""
        jacobian = self.compute_jacobian(theta)
        hessian = jacobian.T @ hessian @ jacobian
        for row, index, rate, increments in self._derived:
            first, second = (*increments, index, index)[:2]
            term = rate ** (2 - len(increments)) * np.exp(rate * theta[index]) * gradient[row]
            hessian[first, second] += term
            hessian[second, first] = hessian[first, second]
        return gradient @ jacobian, hessian


get_kernel_parameters = lru_cache(maxsize=256)(KernelParameters)
