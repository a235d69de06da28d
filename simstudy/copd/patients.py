"""The patients whose FEV1 is predicted, and the notes on their predictions."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simstudy.copd.grades import GRADE_LOWER_BOUNDS, NHANES_MAX_AGE, compute_reference_fev1
from simstudy.core.arrays import BoolArray, Column, FloatArray, IntArray
from simstudy.core.copd_equations import (
    EQUATIONS,
    IPRATROPIUM_JUMP,
    LHS_AGES,
    LHS_MEAN_AND_SD,
    LHS_YEARS,
)
from simstudy.core.errors import format_list

NoteMasks = Iterable[tuple[str, BoolArray]]
"""Notes, each with a mask of the patients that it applies to."""

_MAX_SDS = 3


@dataclass(frozen=True)
class CopdPatients:
    """Validated inputs. A missing value is NaN in numbers and -1 in categories."""

    ids: Column
    covariates: dict[str, FloatArray]
    """`age`, `male`, `weight`, `height` and `oconnor`."""
    smoking: IntArray
    """Indices into `SMOKING`."""
    ethnicity: IntArray
    """Indices into `ETHNICITIES`."""
    ipratropium: BoolArray
    other_jump: FloatArray
    fev1: FloatArray
    """At baseline."""
    visit_patient: IntArray
    visit_time: FloatArray
    visit_fev1: FloatArray
    """Every measurement that a prediction may use, the baseline among them."""

    @cached_property
    def jump(self) -> FloatArray:
        """The total gain from treatments after baseline, in litres."""
        return self.other_jump + IPRATROPIUM_JUMP * self.ipratropium

    @cached_property
    def missing_inputs(self) -> dict[str, BoolArray]:
        """For each input of the equation without the O'Connor slope, the mask of missing values."""
        columns = {"age": "age", "sex": "male", "weight": "weight", "height": "height"}
        is_missing = {name: np.isnan(self.covariates[column]) for name, column in columns.items()}
        return is_missing | {"smoking": self.smoking < 0}

    @cached_property
    def equation(self) -> IntArray:
        """The index into `EQUATIONS` of the largest equation that each patient's inputs allow."""
        is_incomplete = np.any(list(self.missing_inputs.values()), axis=0)
        return np.where(is_incomplete, len(EQUATIONS) - 1, np.isnan(self.covariates["oconnor"]))

    def compute_reference_fev1(self, indices: IntArray, time: FloatArray) -> FloatArray:
        """Return the NHANES III FEV1 at the age attained at `time`. The arguments broadcast."""
        age, height, male = (self.covariates[name][indices] for name in ("age", "height", "male"))
        return compute_reference_fev1(age + time, height, male, self.ethnicity[indices])

    def iterate_extrapolation_notes(self, horizon: float) -> NoteMasks:
        """Yield the reasons for which a prediction up to `horizon` years extrapolates."""
        age, (min_age, max_age) = self.covariates["age"], LHS_AGES
        note = f"Age is outside the {min_age:g} to {max_age:g} years of the Lung Health Study."
        yield note, (age < min_age) | (age > max_age)
        percent = 100 * self.fev1 / self._baseline_reference
        is_severe = percent < GRADE_LOWER_BOUNDS[1]
        yield "FEV1 is under 50% of predicted: severe COPD.", is_severe
        percent[is_severe] = np.nan  # these have the note above already
        values = self.covariates | {"fev1": self.fev1, "percent": percent}
        names = {
            "fev1": "FEV1",
            "percent": "FEV1 as a percentage of predicted",
            "weight": "Weight",
            "height": "Height",
            "oconnor": "The O'Connor slope",
        }
        for column, name in names.items():
            mean, sd = LHS_MEAN_AND_SD[column]
            note = f"{name} is over {_MAX_SDS} SDs from the Lung Health Study's mean of {mean:g}."
            yield note, np.abs(values[column] - mean) > _MAX_SDS * sd
        exceeds_follow_up = np.full(len(age), horizon > LHS_YEARS)
        exceeds_follow_up[self.visit_patient[np.abs(self.visit_time) > LHS_YEARS]] = True
        yield f"The equations cover only {LHS_YEARS:g} years.", exceeds_follow_up
        yield f"NHANES III covers ages only up to {NHANES_MAX_AGE}.", age + horizon > NHANES_MAX_AGE

    def iterate_missing_input_notes(self) -> NoteMasks:
        """Yield the consequences of missing inputs."""
        patterns = 2 ** np.arange(len(self.missing_inputs)) @ np.array(
            list(self.missing_inputs.values())
        )
        for bits in np.flatnonzero(np.bincount(patterns)).tolist():
            names = [name for index, name in enumerate(self.missing_inputs) if bits >> index & 1]
            if 0 < len(names) < len(self.missing_inputs):
                yield f"Without {format_list(names)}, only FEV1 is used.", patterns == bits
        has_no_grades = np.isnan(self._baseline_reference)
        yield "Grades need age, sex, height and one of the NHANES III ethnic groups.", has_no_grades
        borrows_jump = self.ipratropium & (self.equation > 0)
        yield "The jump for ipratropium is taken from the full equation.", borrows_jump

    @cached_property
    def _baseline_reference(self) -> FloatArray:
        return self.compute_reference_fev1(np.arange(len(self.ids)), np.zeros(1))
