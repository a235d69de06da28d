"""Scenario covariates for columns that hold an onset, such as `start` in ``I(time > start)``.

An onset after the end of follow-up was never recorded, so the column's own distribution has too
few of them. It is treated as a right-censored delay since entry, or since an earlier onset.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.formula.break_points import find_individual_break_points
from simstudy.formula.design import Design
from simstudy.formula.expression import Expression
from simstudy.study.empirical_design import estimate_delay, estimate_distribution

type _Coefficients = Mapping[str, float]
"""A linear function of columns. The key "" holds its intercept."""

_NEVER = 1000
"""The delay of an onset that does not occur, as a multiple of the longest follow-up."""


@dataclass(frozen=True, eq=False)
class _Onset:
    """A time at which a term switches: as a function of columns, and for each patient."""

    coefficients: _Coefficients
    time: FloatArray


def estimate_onset_columns(
    cohort: Cohort, designs: Sequence[Design], names: Mapping[str, str]
) -> dict[str, Any]:
    """Return the scenario keys that draw each onset column. `names` renames the covariates."""
    entry = cohort.entry_times
    entry_columns = [n for n in names if np.array_equal(cohort.covariates.get(n, ()), entry)]
    keys: dict[str, Any] = {}
    origins = [_Onset({}, entry)]
    if entry.any() and entry_columns:
        origins = [_Onset({names[entry_columns[-1]]: 1.0}, entry)]
    elif entry.any():
        name = _choose_unused_name("entry_time", names)
        origins = [_Onset({name: 1.0}, entry)]
        keys["entry"] = {"distribution": "formula", "value": name}
        keys[f"covariates.{name}"] = estimate_distribution(entry) | {"hidden": True}
    for column, onset in _select_onsets(cohort, designs, entry_columns):
        is_observed = onset.time < cohort.time
        later_origins = (x for x in origins[:0:-1] if (x.time <= onset.time)[is_observed].all())
        origin = next(later_origins, origins[0])
        has_origin = origin.time < cohort.time
        delay = np.minimum(onset.time, cohort.time)[has_origin] - origin.time[has_origin]
        never = _NEVER * float((cohort.time - entry).max())
        distribution = estimate_delay(delay, is_observed[has_origin], never)
        renamed = {name and names[name]: value for name, value in onset.coefficients.items()}
        delay_name = _choose_unused_name(f"{names[column]}_delay", names)
        formula = _solve_for_column(names[column], renamed, {**origin.coefficients, delay_name: 1})
        if formula == delay_name:
            keys[f"covariates.{names[column]}"] = distribution
        else:
            keys[f"covariates.{delay_name}"] = distribution | {"hidden": True}
            keys[f"covariates.{names[column]}"] = {"distribution": "formula", "value": formula}
        origins.append(_Onset(renamed, onset.time))
    return keys if len(origins) > 1 else {}


def _select_onsets(
    cohort: Cohort, designs: Sequence[Design], entry_columns: Sequence[str]
) -> Iterator[tuple[str, _Onset]]:
    """Yield each onset with its column. One that another can follow comes before that other."""
    expressions = dict.fromkeys(x.expression for design in designs for x in design.factors)
    onsets = [onset for x in expressions for onset in _find_onsets(x, cohort)]
    onsets.sort(key=lambda onset: np.minimum(onset.time, cohort.time).sum())
    used = {"", *entry_columns}
    for onset in onsets:
        candidates = [
            name
            for name, coefficient in onset.coefficients.items()
            if name not in used
            and coefficient > 0
            and _is_unused_before(onset, name, cohort, designs)
        ]
        if candidates and (onset.time < cohort.time).any():
            used.update(onset.coefficients)
            yield candidates[-1], onset


def _find_onsets(expression: Expression, cohort: Cohort) -> Iterator[_Onset]:
    """Yield the break points of `expression` that are linear in numeric fixed covariates."""
    columns = [
        name
        for name in expression.variables
        if name in cohort.covariates and cohort.covariates[name].dtype.kind == "f"
    ]
    if not columns or "time" not in expression.variables:
        return
    # The origin and the unit vectors give the coefficients, and the last point tests linearity.
    last_point = np.sqrt(np.arange(len(columns)) + 2)
    points = np.vstack([np.zeros(len(columns)), np.eye(len(columns)), last_point])
    with np.errstate(all="ignore"):
        solutions, _ = find_individual_break_points(
            expression.node, dict(zip(columns, points.T, strict=True))
        )
    for solution in solutions:
        intercept, slopes = solution[0], solution[1:-1] - solution[0]
        if np.isclose(intercept + slopes @ last_point, solution[-1]):
            pairs = zip(columns, slopes.tolist(), strict=True)
            coefficients = {name: float(f"{slope:.9g}") for name, slope in pairs if slope}
            time = sum(slope * cohort.covariates[name] for name, slope in coefficients.items())
            yield _Onset(coefficients | {"": float(intercept)}, np.asarray(time + intercept))


def _is_unused_before(onset: _Onset, name: str, cohort: Cohort, designs: Sequence[Design]) -> bool:
    """Return whether the model ignores the value of column `name` until `onset`."""
    patient_index = np.flatnonzero(onset.time > cohort.time)
    covariates = cohort.get_covariates()
    postponed = cohort.covariates[name] + cohort.time.max() / onset.coefficients[name]
    time = cohort.time[patient_index]
    return all(
        np.allclose(
            design.evaluate_over_time(covariates, patient_index, time),
            design.evaluate_over_time({**covariates, name: postponed}, patient_index, time),
        )
        for design in designs
    )


def _solve_for_column(name: str, left: _Coefficients, right: _Coefficients) -> str:
    """Return the formula for column `name` under which `left` equals `right`."""
    weights = {
        column: weight
        for column in {**right, **left}
        if column != name and (weight := (right.get(column, 0) - left.get(column, 0)) / left[name])
    }
    return " + ".join(
        column if column and weight == 1 else " * ".join(filter(None, [repr(weight), column]))
        for column, weight in weights.items()
    )


def _choose_unused_name(name: str, names: Mapping[str, str]) -> str:
    while name in names.values():
        name += "_"
    return name
