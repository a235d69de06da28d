"""Validating a `History`, and reading its columns as step functions."""

import numpy as np

from simstudy.core.arrays import BoolArray, Column, FloatArray, IntArray
from simstudy.core.errors import InputError
from simstudy.core.step_function import StepFunction
from simstudy.io.cohorts.columns import is_empty, parse_covariate
from simstudy.io.cohorts.follow_up import TABLE_TOLERANCE, FollowUp, is_later
from simstudy.io.cohorts.histories import History
from simstudy.io.cohorts.layout import FIRST_VISIT, format_option
from simstudy.io.cohorts.records import Records
from simstudy.io.cohorts.time_scale import check_history_times


class PathReader:
    """Reads the covariates of one `History`. The constructor reports the defects of its times.

    With `has_hazard`, a value is required from entry on, and otherwise from the first visit on.
    Rows after the end of follow-up are ignored, except for `new_patients`.
    """

    def __init__(
        self,
        records: Records,
        history: History,
        follow_up: FollowUp,
        *,
        has_hazard: bool,
        new_patients: bool,
    ) -> None:
        self.table, self._records = history.table, records
        self._patient_index, self._time_name = history.patient_index, history.time_names[0]
        self.is_used = False
        """Whether any covariate has been read."""
        self._visit_time, self._has_new_patients = follow_up.visit_time, new_patients
        self._time, *stops = follow_up.history_times[history]
        self._entry = np.zeros(len(records.ids)) if follow_up.entry is None else follow_up.entry
        self._required_from = (
            self._entry if has_hazard else np.fmax(self._entry, follow_up.first_visit)
        )
        is_truncated = bool(follow_up.end_name) and not new_patients
        self._end = follow_up.end if is_truncated else np.full(len(records.ids), np.inf)

        is_known = self._patient_index >= 0
        rows = np.flatnonzero(is_known & ~np.isnan(self._time))
        rows = rows[np.lexsort((self._time[rows], self._patient_index[rows]))]
        patient_index, time = self._patient_index[rows], self._time[rows]
        if is_truncated and history is not records.intervals and self.table is not records.visits:
            with records.defects.collect_errors():
                check_history_times(records, follow_up, self._time_name, patient_index, time)
        self._has_row = np.bincount(self._patient_index[is_known], minlength=len(self._end)) > 0
        self._has_row |= self.table is records.visits  # a patient needs no visit
        if not self._has_row.all():
            records.defects.add(self._format_missing_rows())
        is_first = np.diff(patient_index, prepend=-1) != 0
        self._rows = rows[is_first | (time <= self._end[patient_index])]
        """The rows up to the end of follow-up, sorted by patient and time."""
        if stops:
            self._check_intervals(history, stops[0])

    def _format_missing_rows(self) -> str:
        return (
            f"The {self.table.title} table has no row for "
            f"{self._records.format_patients(~self._has_row)}. Give each patient a row with their "
            "values at entry."
        )

    def _check_intervals(self, history: History, stop_times: FloatArray) -> None:
        """Report empty, reversed and overlapping intervals, and gaps within follow-up."""
        patient_index = self._patient_index[self._rows]
        start, stop = self._time[self._rows], stop_times[self._rows]
        start_name, stop_name = history.time_names
        is_last = np.diff(patient_index, append=-1) != 0
        # An interval must reach the next one or, if it is the last, the end of follow-up.
        end = np.where(np.isinf(self._end), -np.inf, self._end)[patient_index]
        next_start = np.where(is_last, end, np.roll(start, -1))
        is_reversed = is_later(start, stop)
        is_gap = is_later(next_start, stop) & (next_start > self._entry[patient_index])
        is_overlap = is_later(stop, next_start) & ~is_last
        is_undated = np.isnan(self._time) & (self._patient_index >= 0)
        for defect, patients in {
            f"an empty '{start_name}'": self._patient_index[is_undated],
            f"an empty '{stop_name}'": patient_index[np.isnan(stop)],
            f"a '{stop_name}' before its '{start_name}'": patient_index[is_reversed],
            "overlapping intervals": patient_index[is_overlap],
            "a gap between intervals": patient_index[is_gap & ~is_last & ~is_reversed],
            "a gap before the end of follow-up": patient_index[is_gap & is_last & ~is_reversed],
        }.items():
            if len(patients):
                self._records.defects.add(
                    f"The {self.table.title} table has {defect} for "
                    f"{self._records.format_patients(patients)}. Each '{stop_name}' must be the "
                    f"patient's next '{start_name}', and the last must reach the end of follow-up."
                )

    def _read_values(self, name: str, is_category: bool) -> tuple[IntArray, FloatArray, Column]:
        """Return the patient index, time and value of a column's filled cells, sorted."""
        column, self.is_used = self.table.get_column(name), True
        is_undated = np.isnan(self._time) & (self._patient_index >= 0)
        rows = np.append(self._rows, np.flatnonzero(is_undated))
        values = parse_covariate(column.iloc[rows], is_category=is_category)
        is_filled = ~is_empty(values)
        rows, values = rows[is_filled], values[is_filled]
        return self._patient_index[rows], self._time[rows], values

    def read_covariate(
        self, name: str, is_category: bool, *, is_required: bool = True
    ) -> StepFunction | Column:
        """Return a column's step function, or one value a patient if none of them changes.

        Unless it `is_required`, nothing is added to the defects and notes of the records.
        """
        records, title = self._records, self.table.title
        patient_index, time, values = self._read_values(name, is_category)
        if is_required and (empty_count := len(self._rows) - len(values)) > 0:
            records.notes.append(f"Empty cells of '{name}', read as no change: {empty_count:,}.")
        is_first = np.diff(patient_index, prepend=-1) != 0
        is_change = is_first | (values != np.roll(values, 1))
        is_constant = np.array_equal(is_change, is_first)
        is_dated = ~np.isnan(time)
        is_tied = ~is_first & (time == np.roll(time, 1))
        has_value = np.bincount(patient_index, minlength=len(records.ids)) > 0
        is_late = is_first & is_later(time, self._required_from[patient_index])
        is_infinite = np.isinf(values) if values.dtype.kind == "f" else np.zeros_like(is_first)
        add_row = "Give each patient a value at entry (an empty cell is no change)"
        messages = [
            f"In the {title} table, '{name}' {defect} for {records.format_patients(patients)}. "
            f"{remedy}."
            for defect, patients, remedy in (
                (
                    "has no value",
                    np.flatnonzero(~has_value & self._has_row),
                    add_row,
                ),
                (
                    "has its first value after entry",
                    patient_index[is_late],
                    f"{add_row} or, if follow-up starts later, give {format_option('entry')} as a "
                    f"column or '{FIRST_VISIT}'",
                ),
                (
                    "has two different values at one time",
                    patient_index[is_tied & is_change],
                    "Keep one of them",
                ),
                (
                    f"has a value with an empty '{self._time_name}'",
                    patient_index[~is_dated],
                    "Correct or remove those rows",
                ),
                ("is infinite", patient_index[is_infinite], "Correct or remove those rows"),
            )
            if len(patients)
        ]
        if values.dtype.kind == "f" and is_required and not is_category:
            rows = is_first if is_constant else slice(None)
            records.check_codes(values[rows], name, patient_index=patient_index[rows])
        if messages or not has_value.all():
            raise InputError("\n".join(messages) or self._format_missing_rows())
        # A prediction must be able to tell that a first value comes after its landmark.
        is_known_at_entry = ~is_later(time[is_first], self._entry)
        if is_constant and (not self._has_new_patients or is_known_at_entry.all()):
            constant: Column = values[is_first]
            return constant
        return StepFunction(patient_index[is_change], time[is_change], values[is_change])

    def check_agreement(
        self, name: str, is_category: bool, expected: StepFunction | Column, title: str
    ) -> None:
        """Refuse a column that differs from its `expected` values in the table called `title`."""
        self._check_equal(name, title, expected, *self._read_values(name, is_category))

    def check_visits(
        self, name: str, is_category: bool, expected: StepFunction | Column, is_used: BoolArray
    ) -> None:
        """Refuse a column of the visits table that differs from its `expected` values here."""
        values = parse_covariate(self._records.visits.get_cells(name), is_category=is_category)
        rows = is_used & ~is_empty(values)
        patient_index, time = self._records.patient_index[rows], self._visit_time[rows]
        self._check_equal(name, "visits", expected, patient_index, time, values[rows])

    def _check_equal(
        self,
        name: str,
        title: str,
        expected: StepFunction | Column,
        patient_index: IntArray,
        time: FloatArray,
        values: Column,
    ) -> None:
        if isinstance(expected, StepFunction):  # at the time of a change, either value agrees
            margin = TABLE_TOLERANCE * np.abs(time) + np.finfo(float).tiny
            before, after = (expected.evaluate(patient_index, time + x) for x in (-margin, margin))
            differs = (values != before) & (values != after)
        else:
            differs = values != expected[patient_index]
        if differs.any():
            raise InputError(
                f"The {title} and {self.table.title} tables both have a column '{name}', and they "
                f"differ for {self._records.format_patients(patient_index[differs])}. Remove or "
                "rename one of them."
            )
