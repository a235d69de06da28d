"""Markers' measurements as step functions of time."""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.model import Model
from simstudy.formula.parser import split_formula
from simstudy.models.longitudinal import evaluate_response, get_censoring, select_measured_visits


class MarkerSteps(NamedTuple):
    """One marker's values, sorted by patient and time."""

    patient: IntArray
    time: FloatArray
    value: FloatArray

    @classmethod
    def from_visits(cls, visits: Cohort, value: FloatArray) -> Self:
        """Average the values at one time, and move screening visits onto the entry time."""
        patient, time = visits.visit_patient, visits.visit_time
        is_new = (time[1:] != time[:-1]) | (patient[1:] != patient[:-1])
        if not is_new.all():
            first_rows = np.flatnonzero(np.append(True, is_new))
            value = np.add.reduceat(value, first_rows) / np.diff(first_rows, append=len(time))
            patient, time = patient[first_rows], time[first_rows]
        entry = 0.0 if visits.entry is None else visits.entry[patient]
        return cls(patient, np.maximum(time, entry), value)

    @classmethod
    def from_response(cls, response: str, cohort: Cohort) -> Self:
        """Read the measurements of the left-hand side of a marker formula."""
        if cohort.censoring and get_censoring(response, cohort) is not None:
            raise InputError(
                f"'{response}' has values past a detection limit, which only the joint model fits."
            )
        visits = select_measured_visits(response, cohort)
        return cls.from_visits(visits, evaluate_response(response, visits))

    def select_first(self, column: FloatArray, patient_count: int, default: float) -> FloatArray:
        """Return `column` at each patient's first row, or `default` without one."""
        is_first = np.ones(len(self.patient), bool)
        np.not_equal(self.patient[1:], self.patient[:-1], out=is_first[1:])
        (first_rows,) = is_first.nonzero()
        result = np.full(patient_count, default)
        result[self.patient[first_rows]] = column[first_rows]
        return result


def list_responses(model: Model) -> list[str]:
    """Return the left-hand side of each marker formula."""
    return [split_formula(marker.formula)[0] for marker in model.markers.values()]


def read_measurements(model: Model, cohort: Cohort) -> dict[str, MarkerSteps]:
    """Return each marker's measurements."""
    return {name: MarkerSteps.from_response(name, cohort) for name in list_responses(model)}


def find_risk_start(cohort: Cohort, steps: Mapping[str, MarkerSteps]) -> FloatArray:
    """Return the time by which each patient has a value of every marker, or infinity."""
    times = [rows.select_first(rows.time, len(cohort), np.inf) for rows in steps.values()]
    return reduce(np.maximum, times)
