"""The factors of design columns that vary in time, and the times at which they are not smooth."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.step_function import Covariates, StepFunction
from simstudy.formula.design import IndexedColumns, Product, evaluate_products

type IndividualTimes = tuple[IntArray, FloatArray]
"""Patient indices, and a time for each. A patient may have any number."""


class TimeParts(NamedTuple):
    """Time parts of columns, bound to the patients at `patient_index`."""

    products: tuple[Product, ...]
    covariates: Covariates
    patient_index: IntArray

    def evaluate(self, time: Any) -> list[Any]:
        columns = IndexedColumns(self.covariates, self.patient_index, {"time": time})
        return evaluate_products(self.products, columns)


def find_common_break_points(parts: Iterable[Product]) -> set[float]:
    """Return the positive times at which a part jumps or has a kink for every patient."""
    factors = (factor for part in parts for factor, _ in part)
    return {time for factor in factors for time in factor.expression.break_points.times if time > 0}


def find_individual_break_points(
    parts: Iterable[Product], covariates: Covariates, is_differentiated: bool = False
) -> list[IndividualTimes]:
    """Return the changes of time-varying covariates, and roots such as that of ``time > start``."""
    fixed = {name: x for name, x in covariates.items() if not isinstance(x, StepFunction)}
    factors = {factor for part in parts for factor, _ in part}
    roots = (
        x
        for factor in factors
        for x in factor.find_individual_break_points(fixed, is_differentiated)
    )
    paths = (covariates.get(name) for name in {v for x in factors for v in x.expression.variables})
    changes = [path.list_changes() for path in paths if isinstance(path, StepFunction)]
    return [*((np.arange(len(times)), times) for times in roots), *changes]


def merge_times(groups: list[IndividualTimes]) -> IndividualTimes:
    """Return the distinct pairs of patient and positive time, sorted."""
    if not groups:
        return np.empty(0, np.int64), np.empty(0)
    keys = np.unique(np.concatenate([index + 1j * time for index, time in groups]))
    keys = keys[keys.imag > 0]
    return keys.real.astype(np.int64), keys.imag


def pad_times(merged: IndividualTimes, patient_index: IntArray) -> list[FloatArray]:
    """Return the first, second and later time of the patients at `patient_index`, or infinity."""
    if not len(merged[0]):
        return []
    starts, ends = (np.searchsorted(merged[0], patient_index, side) for side in ("left", "right"))
    times = np.append(merged[1], np.inf)
    return [
        times[np.where(starts + k < ends, starts + k, -1)]
        for k in range((ends - starts).max(initial=0))
    ]
