"""Checks, from the design alone, that the data can determine a model's parameters."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, format_list
from simstudy.formula.parser import parse_response
from simstudy.likelihood.serial import choose_initial_range, compute_lags
from simstudy.likelihood.sufficient_statistics import SufficientStatistics
from simstudy.models.longitudinal import get_visit_columns
from simstudy.numerics.linalg import (
    InverseCholesky,
    get_triangle_indices,
    invert_cholesky,
    sum_kronecker_products,
)

_SINGULAR_EIGENVALUE = 1e-12
_MAX_CHANGE_CORRELATION, _MIN_CHANGE_COUNT = 0.95, 20
# Above this relative information a design is accepted in a cohort of any size.
_SUFFICIENT_INFORMATION = 1e-4
_VISIT_BATCH_SIZE = 16_384  # its temporary arrays stay in the cache
_MIN_SERIAL_EIGENVALUE = 1e-9
_PAIR_BATCH_SIZE, _MAX_PAIR_DISTANCE = 128, 12  # in visits


def check_full_rank(gram: FloatArray, names: Sequence[str], formula: str) -> InverseCholesky:
    """Factorise a Gram matrix, or raise for the first column that depends on earlier ones."""
    cholesky = invert_cholesky(gram)
    if cholesky.eigenvalue_bound > _SINGULAR_EIGENVALUE:
        return cholesky
    norms = np.sqrt(gram.diagonal())
    scale = 1 / np.where(norms > 0, norms, 1.0)
    correlation = gram * scale * scale[:, None]

    def is_singular(matrix: FloatArray) -> bool:
        return bool(np.linalg.eigvalsh(matrix)[0] < _SINGULAR_EIGENVALUE)

    if not is_singular(correlation):
        return cholesky
    index = next(i for i in range(len(names)) if is_singular(correlation[: i + 1, : i + 1]))
    remedy = f"Remove it from the {formula} formula."
    if norms[index] == 0 or (
        names[0] == "intercept" and is_singular(correlation[np.ix_([0, index], [0, index])])
    ):
        raise FitError("constant covariate", f"'{names[index]}' does not vary. {remedy}")
    raise FitError("collinear covariates", f"'{names[index]}' repeats other terms. {remedy}")


def check_variance_design(statistics: SufficientStatistics) -> None:
    """Raise unless different values of (D, sigma) give different covariances of the visits.

    A patient's covariance, Z D Z' + sigma^2 I, is linear in D and sigma^2. They are identifiable
    if the Gram matrix of that map is regular.
    """
    # An orthonormal basis makes the test independent of the origin and unit of time.
    basis, visit_count = invert_cholesky(statistics.random_gram).root, statistics.visit_count
    units, trace_products = _build_symmetric_basis(len(basis))
    half_transformed = basis.dot(statistics.grams.reshape(len(basis), -1)).reshape(
        statistics.grams.shape
    )
    grams = basis.dot(half_transformed.swapaxes(0, 1).reshape(len(basis), -1)).reshape(
        half_transformed.shape
    )
    information = units.dot(sum_kronecker_products(grams, grams)).dot(units.T)
    information -= trace_products / visit_count
    min_ratio = min(_SUFFICIENT_INFORMATION, 1 / visit_count)
    # The traces of the matrix and its inverse bound its condition number.
    lower, root, _ = invert_cholesky(information)
    if min_ratio * np.vdot(lower, lower) * np.vdot(root, root) < 1:
        return
    eigenvalues = np.linalg.eigvalsh(information)
    if eigenvalues[0] < min_ratio * eigenvalues[-1]:
        raise FitError(
            "not identifiable",
            "The design cannot separate sigma and the variances of the random effects "
            f"({format_list(statistics.marker.random.names)}), as when all patients have the same "
            "two visit times and a random slope. Remove a term from `random`, for example with "
            "random='1'.",
        )


def check_serial_design(statistics: SufficientStatistics, visits: Cohort) -> None:
    """Raise unless the covariances of pairs of visits can determine the serial errors as well.

    They can if their derivatives in D, the two error variances and the range are independent.
    """
    marker, patient, time = statistics.marker, visits.visit_patient, visits.visit_time
    basis = invert_cholesky(statistics.random_gram).root
    random = basis @ marker.random.build_matrix(get_visit_columns(visits), len(time)).T
    rows, columns = np.divmod(get_triangle_indices(len(basis)), len(basis))
    time_range = choose_initial_range(compute_lags(visits))
    gram = np.zeros((len(rows) + 3,) * 2)
    # Almost every cohort passes on its first few visits, so the pairs are added in batches.
    for start in range(0, len(time), _PAIR_BATCH_SIZE):
        batch = np.arange(start, min(start + _PAIR_BATCH_SIZE, len(time)))
        later = batch[:, None] + np.arange(_MAX_PAIR_DISTANCE)
        is_pair = later < visits.visit_offsets[patient[batch] + 1, None]
        first, second = batch[is_pair.nonzero()[0]], later[is_pair]
        products = random[:, None, first] * random[:, second]
        lag = (time[second] - time[first]) / time_range
        by_errors = [first == second, np.exp(-lag), lag * np.exp(-lag)]
        derivatives = np.vstack([products[rows, columns] + products[columns, rows], by_errors])
        gram += derivatives @ derivatives.T
        if invert_cholesky(gram).eigenvalue_bound > _MIN_SERIAL_EIGENVALUE:
            return
    raise FitError(
        "not identifiable",
        f"The visit times cannot separate the serial errors of '{marker.response}' from its "
        "independent errors and random effects, as when all patients have the same two or three. "
        "Remove `serial`, or a term from `random`.",
    )


def check_distinct_markers(responses: Sequence[str], cohort: Cohort) -> None:
    """Raise if two markers change together from visit to visit, as one does in two units.

    Their errors are then the same, whereas the model takes them to be independent.
    """
    columns = get_visit_columns(cohort)
    markers = [parse_response(name).evaluate(columns) for name in responses]
    products, squares, counts = np.zeros((3, len(markers), len(markers)))
    for start in range(0, len(cohort.visit_time), _VISIT_BATCH_SIZE):
        batch = slice(start, start + _VISIT_BATCH_SIZE + 1)
        changes = np.diff(np.array([values[batch] for values in markers], float))
        is_known = np.isfinite(changes) & (np.diff(cohort.visit_patient[batch]) == 0)
        changes, indicators = np.where(is_known, changes, 0.0), is_known.astype(float)
        products += changes @ changes.T
        squares += changes**2 @ indicators.T
        counts += indicators @ indicators.T
    is_collinear = np.abs(products) > _MAX_CHANGE_CORRELATION * np.sqrt(squares * squares.T)
    for first, second in np.argwhere(np.triu(is_collinear & (counts >= _MIN_CHANGE_COUNT), 1)):
        raise FitError(
            "collinear markers",
            f"'{responses[first]}' and '{responses[second]}' change together from visit to visit, "
            "as one measurement does in two units. Remove one of them from `marker`.",
        )


@cache
def _build_symmetric_basis(size: int) -> tuple[FloatArray, FloatArray]:
    """Return an orthonormal basis of the symmetric matrices, flattened, and products of traces."""
    rows, columns = np.tril_indices(size)
    halves = np.eye(size)[rows, :, None] * np.eye(size)[columns, None]
    basis = (halves + halves.mT).reshape(len(rows), -1)
    traces = 1.0 * (rows == columns)
    return basis / np.linalg.norm(basis, axis=1, keepdims=True), np.outer(traces, traces)
