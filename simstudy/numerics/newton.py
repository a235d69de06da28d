"""Damped Newton iteration, safeguarded for objectives that are not concave."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.numerics.linalg import InverseCholesky, invert_cholesky

# Eigenvalues are those of the information matrix, scaled to a unit diagonal.
_SINGULAR_EIGENVALUE = 1e-11  # rounding error cannot be told from 0 below this
_NEGATIVE_EIGENVALUE = -1e-6  # below this the point is a saddle, and not merely on a ridge
_SADDLE_STEP = 0.5  # the minimum step away from a saddle, in units of its curvature
_BACKTRACKING_FACTOR = 0.4
_MAX_BACKTRACKS = 25
_REQUIRED_CONTRACTION = 0.9  # of the decrement, for a step that lowers the value
_QUADRATIC_REGION = 1.5  # below this decrement an exact step at least halves it


@dataclass
class NewtonState:
    """A log-likelihood and its derivatives at `theta`."""

    theta: FloatArray
    value: float
    gradient: FloatArray
    hessian: FloatArray

    @cached_property
    def _cholesky(self) -> InverseCholesky:
        """The factorisation that serves a regular information, at far less cost."""
        return invert_cholesky(-self.hessian)

    def has_eigenvalues_above(self, threshold: float) -> bool:
        """Return whether every eigenvalue of `eigendecomposition` exceeds `threshold`."""
        if self._cholesky.eigenvalue_bound > threshold:
            return True
        return bool(self.eigendecomposition[0][0] > threshold)

    @cached_property
    def eigendecomposition(self) -> tuple[FloatArray, FloatArray]:
        """Eigenvalues of the information scaled to a unit diagonal, and unscaled eigenvectors."""
        size = np.sqrt(np.abs(self.hessian.diagonal()))
        scale = 1 / np.where(size > 0, size, 1.0)
        eigenvalues, eigenvectors = np.linalg.eigh(-self.hessian * scale * scale[:, None])
        return eigenvalues, eigenvectors * scale[:, None]

    @cached_property
    def step(self) -> FloatArray:
        """The Newton step, with absolute eigenvalues so that it is an ascent direction."""
        if self._cholesky.eigenvalue_bound > _SINGULAR_EIGENVALUE:
            return self._cholesky.solve(self.gradient)
        eigenvalues, eigenvectors = self.eigendecomposition
        gradient = self.gradient @ eigenvectors
        curvature = np.maximum(np.abs(eigenvalues), _SINGULAR_EIGENVALUE)
        lengths = gradient / curvature
        if not self.is_concave:  # at a saddle the gradient alone gives no step
            escape = np.maximum(np.abs(lengths), _SADDLE_STEP / np.sqrt(curvature))
            is_convex = eigenvalues < _NEGATIVE_EIGENVALUE
            lengths = np.where(is_convex, np.copysign(escape, gradient), lengths)
        return eigenvectors @ lengths

    @cached_property
    def newton_decrement(self) -> float:
        """The length of `step` in SEs, which bounds each parameter's step in its own SE."""
        return math.sqrt(abs(self.gradient.dot(self.step)))

    @property
    def predicted_theta(self) -> FloatArray:
        """The maximiser of the quadratic approximation."""
        return self.theta + self.step

    @property
    def predicted_maximum(self) -> float:
        return self.value + self.newton_decrement**2 / 2

    @cached_property
    def covariance(self) -> FloatArray:
        """The pseudo-inverse of the information."""
        _, root, eigenvalue_bound = self._cholesky
        if eigenvalue_bound > _SINGULAR_EIGENVALUE:
            return root.T @ root
        eigenvalues, eigenvectors = self.eigendecomposition
        kept = eigenvalues > _SINGULAR_EIGENVALUE
        return (eigenvectors[:, kept] / eigenvalues[kept]) @ eigenvectors[:, kept].T

    @property
    def is_concave(self) -> bool:
        return self.has_eigenvalues_above(_NEGATIVE_EIGENVALUE)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value + self.hessian.sum())


type Objective = Callable[[FloatArray], NewtonState]


def maximize[State: NewtonState](
    objective: Callable[[FloatArray], State],
    state: State,
    tolerance: float,
    *,
    value_error: float = 0.0,
    max_steps: int = 100,
    stop_if_stalled: bool = False,
) -> tuple[State, bool]:
    """Maximise `objective` from `state` until the Newton decrement is below `tolerance`.

    Return ``(state, converged)``; the estimate is ``state.predicted_theta``. `value_error` bounds
    the objective's numerical error: a step that loses less is accepted if the decrement falls.
    `stop_if_stalled` ends the iteration once that error limits the rate of convergence.
    """
    for _ in range(max_steps):
        if not state.is_finite:
            break
        if state.is_concave and state.newton_decrement < tolerance:
            return state, True
        previous, accepted = state, _search_line(objective, state, value_error)
        if accepted is None:
            break
        state = accepted
        is_slow = previous.newton_decrement < min(_QUADRATIC_REGION, 2 * state.newton_decrement)
        if stop_if_stalled and (is_slow or not (previous.is_concave or state.is_concave)):
            break
    return state, False


def _search_line[State: NewtonState](
    objective: Callable[[FloatArray], State], state: State, value_error: float
) -> State | None:
    for count in range(_MAX_BACKTRACKS):
        trial = objective(state.theta + _BACKTRACKING_FACTOR**count * state.step)
        if not trial.is_finite:
            continue
        loss = state.value - trial.value
        if loss < 0:
            return trial
        if loss < value_error:
            if trial.newton_decrement < _REQUIRED_CONTRACTION * state.newton_decrement:
                return trial
            # A loss where the gradient still ascends is numerical error, which no step reduces.
            if count > 1 and trial.gradient @ state.step > 0:
                break
    return None
