"""Building a validated cohort from tables. Fitting and prediction share this entry point."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, reduce
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, Column, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError
from simstudy.core.model import Model
from simstudy.io.cohorts.families import check_discrete_markers, check_undeclared_families
from simstudy.io.cohorts.follow_up import (
    FollowUp,
    check_time_order,
    find_end_column,
    read_follow_up,
    select_visits,
)
from simstudy.io.cohorts.layout import ALL_COLUMNS, CohortLayout, format_option
from simstudy.io.cohorts.outcomes import censor_events_at_entry, read_dropout, read_status
from simstudy.io.cohorts.paths import PathReader
from simstudy.io.cohorts.records import (
    Records,
    expand_table_paths,
    find_recurrent_events_path,
    find_time_varying_path,
)
from simstudy.io.cohorts.recurrences import read_recurrences
from simstudy.io.cohorts.table import CohortTable
from simstudy.io.cohorts.time_scale import check_cohort_times
from simstudy.io.cohorts.variables import (
    MarkerColumns,
    add_other_columns,
    read_covariates,
    read_markers,
    rename_time,
)
from simstudy.io.tables import TableSource

_OUTCOME_OPTIONS = ("event", "event_time", "cause", "dropout_time", "dropout_event")
_OVERRIDE_OPTIONS = ("allow_extreme", "allow_duplicates", "same_time_scale")


def read_cohort(
    visits: TableSource,
    patients: TableSource | None = None,
    *,
    model: Model,
    time_varying: TableSource | None = None,
    recurrent_events: TableSource | None = None,
    keep: Iterable[str] = (),
    categories: Collection[str] = (),
    keep_all: bool = False,
    need_outcomes: bool = True,
    new_patients: bool = False,
    saved_options: Mapping[str, Any] | None = None,
    check_cohort: Callable[[Cohort, DefectList], None] | None = None,
    **options: Any,
) -> Cohort:
    """Join and validate the visits and the patients, or one long table that holds both.

    Parameters
    ----------
    visits, patients
        DataFrames or paths. Without `patients`, `visits` holds everything. `patients` may
        consist of (start, stop] intervals, the last of which carries the event.
    model
        The formulas. Only the columns that they name are read.
    time_varying
        A table of id, time and covariates, whose values hold until the patient's next row; or
        one of (start, stop] intervals.
    recurrent_events
        A table of id, time and, optionally, the end of each episode.
    keep
        Further columns to read.
    categories
        Further columns to read, as categories even if they look like numbers.
    keep_all
        Also keep every other column that can be parsed, without validation.
    need_outcomes
        If false, tables without outcomes are accepted, and follow-up ends at the last visit.
    new_patients
        The patients are to be predicted for: they need no measurement, and the checks that need a
        whole cohort are skipped.
    saved_options
        A fit's `Cohort.read_options`, as defaults for `options`.
    check_cohort
        Called with the cohort and its defect list, to which it may add, unless a column is
        absent, unreadable or has empty cells.
    **options
        Column names, codes and overrides of checks, as on the manual's page "Data files".

    Returns
    -------
    Cohort
        Its visits are sorted by patient and time, and its `notes` count the excluded rows.

    Raises
    ------
    InputError
        With one line for each defect.
    """
    if time_varying is None and patients is None:
        time_varying = find_time_varying_path(visits)
    if recurrent_events is None and patients is None:
        recurrent_events = find_recurrent_events_path(visits)
    visits, patients = expand_table_paths(visits, patients)
    records = _read_records(visits, patients, options, saved_options or {}, bool(model.marker))
    layout, defects = records.given_layout, records.defects
    if time_varying is not None:
        records.add_time_varying(_read_time_varying(records, time_varying))
    if recurrent_events is not None:
        records.add_recurrent_events(
            _read_other_table(records, recurrent_events, "recurrent_events")
        )
    needs_visits = bool(model.marker) and not new_patients
    if not len(records.visits.frame) and needs_visits:
        raise InputError("The visits table has no rows.")
    if options:
        explicit_layout = CohortLayout.parse(options) if saved_options else layout
        _check_option_columns(records, explicit_layout, new_patients)
    with defects.collect_errors():
        model = rename_time(model, records)
    has_status = need_outcomes or bool(records.patients.find_name(records.layout.event))
    has_end = need_outcomes or (has_status and bool(find_end_column(records)))
    has_status = has_end or (has_status and new_patients)

    markers = read_markers(records, model, allow_empty=new_patients)
    is_measured = markers.is_measured
    status: IntArray = np.zeros(len(records.ids), np.int64)
    causes: tuple[str, ...] = ("event",)
    if has_status:
        with defects.collect_errors():
            status, causes = read_status(records, is_subset=new_patients)

    follow_up, is_used, dropout_time, dropout = None, is_measured, None, None
    with defects.collect_errors():
        follow_up = read_follow_up(records, is_measured, has_end)
    path_readers = []
    recurrences = None
    if follow_up is not None:
        check_time_order(records, follow_up, is_time_centred=not (need_outcomes or new_patients))
        checks_times = not new_patients and (need_outcomes or layout.trim)
        with defects.collect_errors():
            if checks_times and np.count_nonzero(is_measured):
                check_cohort_times(
                    records, follow_up, is_measured, markers.masks, status, need_outcomes
                )
            follow_up, is_used = select_visits(records, follow_up, is_measured)
        if has_end:
            with defects.collect_errors():
                dropout_time, dropout = read_dropout(records, follow_up, status)
        if not new_patients:
            status = censor_events_at_entry(records, status, follow_up.end, follow_up, "Events")
        path_readers = [
            PathReader(records, x, follow_up, has_hazard=need_outcomes, new_patients=new_patients)
            for x in records.histories
        ]
        if events := records.recurrent_events:
            with defects.collect_errors():
                recurrences = read_recurrences(records, events, follow_up, is_subset=new_patients)

    covariates = read_covariates(records, model, keep, categories, markers, is_used, path_readers)
    if follow_up is None or (markers.names and not markers.values):
        raise InputError(defects.format_messages())
    if keep_all:
        add_other_columns(records, covariates, markers.values, path_readers)
    elif time_varying is not None and not path_readers[-1].is_used:
        records.notes.append("The model uses no covariate of the time_varying table.")

    by_visit = markers.values | covariates.varying
    columns = [records.patient_index, follow_up.visit_time, *by_visit.values()]
    columns += markers.censoring.values()
    if np.count_nonzero(is_used) < len(is_used):
        columns = [values[is_used] for values in columns]
    if not follow_up.is_sorted and len(columns[0]):
        columns = _sort_visits(columns, len(markers.values))
        _check_marker_duplicates(records, markers, columns)
    patient_index, time, *measurements = columns
    censoring = _select_censoring(records, markers, measurements[len(by_visit) :])
    if needs_visits and not (len(time) or defects.messages):
        defects.add("No visit lies within follow-up. Check the unit and origin of the times.")
    has_options = bool(layout.model_fields_set)
    cohort = Cohort(
        ids=records.ids,
        time=follow_up.end,
        status=status,
        covariates=covariates.constant,
        visit_patient=patient_index,
        visit_time=time,
        measurements=dict(zip(by_visit, measurements, strict=False)),
        causes=causes,
        entry=follow_up.entry,
        dropout_time=dropout_time,
        dropout=dropout,
        model=model,
        notes=(
            *records.notes,
            *_format_counts(records, follow_up, patient_index, time, bool(model.marker)),
        ),
        read_options=layout.model_dump(mode="json", exclude_unset=True) if has_options else {},
        covariate_paths=covariates.paths,
        recurrences=recurrences,
        censoring=censoring,
    )
    with defects.collect_errors():
        check_discrete_markers(cohort, defects)
        if len(markers.names) > 1 and not new_patients:
            check_undeclared_families(cohort, defects)
    if check_cohort is not None and records.is_complete:
        with defects.collect_errors():
            check_cohort(cohort, defects)
    defects.raise_if_any()
    return cohort


def _read_records(
    visits: TableSource,
    patients: TableSource | None,
    options: Mapping[str, Any],
    saved: Mapping[str, Any],
    has_marker: bool,
) -> Records:
    """Read and join the tables. `options` override the `saved` options whose columns exist."""
    saved = {key: value for key, value in saved.items() if key not in _OVERRIDE_OPTIONS}
    layout = CohortLayout.parse({**saved, **options}) if saved or options else _get_default_layout()
    visit_table = CohortTable(visits, "visits", (layout.visit_id or layout.id,), layout)
    patient_table = visit_table
    if patients is not None:
        patient_table = CohortTable(patients, "patients", (layout.id,), layout)
    elif not has_marker and not _is_long_table(visit_table, layout):
        patient_table = CohortTable(visit_table.frame, "patients", (layout.id,), layout)
        no_visits = pd.DataFrame(columns=[layout.visit_id or layout.id, layout.time])
        visit_table = CohortTable(no_visits, "visits", (layout.visit_id or layout.id,), layout)
    inapplicable = set()
    for key in saved.keys() - options.keys():
        table = visit_table if key in ("visit_id", "time") else patient_table
        is_column_option = key in ("id", "visit_id", "time", *_OUTCOME_OPTIONS)
        if is_column_option and saved[key] and not table.find_name(saved[key]):
            inapplicable |= {key, "censored"} if key == "event" else {key}
    if inapplicable:
        saved = {key: value for key, value in saved.items() if key not in inapplicable}
        if inapplicable & {"id", "visit_id"}:  # another id column must be read as text
            return _read_records(visits, patients, options, saved, has_marker)
        layout = CohortLayout.parse({**saved, **options})
    return Records(visit_table, patient_table, layout)


def _is_long_table(table: CohortTable, layout: CohortLayout) -> bool:
    """Return whether `table` has both the time of a visit and another end of follow-up."""
    time_name = table.find_name(layout.time)
    end_name = table.find_name(layout.event_time or "event_time")
    return bool(time_name and end_name and time_name != end_name)


def _read_time_varying(records: Records, source: TableSource) -> CohortTable:
    """Return the `time_varying` table, which is `records.visits` if they are equal."""
    table = _read_other_table(records, source, "time_varying")
    return records.visits if table.frame.equals(records.visits.frame) else table


def _read_other_table(records: Records, source: TableSource, title: str) -> CohortTable:
    layout = records.layout
    return CohortTable(source, title, (layout.id, layout.visit_id or layout.id), layout)


def _select_censoring(
    records: Records, markers: MarkerColumns, columns: list[Column]
) -> dict[str, Column]:
    """Return `Cohort.censoring` from the used rows of `markers.censoring`, and count its values."""
    named = zip(markers.censoring, columns, strict=True)
    censoring = {name: signs for name, signs in named if signs.any()}
    for name, signs in censoring.items():
        records.notes.append(
            f"Censored values of '{name}': {np.count_nonzero(signs < 0):,} below a limit, and "
            f"{np.count_nonzero(signs > 0):,} above one."
        )
    return censoring


@cache
def _get_default_layout() -> CohortLayout:
    return CohortLayout()


def _check_option_columns(records: Records, layout: CohortLayout, new_patients: bool) -> None:
    """Report options that name no column, whether or not the model needs that column."""
    for option in sorted(layout.model_fields_set.intersection(_OUTCOME_OPTIONS)):
        if name := getattr(layout, option):
            with records.defects.collect_errors():
                records.patients.get_column(name, option)
    for option in sorted(layout.model_fields_set.intersection(("start", "stop"))):
        name = getattr(layout, option)
        if name and not any(name in history.time_names for history in records.histories):
            records.defects.add(
                f"{format_option(option, name)} is not a time column of the time_varying table, "
                "nor of a patients table of intervals. Intervals need both start and stop."
            )
    for option in ("recurrent_time", "recurrent_end"):
        if getattr(layout, option) and records.recurrent_events is None:
            records.defects.add(
                f"{format_option(option)} names a column of a table that is not given. Give "
                f"{format_option('recurrent_events')}."
            )
    # In a prediction, `allow_extreme` may also name arguments, such as the horizons.
    for option in ("missing",) if new_patients else ("missing", "allow_extreme"):
        for name in getattr(layout, option):
            is_present = any(table.find_name(name) for table in records.tables)
            if not (is_present or name == ALL_COLUMNS):
                hint = records.suggest_column(name)
                records.defects.add(f"{format_option(option)} names no column: '{name}'. {hint}")


def _sort_visits(columns: list[Column], marker_count: int) -> list[Column]:
    """Sort by patient, time and marker, so that the order of a file's rows changes nothing."""
    patient_index, time = columns[:2]
    order = np.argsort(time)
    order = order[np.argsort(patient_index[order], kind="stable")]
    is_tied = _find_repeated_rows([patient_index[order], time[order]])[1]
    tied = order[is_tied]
    order[is_tied] = tied[np.lexsort([values[tied] for values in columns[1 + marker_count :: -1]])]
    return [values[order] for values in columns]


