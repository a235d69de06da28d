"""The times at which an expression jumps or has a kink, found from its syntax tree.

Each comparison, abs(), pmax(), pmin() and cut() switches branch where a difference of its
arguments changes sign. The break points are the roots of those differences.
"""

from collections.abc import Callable, Iterator
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import Columns, FloatArray
from simstudy.formula.functions import compile_node, read_cut_breaks
from simstudy.formula.syntax import Call, Constant, Node, iterate_nodes, list_variables

_MAX_ROOT_COUNT = 100
"""An expression with more roots is treated as periodic."""
_LINEARITY_TEST_TIMES = np.array([0, 1, 0.01, 0.3, 7, 100, 1e4, 1e5])[:, None]
_COMPLEX_STEP = 1e-30
_BISECTION_COUNT = 60
"""Enough to shrink a grid interval below double precision."""


class BreakPoints(NamedTuple):
    """The fixed break points of an expression, and whether it has others."""

    times: tuple[float, ...] = ()
    """Sorted, and the same for every patient. They can be zero or negative."""
    has_unlisted_jumps: bool = False
    """Whether it also jumps at times that depend on a covariate, or that recur without end."""
    has_unlisted_kinks: bool = False
    """The same for a jump in its derivative."""


def find_break_points(root: Node) -> BreakPoints:
    """Return the break points of `root` as a function of the column `time`."""
    times: set[float] = set()
    unlisted: set[str] = set()
    for node in iterate_nodes(root):  # inner break points come first, and bracket the outer ones
        for kind, difference in _iterate_switches(node):
            variables = list_variables(difference)
            if "time" not in variables:
                continue
            roots = _find_roots(difference, times) if variables == ("time",) else None
            if roots is None or len(roots) > _MAX_ROOT_COUNT:
                unlisted.add(kind)
            else:
                times |= roots
    return BreakPoints(tuple(sorted(times)), "jump" in unlisted, "kink" in unlisted)


def find_individual_break_points(
    root: Node, covariates: Columns
) -> tuple[list[FloatArray], set[str]]:
    """Solve each switch of `root` that is linear in time, such as ``time > start``, by patient.

    Return the solutions, and whether the unsolved switches make a "jump" or a "kink".
    """
    solutions, unsolved = [], set()
    for kind, difference in chain(*map(_iterate_switches, iterate_nodes(root))):
        variables = set(list_variables(difference))
        if "time" not in variables:
            continue
        if variables == {"time"}:
            unsolved |= {kind} if len(_find_roots(difference, set())) > _MAX_ROOT_COUNT else set()
            continue
        if variables <= {"time", *covariates}:
            values = compile_node(difference)({**covariates, "time": _LINEARITY_TEST_TIMES})
            slope = values[1] - values[0]
            if np.allclose(values, values[0] + slope * _LINEARITY_TEST_TIMES, rtol=1e-6, atol=1e-9):
                solutions.append(
                    np.divide(-values[0], slope, out=np.zeros(slope.shape), where=slope != 0)
                )
                continue
        unsolved.add(kind)
    return solutions, unsolved


def find_offset_times(root: Node) -> set[float]:
    """Return the roots of each sum such as ``time - 2``, near which `root` can change fast."""
    sums = (n for n in iterate_nodes(root) if isinstance(n, Call) and n.function in ("+", "-"))
    root_sets = (_find_roots(node, set()) for node in sums if list_variables(node) == ("time",))
    return {time for roots in root_sets if len(roots) <= _MAX_ROOT_COUNT for time in roots}


def _iterate_switches(node: Node) -> Iterator[tuple[str, Node]]:
    """Yield "jump" or "kink", and an expression whose sign selects the branch of `node`."""
    match node:
        case Call("<" | "<=" | ">" | ">=", operands):
            yield "jump", Call("-", operands)
        case Call("==" | "!=" | "%in%", [*operands]):
            # Equality holds on an interval only where an operand is flat, as pmax(time - 2, 0) is.
            for child in chain(*map(iterate_nodes, operands)):
                yield from (("jump", difference) for _, difference in _iterate_switches(child))
        case Call("cut", [operand, *_]):
            for value in filter(np.isfinite, read_cut_breaks(node)):
                yield "jump", Call("-", (operand, Constant(value, str(value))))
        case Call("abs", [operand]):
            yield "kink", operand
        case Call("pmax" | "pmin", operands):
            yield from (("kink", Call("-", pair)) for pair in combinations(operands, 2))


def _find_roots(node: Node, known_times: set[float]) -> set[float]:
    """Return the times within a million of 0 at which `node` changes sign, to 12 digits."""
    evaluate = compile_node(node)
    positive = np.geomspace(1e-6, 1e6, 1201)
    grid = np.unique([*-positive, 0.0, *positive, *known_times])
    # Adding the turning points separates two roots that lie between the same grid points.
    turning_points = _bisect_sign_changes(
        lambda time: np.imag(evaluate({"time": time + _COMPLEX_STEP * 1j})), grid
    )
    grid = np.union1d(grid, turning_points)
    roots = _bisect_sign_changes(lambda time: evaluate({"time": time}), grid)
    return {round(float(f"{root:.12g}"), 14) + 0.0 for root in roots}


def _bisect_sign_changes(
    function: Callable[[FloatArray], FloatArray], grid: FloatArray
) -> FloatArray:
    signs = np.sign(function(grid))
    index = np.flatnonzero(np.abs(np.diff(signs)) > 0)  # excludes intervals that end in NaN
    low, high = grid[index], grid[index + 1]
    for _ in range(_BISECTION_COUNT if len(index) else 0):
        middle = (low + high) / 2
        is_below_root = np.sign(function(middle)) == signs[index]
        low, high = np.where(is_below_root, middle, low), np.where(is_below_root, high, middle)
    return high
