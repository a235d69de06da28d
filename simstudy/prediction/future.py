"""Covariates after a landmark time: held at their last value, or as `future_covariates` gives."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, Column, Columns, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, format_list
from simstudy.core.step_function import StepFunction
from simstudy.formula.break_points import find_individual_break_points
from simstudy.formula.design import evaluate_products
from simstudy.formula.expression import Expression
from simstudy.io.cohorts.layout import format_option
from simstudy.prediction.training import FittedModel, get_covariate_names, get_designs

ROUNDING_FACTOR = 1 + 1e-12
"""Keeps a visit or a change that is at the landmark up to rounding error."""
NEVER = 1e9
"""The change time of a change that has not happened. It is finite, so that 0 times it is 0."""
FUTURE_OPTION = format_option("future_covariates")


@dataclass(frozen=True, eq=False, repr=False)
class PlannedCohort(Cohort):
    """A cohort with the future values that the user gave."""

    plans: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """By covariate: rows with `id`, `value` and, for a time-varying covariate, `time`."""


def hold_covariates(model: FittedModel, cohort: Cohort, landmarks: FloatArray) -> Cohort:
    """Discard what `model`'s covariates record after `landmarks`, and apply the cohort's plans.

    Raises
    ------
    InputError
        If a covariate has no value by a landmark, or a plan contradicts the history.
    """
    paths = {}
    for name in cohort.covariate_paths.keys() & get_covariate_names(model):
        path = cohort.covariate_paths[name].truncate(landmarks * ROUNDING_FACTOR)
        if (is_late := path.time > landmarks[path.patient_index] * ROUNDING_FACTOR).any():
            raise InputError(
                f"'{name}' has no value at or before the landmark time for "
                f"{format_patients(cohort, path.patient_index[is_late])}. Add an earlier row to "
                f"{format_option('time_varying')}."
            )
        paths[name] = _append_plan(cohort, name, path, landmarks)
    covariates = {**cohort.covariates, **_hold_change_times(model, cohort, landmarks)}
    return replace(cohort, covariates=covariates, covariate_paths=paths)


def find_change_times(model: FittedModel, covariates: Columns) -> dict[str, FloatArray]:
    """Find the columns that record when a term changes, as `start` does in ``I(time > start)``.

    Return the time at which each patient's value becomes known. A break point increases with such
    a column. It decreases with an age, as in ``I(age + time > 18)``, which is known in advance.
    """
    known_times: dict[str, FloatArray] = {}
    for expression in (x.expression for design in get_designs(model) for x in design.factors):
        break_points = expression.break_points
        if not (break_points.has_unlisted_jumps or break_points.has_unlisted_kinks):
            continue
        columns = {name: covariates[name] for name in expression.variables if name in covariates}
        numeric = [name for name, values in columns.items() if values.dtype.kind in "fiu"]
        roots = _solve_break_points(expression, columns)
        # In `time > start + 0.5`, `start` is known 0.5 before the break point.
        delays = _solve_break_points(expression, columns | {x: 0 * columns[x] for x in numeric})
        for name in numeric:
            shifted = _solve_break_points(expression, columns | {name: columns[name] + 1})
            for root, delay, shifted_root in zip(roots, delays, shifted, strict=False):
                if (shifted_root > root).any():
                    time = root - np.maximum(delay, 0)
                    known_times[name] = np.minimum(time, known_times.get(name, np.inf))
    return known_times


def format_patients(cohort: Cohort, selection: Column) -> str:
    """Return the ids that a mask or indices select, as a phrase for a message."""
    ids = dict.fromkeys(cohort.ids[selection].tolist())
    return f"patient{'s' * (len(ids) > 1)} {format_list(ids)}"


def _solve_break_points(expression: Expression, columns: Columns) -> list[FloatArray]:
    with np.errstate(all="ignore"):
        return find_individual_break_points(expression.node, columns)[0]


def _get_plan(cohort: Cohort, name: str) -> pd.DataFrame | None:
    """Return the planned rows of the covariate `name`, with their `patient_index`."""
    if not (isinstance(cohort, PlannedCohort) and name in cohort.plans):
        return None
    patients = pd.DataFrame({"id": cohort.ids, "patient_index": np.arange(len(cohort))})
    return patients.merge(cohort.plans[name], on="id")


def _append_plan(
    cohort: Cohort, name: str, history: StepFunction, landmarks: FloatArray
) -> StepFunction:
    if (plan := _get_plan(cohort, name)) is None:
        return history
    index, time, values = (plan[key].to_numpy() for key in ("patient_index", "time", "value"))
    is_past = time * ROUNDING_FACTOR < landmarks[index]
    _check_plan(cohort, name, index[is_past & (values != history.evaluate(index, time))])
    # A change that is planned for the landmark itself comes after the visit at that time.
    time = np.maximum(time, landmarks[index] * ROUNDING_FACTOR + 1e-12)
    index = np.append(history.patient_index, index[~is_past])
    time = np.append(history.time, time[~is_past])
    order = np.lexsort((time, index))
    return StepFunction(
        index[order], time[order], np.append(history.values, values[~is_past])[order]
    )


def _hold_change_times(
    model: FittedModel, cohort: Cohort, landmarks: FloatArray
) -> dict[str, Column]:
    """Replace each change time that is not known by the landmark with its plan, or `NEVER`."""
    held = {}
    for name, known_time in find_change_times(model, cohort.covariates).items():
        is_known, recorded = known_time <= landmarks * ROUNDING_FACTOR, cohort.covariates[name]
        held[name] = values = np.where(is_known, recorded, NEVER)
        if (plan := _get_plan(cohort, name)) is not None:
            index = plan["patient_index"].to_numpy()
            values[index] = plan["value"]
            planned_time = find_change_times(model, {**cohort.covariates, name: values})[name]
            is_past = is_known | (planned_time * ROUNDING_FACTOR < landmarks)
            _check_plan(cohort, name, index[(is_past & (values != recorded))[index]])
        _check_history_independence(model, cohort, name, values == NEVER, landmarks)
    return held


def _check_plan(cohort: Cohort, name: str, conflicting_indices: Collection[int]) -> None:
    if len(conflicting_indices):
        raise InputError(
            f"{FUTURE_OPTION} changes '{name}' before the landmark time for "
            f"{format_patients(cohort, np.asarray(conflicting_indices))}. Its times must be on the "
            "fit's time scale, as `now` is, and it cannot change a patient's history."
        )


def _check_history_independence(
    model: FittedModel, cohort: Cohort, name: str, is_hidden: BoolArray, landmarks: FloatArray
) -> None:
    """Refuse a term, such as ``abs(time - start)``, that needs a change time before it occurs."""
    if not len(index := np.flatnonzero(is_hidden)):
        return
    columns = {key: values[index] for key, values in cohort.covariates.items()}
    columns |= {
        key: x.evaluate(index, landmarks[index]) for key, x in cohort.covariate_paths.items()
    }
    columns["time"] = landmarks[index]
    hidden_columns = columns | {name: np.full(len(index), NEVER)}
    for design in get_designs(model):
        for term, product in zip(design.names, design.products, strict=True):
            if not any(name in factor.expression.variables for factor, _ in product):
                continue
            with np.errstate(all="ignore"):
                recorded, hidden = (
                    evaluate_products((product,), x)[0] for x in (columns, hidden_columns)
                )
            if np.any(differs := recorded != hidden):
                patients = format_patients(cohort, index[differs])
                raise InputError(
                    f"'{name}' is after the landmark time for {patients}, but the term '{term}' "
                    "needs its value before then. If it is known in advance, give it in "
                    f"{FUTURE_OPTION}."
                )
