"""One cohort: patients, their visits and, if simulated, their latent trajectories."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
lazy import pandas as pd

from simstudy.core.arrays import BoolArray, Column, Columns, FloatArray, IntArray
from simstudy.core.model import Model
from simstudy.core.step_function import Covariates, StepFunction, select_grouped_rows


class CohortSimulator(Protocol):
    """A source of simulated cohorts."""

    def simulate(self, rng: np.random.Generator) -> Cohort:
        """Draw one cohort, with its `model` and `truth`."""


class CohortTruth(Protocol):
    """The latent state of a simulated cohort."""

    @property
    def generator(self) -> CohortSimulator:
        """The source of the cohort, which can simulate new patients."""

    def latent(self, patient: IntArray, time: FloatArray) -> FloatArray:
        """Evaluate the true marker at patient indices and times, which broadcast."""


@dataclass(frozen=True, eq=False)
class Recurrences:
    """Recurrent events, such as exacerbations, sorted by patient and time."""

    patient_index: IntArray
    time: FloatArray
    end: FloatArray
    """The end of the episode, or `time` if it has no duration. It may be after the end of
    follow-up. The patient is not at risk on (time, end]."""

    def __post_init__(self) -> None:
        for array in (self.patient_index, self.time, self.end):
            array.flags.writeable = False  # every estimator must see the same data

    def __len__(self) -> int:
        return len(self.time)

    def select_patients(self, indices: IntArray) -> Recurrences:
        """Return the events of the patients at `indices`, which may repeat."""
        offsets = np.searchsorted(self.patient_index, np.arange(np.max(indices, initial=0) + 2))
        patient_index, rows = select_grouped_rows(offsets, indices)
        return Recurrences(patient_index, self.time[rows], self.end[rows])


@dataclass(frozen=True, eq=False)
class Cohort:
    """Validated, read-only arrays. `patients` and `visits` give them as DataFrames.

    Visits are sorted by patient and then time, and each has at least one marker; NaN is missing
    for that marker only. None is after the end of follow-up, but screening visits may be before
    entry or time 0.
    """

    ids: Column
    time: FloatArray
    """The end of each patient's follow-up."""
    status: IntArray
    """0 when censored, and k when follow-up ends in ``causes[k - 1]``."""
    covariates: Columns
    visit_patient: IntArray
    """For each visit, the index of its patient in `ids`."""
    visit_time: FloatArray
    measurements: Columns
    """The marker, and any other column that changes from visit to visit."""
    causes: tuple[str, ...] = ("event",)
    """The names of the terminal event's causes."""
    entry: FloatArray | None = None
    """The left-truncation times; None if all patients enter at time 0."""
    dropout_time: FloatArray | None = None
    """The end of follow-up by spirometry: the time of dropout, or else `time`."""
    dropout: BoolArray | None = None
    model: Model | None = None
    """The formulas that estimators use unless they are given their own."""
    truth: CohortTruth | None = field(default=None, repr=False)
    """The latent state of a simulated cohort. An estimator gets it only with `needs_truth`."""
    notes: tuple[str, ...] = ()
    """Exclusions and assumptions made while reading, which a fit repeats."""
    read_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The `CohortLayout` options that the user gave, as JSON values, for a saved fit to keep."""
    covariate_paths: Mapping[str, StepFunction] = field(default_factory=dict, repr=False)
    """The time-varying covariates. `time_varying` gives them as a DataFrame."""
    recurrences: Recurrences | None = field(default=None, repr=False)
    """The recurrent events, if recorded. `recurrent_events` gives them as a DataFrame."""
    censoring: Columns = field(default_factory=dict, repr=False)
    """For each measurement with censored values, an int8 for each visit: -1 if the true value is
    below the stored one, 1 if it is above, and 0 if the stored one is exact."""

    def __post_init__(self) -> None:
        columns = (*self.covariates.values(), *self.measurements.values(), *self.censoring.values())
        for value in (*vars(self).values(), *columns):
            if isinstance(value, np.ndarray):
                value.setflags(write=False)  # every estimator must see the same data

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        counts = f"{len(self)} patients, {len(self.visit_time)} visits"
        return f"Cohort({counts}, {np.count_nonzero(self.status)} events)"

    def remove_truth(self) -> Cohort:
        """Return a copy without `truth` and without the cached DataFrames."""
        return replace(self, truth=None)

    def select_patients(self, indices: IntArray) -> Cohort:
        """Return the patients at `indices`, which may repeat, without the truth."""
        visit_patient, rows = select_grouped_rows(self.visit_offsets, indices)
        recurrences = self.recurrences
        fields = ("ids", "time", "status", "entry", "dropout_time", "dropout")
        return replace(
            self,
            covariates={name: column[indices] for name, column in self.covariates.items()},
            visit_patient=visit_patient,
            visit_time=self.visit_time[rows],
            measurements={name: column[rows] for name, column in self.measurements.items()},
            covariate_paths={
                name: x.select_patients(indices) for name, x in self.covariate_paths.items()
            },
            recurrences=None if recurrences is None else recurrences.select_patients(indices),
            censoring={name: signs[rows] for name, signs in self.censoring.items()},
            truth=None,
            **{name: x[indices] for name in fields if (x := getattr(self, name)) is not None},
        )

    @property
    def entry_times(self) -> FloatArray:
        """`entry`, or zeros without left truncation."""
        return np.zeros(len(self)) if self.entry is None else self.entry

    def select_visits(self, is_kept: BoolArray) -> Cohort:
        """Return the same patients with only the visits where `is_kept` is true."""
        return replace(
            self,
            visit_patient=self.visit_patient[is_kept],
            visit_time=self.visit_time[is_kept],
            measurements={name: column[is_kept] for name, column in self.measurements.items()},
            censoring={name: signs[is_kept] for name, signs in self.censoring.items()},
        )

    def get_covariates(self, left_limits: bool = False) -> Covariates:
        """Return the fixed and time-varying covariates. A hazard needs their `left_limits`."""
        paths = {
            name: replace(path, is_left_continuous=left_limits)
            for name, path in self.covariate_paths.items()
        }
        return {**self.covariates, **paths}

    @cached_property
    def visit_offsets(self) -> IntArray:
        """Patient i's visits are rows ``visit_offsets[i]:visit_offsets[i + 1]``."""
        return np.searchsorted(self.visit_patient, np.arange(len(self) + 1))

    @cached_property
    def patients(self) -> pd.DataFrame:
        """`id`, `time`, `event` and covariates, with `entry`, `cause` and dropout if present."""
        columns: dict[str, Column | None] = {
            "id": self.ids,
            "entry": self.entry,
            "time": self.time,
            "event": (self.status > 0).astype(np.int64),
        }
        if len(self.causes) > 1:
            columns["cause"] = np.array(["censored", *self.causes], dtype=object)[self.status]
        if self.dropout is not None:
            columns |= {"dropout_time": self.dropout_time, "dropout": self.dropout.astype(np.int64)}
        present = {name: column for name, column in columns.items() if column is not None}
        return _build_frame({**present, **self.covariates})

    @cached_property
    def visits(self) -> pd.DataFrame:
        """`id`, `time` and the measurements. One with censored values is text, such as "<5"."""
        censored = {
            name: _format_censored(self.measurements[name], signs)
            for name, signs in self.censoring.items()
        }
        ids = self.ids[self.visit_patient]
        return _build_frame({"id": ids, "time": self.visit_time, **self.measurements, **censored})

    @cached_property
    def time_varying(self) -> pd.DataFrame | None:
        """`id`, `time` and the time-varying covariates, if any. A row holds until the next."""
        if not (paths := self.covariate_paths):
            return None
        keys = np.unique(np.concatenate([x.patient_index + 1j * x.time for x in paths.values()]))
        patient_index, time = keys.real.astype(np.int64), keys.imag
        values = {name: path.evaluate(patient_index, time) for name, path in paths.items()}
        return _build_frame({"id": self.ids[patient_index], "time": time, **values})

    @cached_property
    def recurrent_events(self) -> pd.DataFrame | None:
        """`id`, `time` and `end` of each recurrent event, if they were recorded."""
        if (events := self.recurrences) is None:
            return None
        ids = self.ids[events.patient_index]
        return _build_frame({"id": ids, "time": events.time, "end": events.end})


def _format_censored(values: FloatArray, signs: Column) -> Column:
    """Return `values` as text, so that no reader can take a limit for a measurement."""
    prefixes = np.array(["<", "", ">"])[signs + 1]
    cells: Column = (prefixes + values.astype(str)).astype(object)
    cells[np.isnan(values)] = None
    return cells


def _build_frame(columns: Columns) -> pd.DataFrame:
    """Return a DataFrame that keeps the level orders and true/false types that dtypes declare."""
    frame = pd.DataFrame(dict(columns))
    for name, values in columns.items():
        declared: Mapping[str, Any] = values.dtype.metadata or {}
        if "levels" in declared:
            frame[name] = pd.Categorical(values, declared["levels"])
        elif "logical" in declared:
            frame[name] = frame[name].astype("boolean" if np.isnan(values).any() else bool)
    return frame
