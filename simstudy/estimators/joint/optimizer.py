"""Maximising the likelihood under ever finer quadrature rules, until two agree."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.core.errors import FitError
from simstudy.core.progress import report_progress
from simstudy.estimators.joint import checks
from simstudy.estimators.joint.initial_values import compute_initial_theta
from simstudy.estimators.joint.penalties import Penalties
from simstudy.estimators.joint.refinement import (
    MAX_LOG_LIKELIHOOD_CHANGE,
    MAX_SHIFT_IN_SES,
    PATIENT_UNIT,
    find_converged_patients,
    find_sufficient_node_counts,
    limit_minor_axes,
)
from simstudy.likelihood.data import JointData
from simstudy.likelihood.joint import JointLikelihood
from simstudy.likelihood.rules import (
    RULES,
    SPARSE_NODE_COUNT,
    QuadratureRule,
    is_affordable,
    select_rules,
)
from simstudy.numerics.newton import NewtonState, Objective, maximize

_MAX_SE_CHANGE = 0.02  # between two rules that agree
_QUADRATURE_ERROR = 0.05  # in the log-likelihood of `PATIENT_UNIT` patients
# Tolerances of the Newton decrement. The coarsest rule's grows with the root of the event count,
# as the likelihood is then more nearly quadratic. A later one follows the last rule's error.
_MIN_TOLERANCE, _MAX_TOLERANCE, _MAX_COARSEST_TOLERANCE = 0.002, 0.1, 0.5
_TOLERANCE_PER_ROOT_EVENT, _TOLERANCE_PER_SHIFT = 0.02, 0.05
_STABLE_TOLERANCE, _STABLE_SE_CHANGE = (
    0.2,
    0.1,
)  # with stable SEs, the next rule takes the last step
_MAX_FIRST_STEP_VARIANCE = 1.5  # of a log hazard; a longer step leaves the quadratic region
_FINAL_TOLERANCE = 5e-4  # for the last two rules: on a flat ridge, SEs change within a short step
_MAX_STEPS_PER_RULE, _MAX_FAILED_RULES = 30, 5
_SUSPECT_SE_RATIO = 1.3  # growth between rules that may mean an infinite estimate
_NEARLY_SINGULAR_EIGENVALUE = 1e-7  # enough to explain a failure to converge
_MIN_EXTRAPOLATED_SHAPE = 0.2  # below it a baseline's integral from 0 is close to diverging
_FIRST_BOUNDED_RULE = RULES[2]  # by then the random effects' SDs, which scale the bound, are known


class JointMaximum(NamedTuple):
    """The estimate is ``state.predicted_theta``."""

    state: NewtonState
    log_likelihood: float
    objective: Objective
    likelihood: JointLikelihood
    converged: bool
    """Whether a coarser rule agrees."""
    bounded_indices: list[int]
    """The parameters that `Penalties` holds at a bound."""


class JointOptimizer:
    """The search over one cohort's likelihood. No rule has under `min_nodes` on any axis."""

    def __init__(self, data: JointData, min_nodes: int) -> None:
        self._data, self._specification, self._min_nodes = data, data.specification, min_nodes
        self._rules = select_rules(data.rank if min_nodes > SPARSE_NODE_COUNT else 1, min_nodes)
        self._node_counts: list[float] = []
        self._needs_trial = True
        self._error_scale = max(1.0, len(data.cohort) / PATIENT_UNIT)
        self._initial_theta = compute_initial_theta(data)
        self._penalties = Penalties(data)

    def find_maximum(self) -> JointMaximum:
        theta, tolerance = self._initial_theta, self._choose_initial_tolerance()
        state = coarser = is_converged = None
        min_value, failure_count = math.inf, 0
        first_rule = self._rules[0]
        if first_rule is RULES[0] and self._data.rank > 3:  # the same degree, with fewer points
            first_rule = first_rule._replace(other_nodes=())
        likelihood = previous = JointLikelihood(self._data, first_rule, theta)
        first_bounded_rule = next(rule for rule in self._rules if rule >= _FIRST_BOUNDED_RULE)
        for level, rule in enumerate(self._rules):
            if rule is first_bounded_rule:
                self._penalties.bound_associations(theta)
            if state is not None:
                if not (finer := self._refine(likelihood, state, rule, theta, is_converged)):
                    break
                previous, likelihood = likelihood, finer
            state = self._evaluate(likelihood, theta)
            # Start afresh at first, and when quadrature error led the last rule to a false maximum.
            if not state.value >= min_value:
                if level:
                    likelihood = JointLikelihood(self._data, likelihood.rule, self._initial_theta)
                    state, coarser = self._evaluate(likelihood, self._initial_theta), None
                min_value = state.value - self._error_scale
                state = self._take_first_step(likelihood, state)
            if coarser and self._confirms(coarser, state, likelihood):
                return self._build_maximum(state, likelihood, converged=True)
            is_converged = None
            # The integrands change with theta itself, whose SEs shrink as the cohort grows.
            is_near = (
                bool(coarser) and state.is_finite and state.newton_decrement**2 < self._error_scale
            )
            self._needs_trial = not is_near
            if level and state.is_finite:
                tolerance = self._choose_tolerance(coarser, state)
                if coarser and state.newton_decrement < 1:
                    is_converged = find_converged_patients(previous, likelihood, state)
            if level >= len(self._rules) - 2:
                tolerance = _FINAL_TOLERANCE
            state, converged = self._maximize(likelihood, state, tolerance)
            if not state.is_finite:
                raise _make_convergence_error(state, likelihood)
            if state.newton_decrement < 1 and (
                flattened := self._flatten_steep_baseline(state.theta)
            ):
                return JointOptimizer(flattened, self._min_nodes).find_maximum()
            if state.newton_decrement < _MAX_TOLERANCE:
                checks.check_information(self._specification, state)
            coarser, theta = (state, state.predicted_theta) if converged else (None, state.theta)
            failure_count += not converged
            if failure_count == _MAX_FAILED_RULES:
                break
        if coarser:
            return self._build_maximum(coarser, likelihood, converged=False)
        assert state is not None
        checks.check_information(self._specification, state, _NEARLY_SINGULAR_EIGENVALUE)
        raise _make_convergence_error(state, likelihood)

    def _refine(
        self,
        coarser: JointLikelihood,
        state: NewtonState,
        rule: QuadratureRule,
        theta: FloatArray,
        is_converged: BoolArray | None,
    ) -> JointLikelihood | None:
        """Apply `rule` where it is needed, or return None if that is not affordable."""
        if self._min_nodes <= SPARSE_NODE_COUNT:
            if self._needs_trial:
                self._node_counts = find_sufficient_node_counts(coarser, theta, state.covariance)
            rule = limit_minor_axes(rule, self._node_counts)
            if not is_affordable(rule, self._data.rank):
                return None
        retained = (
            (coarser, is_converged) if is_converged is not None and is_converged.any() else None
        )
        return JointLikelihood(self._data, rule, theta, retained)

    def _choose_initial_tolerance(self) -> float:
        if self._rules[0] is not RULES[0]:
            return _MIN_TOLERANCE
        return min(self._compute_quadratic_radius(), _MAX_COARSEST_TOLERANCE)

    def _compute_quadratic_radius(self) -> float:
        """Return the decrement from which one Newton step is nearly exact."""
        event_count = min(len(history.event_time) for history in self._data.histories)
        return min(_TOLERANCE_PER_ROOT_EVENT * math.sqrt(event_count), 1.0)

    def _choose_tolerance(self, coarser: NewtonState | None, finer: NewtonState) -> float:
        if coarser:
            ratios = checks.compute_se_ratios(coarser, finer, self._specification.regular_indices)
            if np.abs(ratios - 1).max() < _STABLE_SE_CHANGE:
                return max(_STABLE_TOLERANCE, self._compute_quadratic_radius())
        tolerance = _TOLERANCE_PER_SHIFT * finer.newton_decrement
        return min(max(_MIN_TOLERANCE, tolerance), _MAX_TOLERANCE)

    def _evaluate(self, likelihood: JointLikelihood, theta: FloatArray) -> NewtonState:
        """Return the penalised log-likelihood."""
        state = likelihood.evaluate(theta)
        self._penalties.subtract_from(state)
        report_progress(
            f"log-likelihood {state.value:,.3f} with {likelihood.rule.principal_nodes} nodes"
        )
        return state

    def _maximize(
        self, likelihood: JointLikelihood, state: NewtonState, tolerance: float
    ) -> tuple[NewtonState, bool]:
        return maximize(
            partial(self._evaluate, likelihood),
            state,
            tolerance,
            value_error=_QUADRATURE_ERROR * self._error_scale,
            max_steps=_MAX_STEPS_PER_RULE,
            stop_if_stalled=likelihood.rule.principal_nodes == RULES[0].principal_nodes,
        )

    def _take_first_step(self, likelihood: JointLikelihood, state: NewtonState) -> NewtonState:
        """Take a Newton step less its overshoot: log hazards of SD s raise the mean by s^2 / 2."""
        if not state.is_finite:
            return state
        specification, step = self._specification, np.zeros(len(state.theta))
        # Only hazards' coefficients move: the markers' parameters are near their maximum already.
        free = specification.hazard_coefficient_indices
        block_state = NewtonState(
            state.theta[free], 0.0, state.gradient[free], state.hessian[free][:, free]
        )
        checks.check_distinct_terms(specification, state, block_state)
        step[free] = block_state.step
        blocks = list(
            zip(
                specification.hazards,
                specification.hazard_slices,
                self._data.histories,
                strict=True,
            )
        )
        variances = [
            max(-float(step[block] @ state.hessian[block, block] @ step[block]), 0.0)
            / len(history.event_time)
            for _, block, history in blocks
        ]
        step_size = 1 / math.sqrt(max(1.0, max(variances) / _MAX_FIRST_STEP_VARIANCE))
        theta = state.theta + step_size * step
        for (hazard, block, _), variance in zip(blocks, variances, strict=True):
            theta[block] -= step_size**2 * variance / 2 * np.array(hazard.level_mask)
        stepped = self._evaluate(likelihood, theta)
        return stepped if stepped.is_finite and stepped.value > state.value else state

    def _confirms(
        self, coarser: NewtonState, finer: NewtonState, likelihood: JointLikelihood
    ) -> bool:
        """Return whether `finer` agrees with `coarser`. Raise for an infinite estimate."""
        if not finer.is_finite:
            return False
        se_ratios = checks.compute_se_ratios(coarser, finer, self._specification.regular_indices)
        if se_ratios.max() > _SUSPECT_SE_RATIO:
            checks.check_finite_maximum(
                self._specification, partial(self._evaluate, likelihood), finer
            )
        change = abs(finer.predicted_maximum - coarser.predicted_maximum)
        return (
            finer.is_concave
            and finer.newton_decrement < MAX_SHIFT_IN_SES
            and change < MAX_LOG_LIKELIHOOD_CHANGE * self._error_scale
            and bool(np.abs(se_ratios - 1).max() < _MAX_SE_CHANGE)
        )

    def _flatten_steep_baseline(self, theta: FloatArray) -> JointData | None:
        """Hold a baseline constant before the first entry if its extrapolation would diverge."""
        first_entry = float(self._data.histories[0].start.min())
        hazards = list(self._specification.hazards)
        for index, hazard in enumerate(hazards if first_entry else []):
            shape = self._data.get_shape_at_zero(index, theta)
            if hazard.is_terminal and shape is not None and shape < _MIN_EXTRAPOLATED_SHAPE:
                hazards[index] = replace(
                    hazard, baseline=replace(hazard.baseline, flat_until=first_entry)
                )
                return replace(
                    self._data, specification=replace(self._specification, hazards=tuple(hazards))
                )
        return None

    def _build_maximum(
        self, state: NewtonState, likelihood: JointLikelihood, converged: bool
    ) -> JointMaximum:
        checks.check_information(self._specification, state)
        theta = state.predicted_theta
        return JointMaximum(
            state,
            state.predicted_maximum + self._penalties.compute_serial_penalty(theta),
            partial(self._evaluate, likelihood),
            likelihood,
            converged,
            self._penalties.list_bounded_indices(theta),
        )


def _make_convergence_error(state: NewtonState, likelihood: JointLikelihood) -> FitError:
    decrement = state.newton_decrement if state.is_finite else math.inf
    return FitError(
        "no convergence",
        f"Newton iteration did not converge with {likelihood.rule.principal_nodes} nodes "
        f"(decrement {decrement:.2g}). Reduce `association` or `random`, or simplify `baseline`.",
    )
