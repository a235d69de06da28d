"""Time-varying covariates that switch between 0 and 1 at times drawn for each patient."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import field_validator

from simstudy.core.arrays import Columns, FloatArray
from simstudy.core.errors import InputError
from simstudy.core.options import Options
from simstudy.core.step_function import StepFunction
from simstudy.simulation.distributions import ConstantOrVariable, VariableSpec, validate_array


class SwitchSpec(Options):
    """An exogenous covariate that is 1 from `start` for `duration`, and otherwise 0."""

    start: ConstantOrVariable
    """The time since entry. It can be negative."""
    probability: float | str = 1.0
    """The probability of ever starting: a number, or a formula of the fixed covariates."""
    duration: ConstantOrVariable | None = None
    """The time until the covariate returns to 0; by default, it never does."""
    fixed_columns: tuple[Literal["at_entry", "ever"], ...] = ()
    """Summaries that the cohort also has as fixed covariates, for misspecified analyses."""

    @field_validator("probability")
    @classmethod
    def _validate_probability(cls, value: float | str) -> float | str:
        VariableSpec.parse({"distribution": "bernoulli", "p": value})
        return value

    @property
    def variables(self) -> dict[str, VariableSpec]:
        """The random variables, by key."""
        starts = VariableSpec(distribution="bernoulli", p=self.probability)
        variables = {"start": self.start, "probability": starts, "duration": self.duration}
        return {key: spec for key, spec in variables.items() if spec is not None}

    def name_fixed_columns(self, name: str) -> dict[str, str]:
        """Return the summary in each fixed column of the covariate `name`, by column name."""
        return {f"{name}_{summary}": summary for summary in self.fixed_columns}


def draw_intervals(
    switches: Mapping[str, SwitchSpec],
    rng: np.random.Generator,
    covariates: Columns,
    entry: FloatArray,
) -> dict[str, FloatArray]:
    """Draw each patient's [start, stop) for each covariate. A switch that never occurs is inf."""
    intervals, size = {}, len(entry)
    for name, switch in switches.items():
        values = {
            key: validate_array(spec(rng, size, covariates), (size,), f"time_varying.{name}.{key}")
            for key, spec in switch.variables.items()
        }
        duration = values.get("duration", np.inf)
        if np.min(duration) < 0:
            raise InputError(f"time_varying.{name}.duration: use a non-negative distribution.")
        start = np.where(values["probability"], entry + values["start"], np.inf)
        intervals[name] = np.column_stack([start, start + duration])
    return intervals


def build_path(intervals: FloatArray) -> StepFunction:
    """Return the indicator of each patient's [start, stop), from time 0."""
    start, stop = intervals[:, :1], intervals[:, 1:]
    times = np.column_stack([np.zeros(len(intervals)), intervals])
    is_row = (times > 0) & np.isfinite(times) & (start < stop)
    is_row[:, 0] = True
    values = ((start <= times) & (times < stop)).astype(float)
    return StepFunction(np.nonzero(is_row)[0], times[is_row], values[is_row])


def compute_fixed_columns(
    switches: Mapping[str, SwitchSpec], paths: Mapping[str, StepFunction], entry: FloatArray
) -> dict[str, FloatArray]:
    """Return the `fixed_columns` of `paths`, which are truncated at the end of follow-up."""
    columns = {}
    for name, switch in switches.items():
        path = paths[name]
        for column, summary in switch.name_fixed_columns(name).items():
            if summary == "at_entry":
                values = path.evaluate(np.arange(len(entry)), entry)
            else:
                values = np.bincount(path.patient_index, path.values) > 0
            columns[column] = values.astype(float)
    return columns
