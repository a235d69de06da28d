"""Basis functions: orthogonal polynomials as in R's poly(), and cubic splines as in ns() and bs().

References
----------
Kennedy, W. J. and Gentle, J. E. (1980). Statistical Computing, pp. 343-344. Marcel Dekker.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.interpolate import BSpline

from simstudy.core.arrays import Column, FloatArray


class Recurrence(NamedTuple):
    """The coefficients of the three-term recurrence, with the names of R's `coefs`.

    That of degree 1 also represents R's scale().
    """

    alpha: tuple[float, ...]
    norm2: tuple[float, ...]
    """1, and then the squared norm of each polynomial from degree 0."""


def fit_recurrence(values: FloatArray, degree: int) -> Recurrence:
    """Return the recurrence of the polynomials that are orthogonal on `values`."""
    alpha, norm2 = [], [1.0, float(len(values))]
    previous, current = np.zeros_like(values), np.ones_like(values)
    for _ in range(degree):
        alpha.append(float(values @ current**2 / norm2[-1]))
        ratio = norm2[-1] / norm2[-2]
        previous, current = current, (values - alpha[-1]) * current - ratio * previous
        norm2.append(float(current @ current))
    return Recurrence(tuple(alpha), tuple(norm2))


def evaluate_polynomials(values: Column, recurrence: Recurrence) -> list[Column]:
    """Return the normalised polynomials from degree 1, at real or complex `values`."""
    norm2 = recurrence.norm2
    previous, current = np.zeros_like(values), np.ones_like(values)
    columns = []
    for index, alpha in enumerate(recurrence.alpha):
        ratio = norm2[index + 1] / norm2[index]
        previous, current = current, (values - alpha) * current - ratio * previous
        columns.append(current / np.sqrt(norm2[index + 2]))
    return columns


def evaluate_splines(x: Column, knots: tuple[float, ...], is_natural: bool) -> list[Column]:
    """Return the columns of R's ns() or bs(). `knots` includes the bounds.

    Events can follow the last visit, so both extrapolate: ns() linearly, and bs() as a cubic.
    """
    spline = _create_spline_basis(knots, is_natural)
    real = np.real(x)
    clipped = np.clip(real, knots[0], knots[-1]) if is_natural else real
    values, excess = spline(clipped), x - clipped
    if excess.any():  # also the complex step, for which first order is exact
        values = values + excess[..., None] * spline(clipped, 1)
    return list(np.moveaxis(values, -1, 0))


@lru_cache(maxsize=64)
def _create_spline_basis(knots: tuple[float, ...], is_natural: bool) -> Any:
    padded = np.pad(knots, 3, mode="edge")
    columns = np.eye(len(knots) + 2)[:, 1:]
    if is_natural:
        curvature = BSpline(padded, columns, 3)([knots[0], knots[-1]], 2)
        columns = columns @ np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    return BSpline(padded, columns, 3)
