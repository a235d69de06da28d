"""Profile-likelihood intervals."""

import math

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.inference import Z_95
from simstudy.numerics.newton import NewtonState, Objective, maximize

_MAX_ITERATIONS = 40
_MAX_EXPANSION = 3.0  # of the distance from the estimate, in one iteration
_ROOT_TOLERANCE = 1e-3
_INNER_TOLERANCE, _QUADRATURE_ERROR = 0.005, 1e-3


def find_profile_limit(objective: Objective, maximum: NewtonState, index: int, side: int) -> float:
    """Return the 95% limit of theta[index] on `side` (-1 or 1), or NaN if there is none."""
    theta = maximum.predicted_theta
    estimate, variance = theta[index], maximum.covariance[index, index]
    regression = maximum.covariance[index] / variance  # of the other parameters on this one
    inside, outside, distance = 0.0, math.inf, Z_95 * math.sqrt(variance)
    for _ in range(_MAX_ITERATIONS):
        initial_theta = theta + regression * (estimate + side * distance - theta[index])
        state = _maximize_others(objective, initial_theta, index)
        if state is None:
            distance = (inside + distance) / 2
            continue
        theta = state.theta
        root = math.sqrt(max(2 * (maximum.predicted_maximum - state.value), 1e-12))
        inside, outside = (distance, outside) if root < Z_95 else (inside, distance)
        # The signed root of the deviance is nearly linear, which suits Newton's method.
        proposal = distance + (Z_95 - root) * root / (-side * state.gradient[index])
        if abs(root - Z_95) < _ROOT_TOLERANCE:
            return float(estimate + side * proposal)
        upper = min(outside, _MAX_EXPANSION * distance)
        distance = proposal if inside < proposal < upper else (inside + upper) / 2
    return math.nan


def _maximize_others(objective: Objective, theta: FloatArray, index: int) -> NewtonState | None:
    is_free = np.arange(len(theta)) != index

    def evaluate_restricted(others: FloatArray) -> NewtonState:
        full = objective(np.insert(others, index, theta[index]))
        return NewtonState(
            others, full.value, full.gradient[is_free], full.hessian[is_free][:, is_free]
        )

    start = evaluate_restricted(theta[is_free])
    state, converged = maximize(
        evaluate_restricted, start, _INNER_TOLERANCE, value_error=_QUADRATURE_ERROR
    )
    return objective(np.insert(state.predicted_theta, index, theta[index])) if converged else None
