"""The sequence of ever finer quadrature rules that fitting, prediction and diagnostics share."""

import math
from functools import cache
from typing import NamedTuple

from simstudy.core.arrays import FloatArray
from simstudy.numerics.quadrature import (
    build_hermite_grid,
    build_sinh_grid,
    build_sparse_grid,
    multiply_grids,
)

SPARSE_NODE_COUNT = 3
"""The sparse grid has the degree of this many nodes on each axis."""
_MAX_HERMITE_NODES = 15  # an integrand that needs more is skewed, and suits the sinh rule
_MAX_GRID_POINTS = 500_000
_MIN_POWER = 3
_TRANSFORMED_SHAPE = 2.5  # in t^(1/power), a baseline near 0 is at least as smooth as this Weibull
_MIN_SHAPE = 0.1


class QuadratureRule(NamedTuple):
    """Numbers of nodes over the random effects and over time."""

    principal_nodes: int
    """On the axis along which a patient's hazard varies most."""
    entry_nodes: int
    """The same for survival to entry, an integrand that no measurement narrows."""
    other_nodes: tuple[int, ...]
    """On the next axes, in decreasing order of variation. A sparse grid covers any others."""
    time_nodes: int


RULES = (
    QuadratureRule(3, 9, (3,), 6),
    QuadratureRule(5, 17, (4, 4), 10),
    QuadratureRule(9, 31, (5, 4, 3), 15),
    QuadratureRule(15, 51, (7, 6, 5), 21),
    QuadratureRule(41, 81, (11, 9, 7), 30),
    QuadratureRule(81, 121, (15, 13, 11), 43),
    QuadratureRule(161, 161, (31, 17, 13), 61),
)


@cache
def build_grid(
    rule: QuadratureRule, rank: int, at_entry: bool = False, has_measurement_rows: bool = False
) -> FloatArray:
    """Return the points of `rule` in `rank` dimensions: a row is a weight and then coordinates.

    Hazards alone cut off the integrand's right tail, but measurement rows can make it heavy.
    """
    others = rule.other_nodes[: rank - 1]
    if at_entry or rule.principal_nodes <= _MAX_HERMITE_NODES:
        grid = build_hermite_grid((rule.entry_nodes if at_entry else rule.principal_nodes, *others))
    else:
        grid = build_sinh_grid(rule.principal_nodes, is_symmetric=has_measurement_rows)
        grid = multiply_grids(grid, build_hermite_grid(others)) if others else grid
    remaining = rank - 1 - len(others)
    return multiply_grids(grid, build_sparse_grid(remaining)) if remaining else grid


@cache
def select_rules(rank: int, min_nodes: int = 1) -> tuple[QuadratureRule, ...]:
    """Return the affordable rules in `rank` dimensions with `min_nodes` on each of four axes."""
    rules = [rule for rule in RULES if rule.other_nodes[0] >= min_nodes]
    if min_nodes > RULES[0].other_nodes[0]:
        padded = ((*rule.other_nodes, 0, 0)[:3] for rule in rules)
        counts = [tuple(max(count, min_nodes) for count in node_counts) for node_counts in padded]
        rules = [
            rule._replace(other_nodes=node_counts)
            for rule, node_counts in zip(rules, counts, strict=True)
        ]
    return *rules[:2], *(rule for rule in rules[2:] if is_affordable(rule, rank))


def is_affordable(rule: QuadratureRule, rank: int) -> bool:
    sparse_count = 2 * max(rank - 1 - len(rule.other_nodes), 0) ** 2 + 1
    product_count = rule.principal_nodes * math.prod(rule.other_nodes[: rank - 1])
    return product_count * sparse_count <= _MAX_GRID_POINTS


def choose_power(shape: float | None) -> int:
    """Return the root of time in which to integrate a hazard that starts as t^(shape - 1)."""
    if shape is None:
        return 1
    return max(_MIN_POWER, round(_TRANSFORMED_SHAPE / max(shape, _MIN_SHAPE)))
