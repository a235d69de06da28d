"""Quadrature rules for normal integrals and for piecewise smooth functions of time."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations, product

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from numpy.polynomial.legendre import leggauss, legint, legvander

from simstudy.core.arrays import FloatArray, IntArray

_NEGLIGIBLE_WEIGHT = 1e-14
# The sinh rule's first node, and the half-width of its region of nearly equal spacing.
_SINH_START, _SINH_SCALE = -24.0, 2.5
_SKEWED_END, _SKEWED_CENTRE = 6.5, 1.0

type TimeRule = tuple[tuple[FloatArray, FloatArray], int | IntArray]
"""Nodes and weights on (0, 1), and the root of time in which they apply."""


def build_hermite_grid(node_counts: tuple[int, ...]) -> FloatArray:
    """Build a product Gauss-Hermite rule without its negligible corners.

    A row is w and then z, such that the sum of w f(z) is the integral of f over (2 pi)^(q/2).
    """
    nodes, weights = zip(*map(hermegauss, node_counts), strict=True)
    points = np.reshape(np.meshgrid(*nodes, indexing="ij"), (len(node_counts), -1))
    masses = np.prod(np.meshgrid(*(w / w.sum() for w in weights), indexing="ij"), axis=0).ravel()
    grid = np.column_stack([masses * np.exp((points**2).sum(axis=0) / 2), points.T])
    return np.ascontiguousarray(grid[masses > _NEGLIGIBLE_WEIGHT])


def build_sinh_grid(node_count: int, is_symmetric: bool) -> FloatArray:
    """Build a one-dimensional grid from the trapezoidal rule in asinh(z).

    It suits an integrand with an exponential left tail that ends on the right in a step, which
    Gauss-Hermite nodes resolve only as the square root of their number. A symmetric grid covers a
    long right tail too.
    """
    end, centre = (-_SINH_START, 0.0) if is_symmetric else (_SKEWED_END, _SKEWED_CENTRE)
    ends = np.arcsinh((np.array([_SINH_START, end]) - centre) / _SINH_SCALE)
    angles, spacing = np.linspace(ends[0], ends[1], node_count, retstep=True)
    weights = _SINH_SCALE * np.cosh(angles) * spacing / np.sqrt(2 * np.pi)
    return np.column_stack([weights, centre + _SINH_SCALE * np.sinh(angles)])


def build_sparse_grid(dimension: int) -> FloatArray:
    """Build the symmetric grid of degree 5 that has 2 n^2 + 1 points in n dimensions.

    Beyond four dimensions, the points on the axes have small negative weights.
    """
    radius, unit = np.sqrt(dimension + 2), np.eye(dimension)
    pairs = product(combinations(unit, 2), (-1, 1), (-1, 1))
    diagonals = [radius / np.sqrt(2) * (a * first + b * second) for (first, second), a, b in pairs]
    points = np.array([np.zeros(dimension), *radius * unit, *-radius * unit, *diagonals])
    masses = [2 * radius**2, *[2 - dimension / 2] * (2 * dimension), *[1] * len(diagonals)]
    weights = np.array(masses) / radius**4 * np.exp((points**2).sum(axis=1) / 2)
    return np.column_stack([weights, points]).compress(weights != 0, axis=0)


def multiply_grids(first: FloatArray, second: FloatArray) -> FloatArray:
    """Build the product rule, whose axes are those of `first` and then those of `second`."""
    left, right = first.repeat(len(second), axis=0), np.tile(second, (len(first), 1))
    return np.column_stack([left[:, 0] * right[:, 0], left[:, 1:], right[:, 1:]])


@cache
def build_legendre_rule(node_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the Gauss-Legendre nodes and weights on (0, 1)."""
    nodes, weights = leggauss(node_count)
    return (nodes + 1) / 2, weights / 2


@cache
def build_integration_matrix(node_count: int) -> FloatArray:
    """Build the map from weighted values at Gauss-Legendre nodes to integrals up to each node."""
    nodes, weights = leggauss(node_count)
    integrals = legvander(nodes, node_count) @ legint(np.eye(node_count), lbnd=-1)
    return np.ascontiguousarray(
        integrals @ np.linalg.inv(legvander(nodes, node_count - 1)) / weights
    )


def split_intervals(
    start: FloatArray,
    end: FloatArray,
    break_points: Sequence[float],
    individual_points: Sequence[FloatArray] = (),
) -> list[FloatArray]:
    """Return the edges of the pieces of (start, end]. A piece outside it has no width.

    Each of `individual_points` broadcasts with `start`. With them, empty pieces come last.
    """
    if not len(individual_points):
        return [start, *(np.minimum(np.maximum(start, time), end) for time in break_points), end]
    points: list[float | FloatArray] = [*break_points, *individual_points]
    edges = np.sort(
        [np.where((start < x) & (x < end), x, end) for x in points],
        axis=0,
    )
    return [start, *(edge for edge in edges if (edge < end).any()), end]


def build_time_rule(
    edges: Sequence[FloatArray],
    rules: Sequence[TimeRule],
    origins: Sequence[FloatArray] = (),
) -> tuple[FloatArray, FloatArray]:
    """Return nodes and weights between consecutive `edges`, with the node as a new first axis.

    Each piece has a rule on (0, 1) and a power p. The rule is applied in t^(1/p), which removes an
    integrable singularity at 0, or else at the piece's entry in `origins`.
    """
    times, weights = [], []
    for index, ((unit_nodes, unit_weights), power) in enumerate(rules):
        lower, upper = edges[index], edges[index + 1]
        if origins:
            lower, upper = lower - origins[index], upper - origins[index]
        lower_root = lower ** (1 / power)
        width = upper ** (1 / power) - lower_root
        roots = lower_root + np.multiply.outer(unit_nodes, width)
        # A piece of no width may lie at 0, where the integrand can be undefined.
        if not upper.all():
            np.copyto(roots, 1.0, where=upper == 0)
        jacobian = roots ** (power - 1) if isinstance(power, np.ndarray) or power > 1 else 1.0
        times.append(roots * jacobian + origins[index] if origins else roots * jacobian)
        weights.append(np.multiply.outer(unit_weights, power * width) * jacobian)
    return np.concatenate(times), np.concatenate(weights)
