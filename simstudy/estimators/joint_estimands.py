"""Estimands from a joint model, by standardisation with delta-method SEs.

For each arm and patient, the log hazards at the nodes of a time rule and the marker at the
estimand's time are affine in standard normal effects z. Three curves are integrated over z and
averaged over the patients: survival, the event's density, and the marker times survival. Each
estimand is a function of the two arms' curves. Its gradient is propagated back analytically to the
affine coefficients, and from them to theta by finite differences, which need no integral.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from simstudy.core.arrays import BoolArray, Columns, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, format_list
from simstudy.core.estimands import (
    Estimand,
    LinearContrast,
    MarginalHazardRatio,
    MeanDifference,
    RiskDifference,
    RmstDifference,
    TrialEstimand,
    UnsupportedEstimandError,
)
from simstudy.core.inference import Interval
from simstudy.estimators.standardisation import (
    assign_arms,
    build_interval,
    compute_design_differences,
    select_marker,
    standardise_linear_predictor,
)
from simstudy.likelihood.rules import choose_power
from simstudy.models.joint import JointModel
from simstudy.numerics.quadrature import (
    build_hermite_grid,
    build_integration_matrix,
    build_legendre_rule,
    build_time_rule,
)

_SURVIVAL, _DENSITY, _MARKER = range(3)
"""The indices of the curves."""
_ARM_SIGNS = np.array([-1.0, 1.0])
_TIME_NODE_COUNT = 12
_MIN_PIECE_NODE_COUNT = 5
_NEGLIGIBLE_SD = 1e-4  # of the log hazard along one axis; the error is of the order of its square
_MAX_AXIS_NODE_COUNT = 61
_MAX_POINT_COUNT = 50_000
_CHUNK_SIZE = 50_000  # entries of an array over patients, times and points; it fits the CPU cache
_STEP_IN_SES = 1e-5
_NEWTON_STEP_COUNT = 20


def estimate_joint_estimand(
    estimand: Estimand, model: JointModel, cohort: Cohort, cluster: str | None = None
) -> Interval:
    """Estimate a comparison of arms from a joint model of `cohort`.

    Parameters
    ----------
    estimand
        Any but a `LinearContrast`.
    model
        The fitted model, with the covariance of its parameters.
    cohort
        The patients over whose covariates the predictions are averaged.
    cluster
        The covariate by which the model's SEs are clustered, if any.

    Returns
    -------
    Interval

    Raises
    ------
    UnsupportedEstimandError
        If the model lacks the estimand's arm, marker or cause, or has time-varying covariates.
    """
    if isinstance(estimand, LinearContrast):
        raise UnsupportedEstimandError("A contrast is computed from the fit's covariance.")
    clusters = cohort.covariates[cluster] if cluster else None
    degrees = math.inf if clusters is None else len(np.unique(clusters)) - 1
    if isinstance(estimand, MeanDifference) and estimand.strategy != "while_alive":
        index = _select_linear_marker(estimand, model)
        beta = model.specification.markers.beta_slices[index]
        differences = compute_design_differences(model.markers[index].fixed, estimand, cohort)
        return standardise_linear_predictor(
            differences, model.theta[beta], model.covariance[beta, beta], degrees, clusters
        )
    integrator = _CurveIntegrator(estimand, model, cohort)
    curves = integrator.compute_curves()
    estimate, curve_gradient = _evaluate_estimand(
        estimand, curves.mean(axis=1), integrator.time_weights
    )
    gradient = integrator.compute_theta_gradient(curve_gradient)
    variance = float(gradient @ model.covariance @ gradient)
    if not (math.isfinite(estimate) and math.isfinite(variance)):
        raise FitError("no finite estimate", f"No patient is event-free at time {estimand.time:g}.")
    contributions = np.einsum("aict,act->i", curves, curve_gradient)
    return build_interval(estimate, variance, contributions, degrees, clusters)


def _select_linear_marker(estimand: MeanDifference, model: JointModel) -> int:
    index = select_marker(estimand, [marker.response for marker in model.markers])
    if not (family := model.markers[index].family).has_sigma:
        raise UnsupportedEstimandError(
            f"A mean difference needs a continuous marker, and this one is {family.name}. Use a "
            "contrast of its coefficients, which are on the link scale."
        )
    return index


@np.errstate(all="ignore")  # the caller rejects values that are not finite
def _evaluate_estimand(
    estimand: TrialEstimand, curves: FloatArray, time_weights: FloatArray
) -> tuple[float, FloatArray]:
    """Return the estimand and its gradient in `curves`, whose axes are arm, curve and time."""
    gradient = np.zeros_like(curves)
    match estimand:
        case MarginalHazardRatio():
            return _solve_cox_equation(curves)
        case MeanDifference():
            survival = curves[:, _SURVIVAL, -1]
            means = curves[:, _MARKER, -1] / survival
            gradient[:, _MARKER, -1] = _ARM_SIGNS / survival
            gradient[:, _SURVIVAL, -1] = -_ARM_SIGNS * means / survival
            return float(_ARM_SIGNS @ means), gradient
        case RmstDifference():
            gradient[:, _SURVIVAL] = np.outer(_ARM_SIGNS, time_weights)
        case RiskDifference(cause=None):
            gradient[:, _SURVIVAL, -1] = -_ARM_SIGNS
        case RiskDifference():
            gradient[:, _DENSITY] = _ARM_SIGNS[:, None]
    return float(np.vdot(gradient, curves)), gradient


def _solve_cox_equation(curves: FloatArray) -> tuple[float, FloatArray]:
    """Return the root of the expected Cox score for the arm, and its gradient in `curves`."""
    survival, density = curves[:, _SURVIVAL], curves[:, _DENSITY]
    log_ratio = 0.0
    for _ in range(_NEWTON_STEP_COUNT):
        treated_proportion = 1 / (1 + survival[0] / survival[1] * math.exp(-log_ratio))
        information = density.sum(axis=0) * treated_proportion * (1 - treated_proportion)
        score = density[1].sum() - density.sum(axis=0) @ treated_proportion
        log_ratio += float(np.clip(score / information.sum(), -1, 1))
    gradient = np.zeros_like(curves)
    gradient[:, _DENSITY] = -treated_proportion, 1 - treated_proportion
    gradient[:, _SURVIVAL] = -_ARM_SIGNS[:, None] * information / survival
    return log_ratio, gradient / information.sum()


class _CurveIntegrator:
    """The curves of both arms at the nodes of a time rule. Its last node is the estimand's time."""

    def __init__(self, estimand: TrialEstimand, model: JointModel, cohort: Cohort) -> None:
        self._estimand = estimand
        self._model = model
        self._patient_count = len(cohort)
        control, treated = assign_arms(estimand, cohort, model.variables)
        self._covariates: Columns = {
            name: np.concatenate([control[name], treated[name]], dtype=control[name].dtype)
            for name in model.variables
        }
        """The patients under control, and then under treatment."""
        self._is_counted = _select_causes(estimand, model, cohort)
        self._times, self.time_weights, self._integration = _build_time_rule(model, estimand.time)
        self._coefficients = self._compute_coefficients(model)
        control_rows, treated_rows = np.split(self._coefficients, 2)
        if np.array_equal(control_rows, treated_rows):
            raise UnsupportedEstimandError(
                f"'{estimand.treatment}' does not affect the model's hazard. Add it to `hazard`."
            )

    def compute_curves(self) -> FloatArray:
        """Return an array by arm, patient, curve and time. The density includes the weights."""
        curves = np.zeros((len(self._coefficients), 3, len(self._times)))
        weights = self._grid[0]
        for rows, rates, survival, marker in self._iterate_chunks():
            curves[rows, _SURVIVAL] = survival @ weights
            curves[rows, _DENSITY] = (rates[:, self._is_counted].sum(axis=1) * survival) @ weights
            curves[rows, _MARKER, -1] = (marker * survival[:, -1]) @ weights
        return curves.reshape(2, self._patient_count, *curves.shape[1:])

    def compute_theta_gradient(self, curve_gradient: FloatArray) -> FloatArray:
        """Convert a gradient in the arms' mean curves to one in theta."""
        adjoint = self._compute_coefficient_gradient(curve_gradient)
        theta, steps = self._model.theta, _STEP_IN_SES * np.sqrt(self._model.covariance.diagonal())
        baseline = np.vdot(adjoint, self._coefficients)
        gradient = np.zeros(len(theta))
        for index in np.flatnonzero(steps):
            shifted = theta.copy()
            shifted[index] += steps[index]
            coefficients = self._compute_coefficients(replace(self._model, theta=shifted))
            gradient[index] = (np.vdot(adjoint, coefficients) - baseline) / steps[index]
        return gradient

    def _compute_coefficient_gradient(self, curve_gradient: FloatArray) -> FloatArray:
        """Apply the chain rule backwards. `by_x` is the derivative with respect to x."""
        weights, points = self._grid
        weighted_points = weights[:, None] * points
        by_patient = np.repeat(curve_gradient / self._patient_count, self._patient_count, axis=0)
        is_counted = self._is_counted[:, None, None]
        adjoint = np.empty_like(self._coefficients)
        for rows, rates, survival, marker in self._iterate_chunks():
            gradient = by_patient[rows, ..., None]
            counted_rate = rates[:, self._is_counted].sum(axis=1)
            by_survival = gradient[:, _SURVIVAL] + gradient[:, _DENSITY] * counted_rate
            by_survival[:, -1] += gradient[:, _MARKER, -1] * marker
            by_total_rate = -self._integration.T @ (by_survival * survival)
            by_counted_rate = gradient[:, _DENSITY] * survival
            by_log_rate = rates * (by_total_rate[:, None] + is_counted * by_counted_rate[:, None])
            adjoint[rows, :-1] = by_log_rate.reshape(len(rates), -1, len(weights)) @ weighted_points
            adjoint[rows, -1] = (gradient[:, _MARKER, -1] * survival[:, -1]) @ weighted_points
        return adjoint

    def _iterate_chunks(self) -> Iterator[tuple[slice, FloatArray, FloatArray, FloatArray]]:
        """Yield rows, with their weighted rates by cause, survival and marker at each point."""
        points = self._grid[1]
        size = max(1, _CHUNK_SIZE // (self._coefficients.shape[1] * len(points)))
        for start in range(0, len(self._coefficients), size):
            rows = slice(start, start + size)
            values = self._coefficients[rows] @ points.T
            log_rates = values[:, :-1].reshape(len(values), -1, len(self._times), len(points))
            rates = np.exp(log_rates) * self.time_weights[:, None]
            # An interpolated cumulative hazard can be negative at the first nodes.
            survival = np.exp(-np.maximum(self._integration @ rates.sum(axis=1), 0))
            yield rows, rates, survival, values[:, -1]

    def _compute_coefficients(self, model: JointModel) -> FloatArray:
        """Return the coefficients of (1, z): a row for each cause and time, then the marker's."""
        patient_index, node_count = np.arange(2 * self._patient_count), len(self._times)
        row_count = len(model.causes) * node_count + 1
        coefficients = np.zeros((len(patient_index), row_count, 1 + len(model.cholesky)))
        for index, cause in enumerate(model.causes):
            offset, loadings = model.compute_log_hazard(
                cause, self._covariates, patient_index[:, None], self._times
            )
            rows = slice(index * node_count, (index + 1) * node_count)
            coefficients[:, rows, 0] = offset
            coefficients[:, rows, 1:] = np.tensordot(loadings, model.cholesky, 1)
        if isinstance(self._estimand, MeanDifference):
            index = _select_linear_marker(self._estimand, model)
            marker, effects = model.markers[index], model.specification.markers.effect_slices[index]
            arguments = self._covariates, patient_index, self._times[-1:]
            coefficients[:, -1, 0] = marker.fixed.evaluate_over_time(*arguments) @ marker.beta
            random = marker.random.evaluate_over_time(*arguments)
            coefficients[:, -1, 1:] = random @ model.cholesky[effects]
        return coefficients

    @cached_property
    def _grid(self) -> tuple[FloatArray, FloatArray]:
        """The weights and points (1, z) of a Gauss-Hermite rule on the hazards' principal axes."""
        loadings = self._coefficients[:, :-1, 1:].reshape(-1, len(self._model.cholesky))
        axes = np.linalg.eigh(loadings.T @ loadings).eigenvectors
        sds = np.abs(loadings @ axes).max(axis=0)
        # The integrand, exp(-exp(sd z)), approaches a step as sd grows.
        counts = np.minimum(np.ceil(2 + 6 * sds + 3 * sds**2), _MAX_AXIS_NODE_COUNT)
        counts[sds < _NEGLIGIBLE_SD] = 1
        if not counts.prod() <= _MAX_POINT_COUNT:
            raise FitError(
                "too many random effects",
                f"The estimand needs over {_MAX_POINT_COUNT:,} points. Shorten `random`.",
            )
        grid = build_hermite_grid(tuple(map(int, counts)))
        weights = grid[:, 0] * np.exp(-(grid[:, 1:] ** 2).sum(axis=1) / 2)
        return weights, np.column_stack([np.ones(len(grid)), grid[:, 1:] @ axes.T])


def _select_causes(estimand: TrialEstimand, model: JointModel, cohort: Cohort) -> BoolArray:
    """Return a mask of the model's causes that count as the estimand's event."""
    cause = getattr(estimand, "cause", None)
    if cause is None or cohort.causes == (cause,):
        return np.ones(len(model.causes), bool)
    if cause not in model.causes:
        raise UnsupportedEstimandError(
            f"The model has no hazard of '{cause}'. The cohort's causes are "
            f"{format_list(cohort.causes)}, and `competing` gives each a hazard."
        )
    return np.asarray(np.array(model.causes) == cause)


def _build_time_rule(model: JointModel, end: float) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return nodes on (0, `end`], weights, and the map from weighted values to integrals."""
    hazards = model.hazards[: len(model.causes)]
    if any(hazard.expansion.has_individual_break_points for hazard in hazards):
        raise UnsupportedEstimandError(
            "The model's hazard changes at times that differ between patients. Use terms that "
            "change at fixed times."
        )
    break_points = sorted({x for hazard in hazards for x in hazard.break_points if 0 < x < end})
    piece_count = len(break_points) + 1
    node_count = max(_TIME_NODE_COUNT // piece_count, _MIN_PIECE_NODE_COUNT)
    power = max(
        choose_power(hazard.get_shape_at_zero(model.theta[indices]))
        for hazard, indices in zip(hazards, model.specification.hazard_slices, strict=False)
    )
    rule = build_legendre_rule(node_count)
    edges = [np.array([time]) for time in (0.0, *break_points, end)]
    times, weights = build_time_rule(edges, [(rule, power), *[(rule, 1)] * len(break_points)])
    integration = np.tri(times.size + 1)
    for start in range(0, times.size, node_count):
        piece = slice(start, start + node_count)
        integration[piece, piece] = build_integration_matrix(node_count)
    return np.append(times, end), np.append(weights, 0.0), integration
