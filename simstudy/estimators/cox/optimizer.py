"""Maximising a partial likelihood, and classifying the failure if it has no maximum."""

from collections.abc import Sequence

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import FitError, format_list
from simstudy.estimators.cox.partial_likelihood import PartialLikelihood
from simstudy.estimators.identifiability import check_full_rank
from simstudy.numerics.newton import NewtonState, maximize

DEFAULT_TOLERANCE = 1e-4  # in SEs, before the last step, which squares it
_MAX_FINAL_STEP = 0.05  # a step's effect on the log hazard; near 1 for a diverging estimate
_DIVERGENCE_THRESHOLD = 5.0  # a log hazard ratio
_EXTRA_STEP_COUNT = 3  # full Newton steps that distinguish slow convergence from divergence
_MIN_EIGENVALUE = 1e-10


def find_maximum(
    likelihood: PartialLikelihood, names: Sequence[str], initial: FloatArray, tolerance: float
) -> NewtonState:
    """Return the state one Newton step before the estimates, or raise `FitError`."""
    event_count = len(likelihood.events.patient)
    deviations = likelihood.compute_max_deviations()
    with np.errstate(all="ignore"):
        start = likelihood(initial)
        # Only variation within risk sets counts, and only beyond rounding error.
        rounding_error = event_count * (1e-12 * deviations**2 + (1e-12 * likelihood.centre) ** 2)
        information = -start.hessian - np.diag(rounding_error)
        varies = information.diagonal() > 0
        if not varies.all():
            raise FitError(
                "constant covariate",
                f"'{names[int(varies.argmin())]}' does not vary among those at risk at any event "
                "time, within a stratum. Remove it from the model.",
            )
        check_full_rank(information, names, "hazard")

        state, converged = maximize(likelihood, start, tolerance, value_error=1e-9 * event_count)
        for _ in range(_EXTRA_STEP_COUNT):
            is_changing = ~(np.abs(state.step) * deviations < _MAX_FINAL_STEP)
            is_singular = not state.has_eigenvalues_above(_MIN_EIGENVALUE)
            is_singular |= bool((-state.hessian.diagonal() < rounding_error).any())
            is_large = np.abs(state.theta) * deviations > _DIVERGENCE_THRESHOLD
            if converged and not is_changing.any() and not (is_singular and is_large.any()):
                return state
            if not (next_state := likelihood(state.predicted_theta)).is_finite:
                break
            state = next_state
    if is_large.any():
        is_diverging = is_large & is_changing if (is_large & is_changing).any() else is_large
        raise FitError(
            "infinite estimate",
            f"{format_list(np.array(names)[is_diverging])} can separate the events from the others "
            "at risk, as when all events are in one group. Remove a term, merge levels or pool "
            "causes.",
        )
    raise FitError("no convergence", "Newton iteration did not converge. Shorten `hazard`.")