def _find_repeated_rows(columns: list[Column]) -> tuple[BoolArray, BoolArray]:
    """Return masks of the rows that equal their predecessor, and that equal either neighbour."""
    equals_previous = reduce(np.logical_and, (values[1:] == values[:-1] for values in columns))
    is_repeat = np.append(False, equals_previous)
    return is_repeat, is_repeat | np.append(equals_previous, False)


def _check_marker_duplicates(
    records: Records, markers: MarkerColumns, columns: list[Column]
) -> None:
    """Check each marker's own rows of the sorted patient, time and marker `columns`."""
    if len(markers.names) == 1:
        _check_duplicates(records, columns[: 2 + len(markers.values)], None)
        return
    is_tied = _find_repeated_rows(columns[:2])[1]
    values = dict(zip(markers.values, columns[2:], strict=False))
    for marker, names in markers.names.items() if is_tied.any() else ():
        is_measured = ~np.any([np.isnan(values[name]) for name in names], axis=0)
        if is_measured.any():
            selected = [x[is_measured] for x in (*columns[:2], *(values[name] for name in names))]
            _check_duplicates(records, _sort_visits(selected, len(names)), marker)


def _check_duplicates(records: Records, columns: list[Column], marker: str | None) -> None:
    """Report copied rows, given the sorted patient, time and marker columns.

    Real repeated measurements mostly differ from each other, whereas copies never do.
    """
    is_repeat, is_tied = _find_repeated_rows(columns[:2])
    if not is_repeat.any():
        return
    is_copy, has_copy = _find_repeated_rows(columns)
    copy_count, row_count = is_copy.sum(), len(is_copy)
    is_common = copy_count >= max(2, 0.05 * row_count)
    if is_common and has_copy.sum() > 0.75 * is_tied.sum() and not records.layout.allow_duplicates:
        records.defects.add(
            f"{copy_count:,} of {row_count:,} visits repeat another row's id, time and "
            f"{repr(marker) if marker else 'marker'}, for "
            f"{records.format_patients(columns[0][is_copy])}. Remove the duplicate rows or, if "
            f"they are separate measurements, give {format_option('allow_duplicates', True)}."
        )
    subject = f"measurements of '{marker}'" if marker else "measurements"
    records.notes.append(f"Repeated {subject} at one time, all kept: {is_repeat.sum():,}.")


def _format_counts(
    records: Records, follow_up: FollowUp, patient_index: Column, time: Column, has_marker: bool
) -> list[str]:
    """Return notes that count the masked cells and the unusual rows that were kept."""
    visited_count = np.count_nonzero(patient_index[1:] != patient_index[:-1]) + bool(len(time))
    start = 0.0 if follow_up.entry is None else follow_up.entry[patient_index]
    masked_counts = {name: n for table in records.tables for name, n in table.masked_counts.items()}
    counts = {
        **{f"Missing-value codes in '{name}'": count for name, count in masked_counts.items()},
        "Patients with no measurement": len(records.ids) - visited_count if has_marker else 0,
        "Visits before the start of follow-up, all kept": np.count_nonzero(time < start),
    }
    return [f"{subject}: {count:,}." for subject, count in counts.items() if count]
