"""The mixed model's likelihood, with beta and sigma profiled out, and its empirical Bayes step.

The parameter is the relative Cholesky factor F in V = R + Z F F' Z', the covariance of a patient's
visits over sigma squared, where R = I unless the errors are serial. With S = [X r]' V^-1 [X r], the
deviance is, up to a constant, ``log|V| + df log|S| + (reml - df) log|S_XX|``.

Its derivatives are simplest for the standardised columns W = [X r] L^-T, where S = L L'. The last
of them is the final residual, and a change dS in W' V^-1 W adds a weighted trace of dS.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError
from simstudy.likelihood.serial import SerialFilter
from simstudy.likelihood.sufficient_statistics import SufficientStatistics
from simstudy.models.longitudinal import MixedModel
from simstudy.models.serial_errors import SerialErrors
from simstudy.numerics.jit import compile_kernel
from simstudy.numerics.linalg import (
    fill_inverse_cholesky,
    get_triangle_indices,
    invert_cholesky,
    sum_kronecker_products,
    whiten_cross_products,
    whiten_padded_sums,
)
from simstudy.numerics.newton import NewtonState, maximize
from simstudy.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    allocate_scratch,
    broadcast,
    sum_lanes,
    to_aligned_pointer,
    to_pointer,
)

# Starting values. The floors keep them off the boundary, where the gradient in F vanishes.
_INITIAL_RELATIVE_SD = 3.0
_MOMENT_ITERATIONS = 2
_MOMENT_RIDGE = 1e-8
_MIN_ERROR_VARIANCE_RATIO = 1e-3
_MIN_EIGENVALUE, _MIN_EIGENVALUE_RATIO = 0.02, 1e-6
_CLEAR_SERIAL_GAIN = 10.0  # in log-likelihood over independent errors
_LOG_RANGE_SHIFTS = np.arange(-4, 5)
_SCANNED_PROPORTION, _MAX_INITIAL_PROPORTION = 1e-3, 0.6
_TOLERANCES = 0.01, 1e-4  # in SEs; the final Newton step squares them
_ROUNDING_ERROR = 1e-6
_JET_HESSIAN = np.array([[3, 4], [4, 5]])


@dataclass
class ProfileState(NewtonState):
    log_sigma_gradient: FloatArray
    """The derivative in `theta` of the log sigma that is profiled out."""


class _DevianceDerivatives(NamedTuple):
    gradient: FloatArray
    hessian: FloatArray
    """That of log|V| plus the weighted trace of S, with the standardisation held fixed."""
    total_derivatives: FloatArray
    """dS, flattened, for each parameter."""


class ProfiledMixedModel:
    """Generalised least squares at one relative Cholesky factor."""

    penalty = 0.0
    """The amount by which the objective of the search is below `log_likelihood`."""
    _remedy = "Use fewer random effects, such as random='1'."

    def __init__(self, statistics: SufficientStatistics, factor: FloatArray, reml: bool) -> None:
        self.statistics = statistics
        self.factor = factor
        self.reml = reml
        self.df = statistics.visit_count - reml * len(statistics.beta)
        self._whitened, total, self._log_determinant = whiten_padded_sums(
            statistics.padded_sums, statistics.total, factor
        )
        self._inverse_root = invert_cholesky(total).root
        self.sum_of_squares = float(self._inverse_root[-1, -1]) ** -2
        """That of the residuals in the metric of V^-1. It is NaN unless S is positive definite."""

    @property
    def _weights(self) -> FloatArray:
        """The weight of each entry of dS in the deviance's second derivative.

        The diagonal holds the weights in its first derivative.
        """
        weights = np.empty(self._inverse_root.shape)
        weights.fill(self.df)
        weights[:-1, :-1] = self.reml
        return weights

    @property
    def theta(self) -> FloatArray:
        """The parameters of the profile likelihood: the free entries of F."""
        return self.factor.ravel()[get_triangle_indices(len(self.factor))]

    def move_to(self, theta: FloatArray) -> ProfiledMixedModel:
        """Return the profile of the same data at `theta`."""
        return ProfiledMixedModel(self.statistics, self._to_factor(theta), self.reml)

    def create_convergence_error(self) -> FitError:
        message = f"Newton iteration for the mixed model did not converge. {self._remedy}"
        return FitError("no convergence", message)

    def _to_factor(self, entries: FloatArray) -> FloatArray:
        factor = np.zeros(self.factor.shape)
        factor.ravel()[get_triangle_indices(len(factor))] = entries
        return factor

    @property
    def model(self) -> MixedModel:
        sigma = math.sqrt(self.sum_of_squares / self.df)
        beta = self.statistics.beta - self._inverse_root[-1, :-1] / self._inverse_root[-1, -1]
        return self.statistics.marker.with_values(beta, sigma * self.factor, sigma)

    @property
    def log_likelihood(self) -> float:
        deviance = self._log_determinant
        deviance += self.df * (1 + math.log(math.tau * self.sum_of_squares / self.df))
        if self.reml:
            deviance -= 2 * sum(map(math.log, self._inverse_root.diagonal().tolist()[:-1]))
        return -deviance / 2

    def _compute_patient_sums(self, first_column: int) -> tuple[FloatArray, FloatArray]:
        """Return the sums of `_sum_over_patients`, and B, for W from `first_column` onwards."""
        size = len(self.factor)
        standardized = self._inverse_root[first_column:] @ self._whitened[:, size:]
        sums = np.empty((size**2, 3 + 2 * size**2))
        memory = allocate_scratch(sums.size + 2 * size**2)
        _sum_over_patients(self._whitened, standardized, self.df, self.reml, memory, sums)
        return sums, standardized

    def match_moments(self) -> FloatArray:
        """Return the factor that matches the moments of the residuals (Rao's MINQUE)."""
        size, statistics = len(self.factor), self.statistics
        factor, scale = self.factor.copy(), np.empty(size)
        system, matrices = np.zeros((2, size**2 + 1, size**2 + 1)), np.zeros((2, size, size))
        counts = statistics.by_patient.shape[-1], statistics.visit_count, self.df
        sums, _ = self._compute_patient_sums(first_column=-1)
        if _solve_moment_equations(sums, *counts, system, matrices, scale, factor):
            return factor
        if not np.isfinite(factor).all():
            return factor
        values, vectors = np.linalg.eigh(factor)
        values = np.maximum(values, max(_MIN_EIGENVALUE, _MIN_EIGENVALUE_RATIO * values[-1]))
        return invert_cholesky((vectors * values) @ vectors.T).lower / scale[:, None]

    def _differentiate_square(self) -> FloatArray:
        """Return the derivative of F F', flattened, in each free entry of F."""
        size = len(self.factor)
        flat: FloatArray = _get_square_derivatives(size).first.dot(self.factor.ravel())
        return flat.reshape(-1, size**2)

    def _differentiate_deviance(self) -> _DevianceDerivatives:
        size = len(self.factor)
        sums, standardized = self._compute_patient_sums(first_column=0)
        jacobian = self._differentiate_square()
        by_entry = jacobian.dot(sums)
        hessian = by_entry[:, 2 + size**2 : 2 + 2 * size**2].dot(jacobian.T)
        hessian += _get_square_derivatives(size).second.dot(sums[:, 1]).reshape(hessian.shape)
        decrease = jacobian.dot(sum_kronecker_products(standardized, standardized))
        return _DevianceDerivatives(by_entry[:, 1], hessian, -decrease)

    def compute_derivatives(self) -> ProfileState:
        """Return the profile log-likelihood, with its derivatives in `theta`."""
        gradient, hessian, changes = self._differentiate_deviance()
        hessian -= (changes * self._weights.ravel()).dot(changes.T)
        value, log_sigma_gradient = self.log_likelihood, 0.5 * changes[:, -1]
        return ProfileState(self.theta, value, -0.5 * gradient, -0.5 * hessian, log_sigma_gradient)

    def compute_covariance(self, state: ProfileState) -> FloatArray:
        """Return the covariance of ``model.theta``. Beta's takes the variances as known."""
        size, theta = len(self.factor), self.theta
        beta_count, error_count = len(self.statistics.beta), len(theta) - size * (size + 1) // 2
        sigma = math.sqrt(self.sum_of_squares / self.df)
        # The parameters are linear in three independent sources: beta, log sigma given theta, which
        # has the variance 1 / (2 df), and theta. The last ones are sigma times the entries of F.
        jacobian = np.zeros((beta_count + 1 + len(theta),) * 2)
        jacobian[:beta_count, :beta_count] = sigma * self._inverse_root[:-1, :-1].T
        jacobian[beta_count, beta_count] = 1 / math.sqrt(2 * self.df)
        jacobian[beta_count, beta_count + 1 :] = state.log_sigma_gradient
        for index, value in enumerate(theta.tolist()):
            row = beta_count + 1 + index
            if index >= error_count:
                jacobian[row] = sigma * value * jacobian[beta_count]
            jacobian[row, row] += sigma if index >= error_count else 1.0
        scaled = jacobian.copy()
        scaled[:, beta_count + 1 :] = jacobian[:, beta_count + 1 :].dot(state.covariance)
        covariance: FloatArray = scaled.dot(jacobian.T)
        return covariance


class ProfiledSerialModel(ProfiledMixedModel):
    """The same under serial errors, whose two parameters precede the entries of F."""

    _remedy = (
        "Remove any row that repeats a patient's time and value, which serial errors fit exactly; "
        "or else remove `serial`, or a term from `random`."
    )

    def __init__(
        self,
        statistics: SufficientStatistics,
        factor: FloatArray,
        reml: bool,
        serial_filter: SerialFilter,
        errors: SerialErrors,
    ) -> None:
        self.serial_filter = serial_filter
        self.errors = errors
        self._jets = jets = serial_filter.compute_sums(errors)
        statistics = replace(statistics, by_patient=jets.by_patient[0], total=jets.total[0])
        super().__init__(statistics, factor, reml)
        self._log_determinant += float(jets.log_determinants[0].sum())
        self._penalty_jet = serial_filter.compute_penalty(errors)
        self.penalty = self._penalty_jet[0]

    @property
    def theta(self) -> FloatArray:
        return np.concatenate([self.errors.theta, super().theta])

    def move_to(self, theta: FloatArray) -> ProfiledSerialModel:
        factor, errors = self._to_factor(theta[2:]), SerialErrors(*theta[:2])
        return ProfiledSerialModel(self.statistics, factor, self.reml, self.serial_filter, errors)

    @property
    def model(self) -> MixedModel:
        return replace(super().model, errors=self.errors.theta)

    def _differentiate_deviance(self) -> _DevianceDerivatives:
        """Differentiate through Z' R^-1 [Z X r] and the total. The last axis is the patient."""
        size, root, weights = len(self.factor), self._inverse_root, self._weights.diagonal()
        jets, effect_covariance = self._jets, self.factor @ self.factor.T
        whitened, shrinkage = _compute_shrinkage(jets.by_patient[0], self.factor)
        b = root @ whitened[:, size:]
        # The posterior covariance of the random effects, and their means given each column of W.
        posterior = effect_covariance.dot(shrinkage.reshape(size, -1)).reshape(shrinkage.shape)
        means = effect_covariance.dot(b.reshape(size, -1)).reshape(b.shape)
        weighted_means = means * weights[:, None]

        totals = root @ jets.total @ root.T
        by_gram = posterior + np.einsum("ajn,bjn->abn", weighted_means, means)
        by_sums = np.concatenate([by_gram, -2 * root.T @ weighted_means], axis=1)
        linear = jets.by_patient.reshape(len(totals), -1) @ by_sums.ravel()
        linear += jets.log_determinants.sum(axis=1) + totals.diagonal(0, 1, 2) @ weights

        d_gram, d_cross = jets.by_patient[1:3, :, :size], root @ jets.by_patient[1:3, :, size:]
        d_residual = d_cross - np.einsum("kabn,bjn->kajn", d_gram, means)
        half_decrease = ((d_cross + d_residual) @ means.mT).sum(axis=1) / 2
        total_derivatives = totals[1:3] - half_decrease - half_decrease.mT

        d_b = np.einsum("abn,kbjn->kajn", shrinkage, d_residual)
        shrunk_gram = np.einsum("abn,kbcn->kacn", shrinkage, d_gram)
        d_a = np.einsum("kacn,bcn->kab", shrunk_gram, shrinkage)
        weighted_d_b = (d_b * weights[:, None]).reshape(2, size, -1)
        d_c = 2 * weighted_d_b @ b.reshape(size, -1).T  # the Jacobian of F F' symmetrises it

        d_precision = effect_covariance @ shrunk_gram.reshape(2, size, -1)
        d_precision = d_precision.reshape(d_gram.shape)
        hessian = linear[_JET_HESSIAN] - np.einsum("kabn,lban->kl", d_precision, d_precision)
        d_means = (effect_covariance @ weighted_d_b).reshape(2, -1)
        hessian -= 2 * d_means @ d_residual.reshape(2, -1).T

        by_factor = super()._differentiate_deviance()
        full_hessian = np.empty((len(by_factor.gradient) + 2,) * 2)
        full_hessian[:2, :2] = hessian
        full_hessian[:2, 2:] = (d_a - d_c).reshape(2, -1).dot(self._differentiate_square().T)
        full_hessian[2:, :2] = full_hessian[:2, 2:].T
        full_hessian[2:, 2:] = by_factor.hessian
        return _DevianceDerivatives(
            np.concatenate([linear[1:3], by_factor.gradient]),
            full_hessian,
            np.concatenate([total_derivatives.reshape(2, -1), by_factor.total_derivatives]),
        )

    def compute_derivatives(self) -> ProfileState:
        """Return the profile log-likelihood less the filter's penalty, with its derivatives."""
        state = super().compute_derivatives()
        state.value -= self.penalty
        state.gradient[:2] -= self._penalty_jet[1:3]
        state.hessian[:2, :2] -= self._penalty_jet[_JET_HESSIAN]
        return state


@compile_kernel
def _sum_over_patients(
    whitened: FloatArray,
    standardized: FloatArray,
    df: int,
    reml: bool,
    memory: FloatArray,
    sums: FloatArray,
) -> None:
    """Fill `sums` with those of A, A - C, A x A, A x (2 C - A) and b b', side by side.

    A is Z' V^-1 Z, and B, which is `standardized`, is Z' V^-1 W. C is B B' with the deviance's
    weights on the columns of B, b is its last column, and x is the Kronecker product. `sums` has a
    row for each entry of F F'.
    """
    square, row_length = sums.shape
    size, width, padded_count = standardized.shape
    block_count = padded_count // LANE_COUNT
    totals = to_aligned_pointer(memory)
    a = totals + sums.size
    excess = a + square  # 2 C - A
    for block in range(block_count):
        b = to_pointer(standardized) + block
        for row in range(size):
            for column in range(size):
                index = row * size + column
                entry = product = broadcast(0.0)
                for k in range(width):
                    product = (
                        b[(row * width + k) * block_count] * b[(column * width + k) * block_count]
                    )
                    entry += float(df if k == width - 1 else reml) * product
                a[index] = to_pointer(whitened)[
                    (row * whitened.shape[1] + column) * block_count + block
                ]
                excess[index] = 2.0 * entry - a[index]
                target = totals + index * row_length
                target[0] += a[index]
                target[1] += a[index] - entry
                target[row_length - 1] += product
        for row in range(size):
            for column in range(size):
                target = totals + (row * size + column) * row_length
                for k in range(size):
                    left = a[row * size + k]
                    add_scaled(target + (2 + k * size), left, a + column * size, size)
                    add_scaled(target + (2 + square + k * size), left, excess + column * size, size)
    for row in range(square):
        for column in range(row_length):
            sums[row, column] = sum_lanes(totals[row * row_length + column])


@compile_kernel
def _solve_moment_equations(
    sums: FloatArray,
    patient_count: int,
    visit_count: int,
    df: int,
    system: FloatArray,
    matrices: FloatArray,
    scale: FloatArray,
    factor: FloatArray,
) -> bool:
    """Update `factor`, and return True, unless an eigenvalue may be below the floors.

    In that case `factor` becomes the new F F', with its rows and columns multiplied by `scale`.
    """
    size, last = len(factor), len(sums)
    for row in range(size):
        scale[row] = math.sqrt(sums[row * size + row, 0] / patient_count)
    gram, root = system[0], system[1]
    for row in range(last):
        for column in range(row + 1):
            gram[row, column] = sums[row, 2 + column]
        unit = scale[row // size] * scale[row % size]
        gram[row, row] += _MOMENT_RIDGE * unit * unit
        gram[last, row] = sums[row, 0]
    gram[last, last] = visit_count
    fill_inverse_cholesky(gram, root)
    solution = gram[0]  # the change in F F' times the error variance, and then that variance
    for row in range(last + 1):
        solution[row] = 0.0
    for row in range(last + 1):
        projection = root[row, last]  # the moments are relative to the sum of squares
        for column in range(last):
            projection += root[row, column] * sums[column, sums.shape[1] - 1]
        for column in range(last + 1):
            solution[column] += projection * root[row, column]
    variance = solution[last]
    if variance < _MIN_ERROR_VARIANCE_RATIO / df:
        variance = _MIN_ERROR_VARIANCE_RATIO / df

    lower, inverse = matrices[0], matrices[1]
    for row in range(size):
        for column in range(size):
            entry = solution[row * size + column] / variance
            for k in range(size):
                entry += factor[row, k] * factor[column, k]
            lower[row, column] = entry * scale[row] * scale[column]
    trace = inverse_trace = 0.0  # they bound the largest eigenvalues of the matrix and its inverse
    for row in range(size):
        trace += lower[row, row]
        for column in range(size):
            factor[row, column] = lower[row, column]
    fill_inverse_cholesky(lower, inverse)
    for row in range(size):
        for column in range(size):
            inverse_trace += inverse[row, column] * inverse[row, column]
    if not (
        _MIN_EIGENVALUE * inverse_trace < 1 and _MIN_EIGENVALUE_RATIO * trace * inverse_trace < 1
    ):
        return False
    for row in range(size):
        for column in range(size):
            factor[row, column] = lower[row, column] / scale[row]
    return True


class _SquareDerivatives(NamedTuple):
    """Matrices that give the derivatives of F F' in the free entries of F. All are flattened."""

    first: FloatArray
    """Times F, it gives the first derivatives."""
    second: FloatArray
    """Times a gradient in F F', it gives the Hessian that the second derivatives add."""


@cache
def _get_square_derivatives(size: int) -> _SquareDerivatives:
    all_units = np.eye(size**2).reshape(-1, size, size)
    free_indices = get_triangle_indices(size)
    half = all_units[free_indices, None] @ all_units.mT
    second = np.reshape(half + half.mT, (len(free_indices), size**2, size**2))
    return _SquareDerivatives(
        second.mT.reshape(-1, size**2), second[:, free_indices].reshape(-1, size**2)
    )


def _compute_shrinkage(by_patient: FloatArray, factor: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each patient's N Z'[Z W] and N = (I + Z'Z F F')^-1, given Z'[Z W]."""
    size, column_count, patient_count = by_patient.shape
    augmented = np.empty((size, column_count + size, patient_count))
    augmented[:, :column_count] = by_patient
    augmented[:, column_count:] = np.eye(size)[..., None]
    whitened, _, _ = whiten_cross_products(augmented, np.empty((0, 0)), factor)
    return whitened[:, :column_count], whitened[:, column_count:]


def estimate_by_moments(statistics: SufficientStatistics, reml: bool) -> ProfiledMixedModel:
    """Return starting values within about an SE of the maximum, in any units."""
    # The inverse of the Cholesky factor of the reversed matrix, reversed, is that of the inverse.
    mean_gram = statistics.random_gram / statistics.visit_count
    factor = _INITIAL_RELATIVE_SD * invert_cholesky(mean_gram[::-1, ::-1]).root.T[::-1, ::-1]
    profile = ProfiledMixedModel(statistics, factor, reml)
    for _ in range(_MOMENT_ITERATIONS):
        profile = ProfiledMixedModel(statistics, profile.match_moments(), reml)
        if not profile.sum_of_squares > 0:
            raise FitError("no measurement error", "The random effects fit the marker exactly.")
    return profile


def maximize_profile(start: ProfiledMixedModel) -> tuple[ProfiledMixedModel, ProfileState]:
    """Return the profile at its maximum, and the last state of the iteration that reaches it."""

    def evaluate(theta: FloatArray) -> ProfileState:
        return start.move_to(theta).compute_derivatives()

    state, has_converged = start.compute_derivatives(), False
    for tolerance in _TOLERANCES:
        previous = state
        state, converged = maximize(evaluate, state, tolerance, value_error=_ROUNDING_ERROR)
        if not converged:
            state = previous
            break
        has_converged = True
        # In a nearly flat direction the final step can be long, and so overshoot.
        profile = start.move_to(state.predicted_theta)
        if profile.log_likelihood - profile.penalty > state.value - _ROUNDING_ERROR:
            return profile, state
    if not has_converged:
        raise start.create_convergence_error()
    return start.move_to(state.theta), state


def maximize_serial_profile(
    independent: ProfiledMixedModel, serial_filter: SerialFilter
) -> tuple[ProfiledMixedModel, ProfileState]:
    """Return `maximize_profile` under serial errors, starting from a fit with independent ones."""
    statistics, errors = independent.statistics, serial_filter.initial_errors
    start = ProfiledSerialModel(
        statistics, independent.factor, independent.reml, serial_filter, errors
    )
    if start.log_likelihood > independent.log_likelihood + _CLEAR_SERIAL_GAIN:
        return maximize_profile(start)
    # A weak serial correlation can give the likelihood several maxima.
    independent, _ = maximize_profile(independent)
    log_ranges = errors.log_range + _LOG_RANGE_SHIFTS
    predictions = [_predict_serial_maximum(start, independent, x) for x in log_ranges]
    values = np.array([-math.inf, *(value for value, _ in predictions), -math.inf])
    is_peak = values[1:-1] > np.maximum(values[:-2], values[2:]).clip(independent.log_likelihood)
    if not is_peak.any():
        boundary = np.concatenate([[0.0, errors.log_range], independent.theta])
        return maximize_profile(start.move_to(boundary))
    maxima = []
    for theta in (start.theta, *(predictions[index][1] for index in np.flatnonzero(is_peak))):
        with suppress(FitError):
            maxima.append(maximize_profile(start.move_to(theta)))
    if not maxima:
        raise start.create_convergence_error()
    return max(maxima, key=lambda maximum: maximum[1].predicted_maximum)


def _predict_serial_maximum(
    serial: ProfiledSerialModel, independent: ProfiledMixedModel, log_range: float
) -> tuple[float, FloatArray]:
    """Return the maximum at a fixed range and its `theta`, by one step from independent errors."""
    errors = SerialErrors.from_reported(_SCANNED_PROPORTION, math.exp(log_range))
    theta = np.concatenate([errors.theta, independent.theta])
    state = serial.move_to(theta).compute_derivatives()
    # The likelihood is nearly quadratic in the proportion, but not in its angle.
    is_free = np.arange(len(theta)) != 1
    gradient, hessian = state.gradient[is_free], state.hessian[is_free][:, is_free]
    slope = math.sin(2 * errors.angle)
    gradient[0] /= slope
    hessian[0, 0] -= gradient[0] * 2 * math.cos(2 * errors.angle)
    hessian[0] /= slope
    hessian[:, 0] /= slope
    quadratic = NewtonState(theta[is_free], state.value, gradient, hessian)
    if not (quadratic.is_finite and quadratic.step[0] > 0):
        return -math.inf, theta
    step_size = min(1.0, _MAX_INITIAL_PROPORTION / quadratic.step[0])
    gain = quadratic.newton_decrement**2 * (step_size - step_size**2 / 2)
    step = step_size * quadratic.step
    errors = SerialErrors.from_reported(errors.serial + step[0], errors.range)
    return state.value + gain, np.concatenate([errors.theta, independent.theta + step[1:]])


def estimate_random_effects(model: MixedModel, cohort: Cohort) -> tuple[FloatArray, FloatArray]:
    """Return each patient's empirical Bayes mean and covariance of u, given the visits alone."""
    if model.serial:
        sums = SerialFilter.from_marker(model, cohort, model.beta).compute_sums(model.serial)
        return _condition_on_sums(model, sums.by_patient[0], model.beta)
    return condition_random_effects(model, SufficientStatistics.from_model(model, cohort))


def condition_random_effects(
    model: MixedModel, statistics: SufficientStatistics
) -> tuple[FloatArray, FloatArray]:
    """Return `estimate_random_effects` for independent errors, from reduced visits."""
    return _condition_on_sums(model, statistics.by_patient, statistics.beta)


def _condition_on_sums(
    model: MixedModel, by_patient: FloatArray, beta: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Condition on each patient's Z' R^-1 [Z X r], where r = y - X `beta`."""
    size, variance = len(model.cholesky), model.sigma**2
    residual_weights = np.append(beta - model.beta, 1.0)
    sums = by_patient[:, : size + 1].copy()
    sums[:, size] = residual_weights @ by_patient[:, size:]
    whitened, shrinkage = _compute_shrinkage(sums, model.cholesky / model.sigma)
    prior_covariance = model.cholesky @ model.cholesky.T
    means = whitened[:, size].T @ prior_covariance / variance
    return means, prior_covariance.dot(shrinkage.reshape(size, -1)).reshape(
        shrinkage.shape
    ).transpose(2, 0, 1)
