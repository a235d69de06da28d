"""The restricted cubic spline basis, compiled because a fit evaluates it at every time node."""

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.numerics.jit import compile_kernel


def evaluate_restricted_cubic(x: FloatArray, knots: FloatArray) -> list[FloatArray]:
    """Return the nonlinear columns, one for each inner knot. Each is 0 below the first knot."""
    columns = np.empty((len(knots) - 2, np.size(x)))
    _fill_columns(np.ravel(x), knots, columns)
    return list(columns.reshape(len(columns), *np.shape(x)))


@compile_kernel
def _fill_columns(x: FloatArray, knots: FloatArray, columns: FloatArray) -> None:
    lower, upper = knots[0], knots[-1]
    scale = 1 / (upper - lower) ** 3
    for column in range(len(columns)):
        knot = knots[column + 1]
        weight = (upper - knot) / (upper - lower)
        for i in range(len(x)):
            ends = weight * max(x[i] - lower, 0.0) ** 3 + (1 - weight) * max(x[i] - upper, 0.0) ** 3
            columns[column, i] = scale * (max(x[i] - knot, 0.0) ** 3 - ends)
