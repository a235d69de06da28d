"""The time-dependent columns of a Cox model, and the intervals between their discontinuities."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.formula.break_points import find_individual_break_points
from simstudy.formula.design import IndexedColumns
from simstudy.formula.factor import Factor
from simstudy.formula.syntax import Call, Node
from simstudy.models.time_parts import IndividualTimes

_SWITCH_MARGIN = 3e-9  # relative; just beyond the tolerance for tied event times


@dataclass(frozen=True, eq=False)
class Intervals:
    """Counting-process rows, sorted by patient and `start`.

    Each lasts from just after `start` until the patient's next row, or the end of follow-up.
    """

    patient: IntArray
    start: FloatArray

    @classmethod
    def from_changes(
        cls, start: FloatArray, end: FloatArray, changes: Sequence[IndividualTimes]
    ) -> Self:
        """Split each patient's risk period (`start`, `end`] at `changes`."""
        if not changes:
            return cls(np.arange(len(start)), start)
        at_risk = np.flatnonzero(start < end)
        groups = [at_risk + 1j * start[at_risk]]  # complex keys sort by patient and then by time
        for patient, time in changes:
            is_inside = (start[patient] < time) & (time < end[patient])
            groups.append(patient[is_inside] + 1j * time[is_inside])
        keys = np.sort(np.concatenate(groups), kind="stable")
        keys = keys[np.diff(keys, prepend=-1) != 0]
        return cls(keys.real.astype(np.int64), keys.imag)

    @cached_property
    def sort_keys(self) -> np.typing.NDArray[np.complex128]:
        return self.patient + 1j * self.start

    def get_covariates(self, cohort: Cohort) -> Columns:
        """Return the value of each covariate within each row."""
        return IndexedColumns(cohort.get_covariates(), self.patient, {"time": self.start})


type Trajectory = Callable[[IntArray, FloatArray], FloatArray]
"""Evaluates a column at row indices and times, which broadcast."""


class TimeDependentColumn(NamedTuple):
    """A covariate of the Cox model whose value depends on time."""

    bind: Callable[[Intervals], Trajectory]
    """Returns the trajectory on rows that are split at `changes`."""
    changes: Sequence[IndividualTimes] = ()
    """The known discontinuities that differ between patients."""
    breaks: Sequence[float] = ()
    """The known discontinuities and knots that all patients share."""
    is_step: bool = False
    """Whether it is constant between `changes`."""
    intervals: Intervals | None = None
    """Rows that suit a model with no other time-dependent column."""

    @classmethod
    def from_constants(cls, value: FloatArray) -> Self:
        """Hold one `value` for each patient."""
        return cls(lambda rows: lambda index, _: value[rows.patient[index]], is_step=True)

    @classmethod
    def from_steps(cls, patient: IntArray, time: FloatArray, value: FloatArray) -> Self:
        """Hold each value from just after its `time`. No risk period starts before the first."""
        steps = Intervals(patient, time)

        def bind(rows: Intervals) -> Trajectory:
            by_row = value
            if rows is not steps:
                by_row = value[steps.sort_keys.searchsorted(rows.sort_keys, "right") - 1]
            return lambda index, _: by_row[index]

        return cls(bind, [(patient, time)], is_step=True, intervals=steps)

    @classmethod
    def from_factors(
        cls, bind: Callable[[Intervals], Trajectory], factors: Iterable[Factor], cohort: Cohort
    ) -> Self:
        """Derive the discontinuities of a function of `factors` from their expressions."""
        changes: list[IndividualTimes] = []
        breaks: list[float] = []
        variables: set[str] = set()
        is_step = True
        for factor in dict.fromkeys(factors):
            expression = factor.expression
            variables.update(expression.variables)
            if "time" not in expression.variables:
                continue
            points = expression.break_points
            breaks += [*points.times, *(factor.knots if len(expression.variables) == 1 else ())]
            is_switch = False
            if points.has_unlisted_jumps or points.has_unlisted_kinks:
                roots, unsolved = find_individual_break_points(expression.node, cohort.covariates)
                is_switch = _is_inequality(expression.node) and not (unsolved or points.times)
                # An event at a root gets a row of its own, as `>` and `>=` differ there.
                roots += [times * (1 - _SWITCH_MARGIN) for times in roots]
                changes += [(np.arange(len(times)), times) for times in roots]
            is_step &= is_switch
        paths = cohort.covariate_paths
        changes += [paths[name].list_changes() for name in variables.intersection(paths)]
        return cls(bind, changes, breaks, is_step)


def _is_inequality(node: Node) -> bool:
    match node:
        case Call("I", [operand]):
            return _is_inequality(operand)
        case Call("<" | "<=" | ">" | ">="):
            return True
    return False
