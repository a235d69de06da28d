"""Discontinuation of treatment, after which a patient has the terms of the control arm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from simstudy.core.arrays import Column, FloatArray, IntArray
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.estimands import ArmLevel
from simstudy.simulation.distributions import Sampler, VariableSpec
from simstudy.simulation.terms import TermSum


def validate_arm(covariates: Mapping[str, Sampler], treatment: str, level: ArmLevel) -> None:
    """Raise `InputError` unless `treatment` is a fixed covariate that can equal `level`."""
    if treatment not in covariates:
        raise InputError(
            f"treatment: there is no fixed covariate '{treatment}'. "
            + suggest_choice(treatment, covariates)
        )
    if not isinstance(spec := covariates[treatment], VariableSpec):
        return
    if spec.distribution == "categorical":
        is_valid = level in spec.categories
    else:
        values = [float(category) for category in spec.categories]
        is_valid = not isinstance(level, str) and (level in values or not values)
    if not is_valid:
        choices = ", ".join(spec.categories) or "the numbers"
        raise InputError(f"{level!r} is not a level of '{treatment}'. Choose from {choices}.")


def fill_level(level: ArmLevel, size: int) -> Column:
    """Return a covariate that is `level` for every patient."""
    return np.full(size, level, dtype=object if isinstance(level, str) else float)


@dataclass(frozen=True, eq=False)
class DiscontinuedSum:
    """A sum of terms that is `assigned` before each patient's `stop`, and then `control`."""

    assigned: TermSum
    control: TermSum
    stop: FloatArray
    keeps_difference: bool
    """Whether the difference between the two sums at `stop` remains afterwards."""

    def evaluate(self, patient: IntArray, time: FloatArray) -> Any:
        control = self.control.evaluate(patient, time)
        if not self.keeps_difference:
            assigned = self.assigned.evaluate(patient, time)
            return np.where(time < self.stop[patient], assigned, control)
        last_time = np.minimum(time, self.stop[patient])
        assigned = self.assigned.evaluate(patient, last_time)
        return control + (assigned - self.control.evaluate(patient, last_time))

    def differentiate(self, patient: IntArray, time: FloatArray) -> Any:
        return np.where(
            time < self.stop[patient],
            self.assigned.differentiate(patient, time),
            self.control.differentiate(patient, time),
        )
