"""Which axes and which patients need a finer quadrature rule, by measuring their errors."""

import math

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.likelihood.joint import JointLikelihood
from simstudy.likelihood.rules import SPARSE_NODE_COUNT, QuadratureRule
from simstudy.numerics.newton import NewtonState
from simstudy.numerics.simd import LANE_COUNT

# How far a finer rule may move the result. The finer rule's own error is much smaller again.
MAX_SHIFT_IN_SES = 0.02
MAX_LOG_LIKELIHOOD_CHANGE = 0.01
"""For each `PATIENT_UNIT` patients, as errors in the log-likelihood add up over them."""
PATIENT_UNIT = 500
_MAX_AXIS_ERROR = 0.001  # in the log-likelihood; it moves estimates by about four times as many SEs
_MAX_VARIANCE_ERROR = 0.004  # relative, in any parameter's variance
_TRIAL_NODE_COUNTS = (SPARSE_NODE_COUNT, 4, 5, 7, 9)
_TRIAL_RULE = QuadratureRule(principal_nodes=7, entry_nodes=9, other_nodes=(), time_nodes=0)


def find_sufficient_node_counts(
    likelihood: JointLikelihood, theta: FloatArray, covariance: FloatArray
) -> list[float]:
    """Return the nodes that suffice on each axis from the second; infinity if no trial does.

    A trial integrates over the plane of that axis and the first. It tests the Hessian too, which
    holds higher moments than the value does, and so can need more nodes.
    """
    data, counts = likelihood.data, []
    tolerance = _MAX_AXIS_ERROR * math.sqrt(max(1.0, len(data.cohort) / PATIENT_UNIT))
    if data.rank <= 2:  # a trial would cost as much as the rule
        return [math.inf]
    for axis in range(data.rank - 1):
        count, previous = math.inf, None
        for index, trial_count in enumerate(_TRIAL_NODE_COUNTS):
            nodes = tuple(trial_count if x == axis else 1 for x in range(data.rank - 1))
            trial = likelihood.integrate_on_grid(theta, _TRIAL_RULE._replace(other_nodes=nodes))
            if previous is not None:
                value_error = np.abs(trial[0] - previous[0]).sum()
                variance_errors = np.vecdot(covariance @ (trial[1] - previous[1]), covariance)
                is_stable = np.abs(variance_errors) <= _MAX_VARIANCE_ERROR * covariance.diagonal()
                if value_error < tolerance and is_stable.all():
                    count = _TRIAL_NODE_COUNTS[index - 1]
                    break
            previous = trial
        counts.append(count)
    return counts


def limit_minor_axes(rule: QuadratureRule, sufficient_counts: list[float]) -> QuadratureRule:
    """Give each later axis the second's nodes in `rule`, unless fewer are known to suffice."""
    counts = [int(min(rule.other_nodes[0], count)) for count in sufficient_counts]
    while counts and counts[-1] == SPARSE_NODE_COUNT:
        counts.pop()
    return rule._replace(other_nodes=tuple(counts))


def find_converged_patients(
    coarser: JointLikelihood, finer: JointLikelihood, state: NewtonState
) -> BoolArray:
    """Return patients on whom the two rules agree in total, and who so need no further one."""
    data, theta = finer.data, state.theta
    errors = finer.compute_contributions(theta) - coarser.compute_contributions(theta)
    score_errors = errors[:, :-1] @ data.kernel_parameters.compute_jacobian(theta)
    steps = score_errors @ state.covariance
    tolerance = MAX_LOG_LIKELIHOOD_CHANGE * max(1.0, len(errors) / PATIENT_UNIT)
    value_errors = np.abs(errors[:, -1]) / tolerance
    shifts = np.sqrt(np.abs(np.vecdot(score_errors, steps))) / MAX_SHIFT_IN_SES
    # The worst block of patients is always refined, so that the next rule is a test.
    order = np.argsort(np.maximum(value_errors, shifts))[:-LANE_COUNT]
    squared_shifts = np.vecdot(score_errors[order].cumsum(0), steps[order].cumsum(0))
    is_within = (value_errors[order].cumsum() < 1) & (squared_shifts < MAX_SHIFT_IN_SES**2)
    is_converged = np.zeros(len(errors), bool)
    is_converged[order] = np.logical_and.accumulate(is_within)
    # Where most patients' errors are large, a small difference is more likely a coincidence.
    was_converged: BoolArray = errors[:, -1] == 0
    return (
        is_converged
        if 2 * (~is_converged).sum() < (~was_converged).sum()
        else was_converged & is_converged
    )
