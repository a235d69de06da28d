"""Reading new patients' tables with the options of a fit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.arrays import Column
from simstudy.core.cohort import Cohort
from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError, format_list
from simstudy.core.fit import Fit
from simstudy.core.model import Model
from simstudy.core.step_function import StepFunction
from simstudy.formula.parser import parse_response
from simstudy.io.cells import normalize_label
from simstudy.io.cohorts.columns import fold_text, parse_covariate
from simstudy.io.cohorts.dates import contains_dates, parse_times
from simstudy.io.cohorts.layout import FIRST_VISIT, NO_ENTRY, CohortLayout, format_option
from simstudy.io.cohorts.reader import read_cohort
from simstudy.io.cohorts.records import (
    expand_table_paths,
    find_recurrent_events_path,
    find_time_varying_path,
)
from simstudy.io.cohorts.table import CohortTable
from simstudy.io.tables import TableSource, find_column, match_name, parse_numbers, read_table
from simstudy.models.joint import JointModel
from simstudy.prediction.future import FUTURE_OPTION, PlannedCohort, find_change_times
from simstudy.prediction.input_checks import InputChecker
from simstudy.prediction.saved import get_training_summary
from simstudy.prediction.training import (
    FittedModel,
    get_covariate_names,
    get_known_levels,
    get_marker_columns,
    get_marker_models,
    get_offset_columns,
    get_time_varying_names,
    has_recurrent_events,
)

_TIME_SCALE_OPTIONS = ("origin", "entry", "entry_age")
_TABLE_OPTIONS = ("time_varying", "future_covariates", "recurrent_events")
NO_EVENTS = "none"
"""The value of `recurrent_events` if no patient has had one."""


def read_new_patients(
    fit: Fit[FittedModel] | FittedModel,
    visits: TableSource | Cohort,
    patients: TableSource | None,
    options: Mapping[str, Any],
    check_inputs: Callable[[Cohort, InputChecker], None],
    keep: Iterable[str] = (),
) -> Cohort:
    """Read and validate the columns that a model needs, and those in `keep`.

    Parameters
    ----------
    fit
        Its read options apply wherever the tables have the columns that they name.
    visits, patients
        The tables. Outcomes and measurements are optional, and so is the id of a single patient.
    options
        `CohortLayout` options, which override those of the fit, and the tables `time_varying`,
        `future_covariates` and `recurrent_events`.
    check_inputs
        Runs the prediction's input checks. Its defects are listed with those of the tables.
    keep
        Further columns to read.

    Raises
    ------
    InputError
        The message has a line for each defect.
    """
    model = fit.model if isinstance(fit, Fit) else fit
    training = get_training_summary(fit)
    options = {
        name: None if name in ("origin", "entry_age") and value == NO_ENTRY else value
        for name, value in options.items()
    }
    time_varying, future, events = (options.pop(key, None) for key in _TABLE_OPTIONS)
    if events is not None and not has_recurrent_events(model):
        raise InputError(
            f"The fit does not model recurrent events. Omit {format_option('recurrent_events')}."
        )
    layout = CohortLayout.parse(options)
    merged_layout = CohortLayout.parse({**training.read_options, **options})
    exempt_columns = tuple(dict.fromkeys(layout.allow_extreme))
    if match_name(exempt_columns, merged_layout.time) and "time" not in exempt_columns:
        exempt_columns += ("time",)

    levels = get_known_levels(model, training)

    def complete_cohort(cohort: Cohort) -> Cohort:
        cohort = _match_recurrences(model, _match_covariate_kinds(model, cohort))
        return (
            cohort if future is None else _add_plans(model, cohort, future, merged_layout, levels)
        )

    def check_cohort(cohort: Cohort, defects: DefectList) -> None:
        if "time" not in exempt_columns:
            _check_time_scale(cohort, training.read_options, options, defects)
        with defects.collect_errors():
            check_inputs(
                complete_cohort(cohort), InputChecker(model, training, exempt_columns, defects)
            )

    if isinstance(visits, Cohort):
        if time_varying is not None or events is not None:
            raise InputError(
                "A Cohort has its own `time_varying` and `recurrent_events`. Omit them, or pass "
                "the tables."
            )
        check_cohort(visits, defects := DefectList())
        defects.raise_if_any()
        return complete_cohort(visits)

    if time_varying is None and patients is None:
        time_varying = find_time_varying_path(visits)
    if events is None and patients is None and has_recurrent_events(model):
        events = find_recurrent_events_path(visits)
    tables = read_input_tables(visits, patients, training.read_options, options)
    tables = [_match_level_spellings(table, levels) for table in tables]
    if not (layout.visit_id or "id" in options):
        visit_columns = *get_marker_columns(model), *get_offset_columns(model)
        tables = _add_single_patient_id(tables, merged_layout, visit_columns)
    saved_options = _select_saved_options(training.read_options, tables, merged_layout)
    if time_varying is not None:
        table = _read_source(time_varying, "time_varying", merged_layout, options)
        time_varying = _copy_single_id(
            _match_level_spellings(table, levels), tables[0], merged_layout
        )
    for option in saved_options.keys() & {"start", "stop"}:
        searched = tables[1:] if time_varying is None else [time_varying, *tables[1:]]
        if _find_input_column(searched, saved_options[option] or "") is None:
            del saved_options[option]
    if events is not None:
        events = _read_recurrent_events(events, tables[0], merged_layout, options)
    for option in saved_options.keys() & {"recurrent_time", "recurrent_end"}:
        if events is None or _find_input_column([events], saved_options[option] or "") is None:
            del saved_options[option]
    try:
        cohort = read_cohort(
            *tables,
            time_varying=time_varying,
            recurrent_events=events,
            model=_build_response_model(model),
            keep=[*get_covariate_names(model), *keep],
            categories=list(levels),
            need_outcomes=False,
            new_patients=True,
            saved_options=saved_options,
            check_cohort=check_cohort,
            **options,
        )
    except InputError as error:
        given = tables if time_varying is None else [*tables, time_varying]
        raise InputError("\n".join([str(error), *_list_remedies(model, given)])) from None
    return complete_cohort(cohort)


def _build_response_model(model: FittedModel) -> Model:
    """Return formulas that make the reader parse each marker, by its family, and its offset."""
    formulas, families = [], {}
    for marker in get_marker_models(model):
        is_column = parse_response(marker.response).is_column
        response = f"`{marker.response}`" if is_column else marker.response
        formulas.append(f"{response} ~ 1" + f" + offset({marker.offset})" * bool(marker.offset))
        families[marker.response] = marker.family.name
    return Model(tuple(formulas), random="1", family=families)


def _read_recurrent_events(
    source: TableSource, visits: pd.DataFrame, layout: CohortLayout, options: Mapping[str, Any]
) -> pd.DataFrame:
    is_empty = len(source) == 0 if isinstance(source, pd.DataFrame) else str(source) == NO_EVENTS
    if is_empty:
        return pd.DataFrame({"id": [], "time": []})
    return _copy_single_id(
        _read_source(source, "recurrent_events", layout, options), visits, layout
    )


def _match_recurrences(model: FittedModel, cohort: Cohort) -> Cohort:
    """Require the recurrent events if `model` has them, and otherwise remove them."""
    if not has_recurrent_events(model):
        return cohort if cohort.recurrences is None else replace(cohort, recurrences=None)
    if cohort.recurrences is None:
        raise InputError(
            "The fit models recurrent events, so a prediction needs those so far. Give "
            f"{format_option('recurrent_events')} a table of id, time and an optional end, or "
            f"'{NO_EVENTS}' if there have been none."
        )
    return cohort


def _list_remedies(model: FittedModel, tables: list[pd.DataFrame]) -> list[str]:
    """Explain how to give an absent time-varying covariate, or one of several markers."""
    remedies = {
        name: f"Give the history of '{name}' in {format_option('time_varying')} or, if it has not "
        "changed, as a column."
        for name in sorted(get_time_varying_names(model))
    }
    if len(get_marker_models(model)) > 1:
        for name in get_marker_columns(model):
            remedies[name] = f"If '{name}' was not measured, add it as an empty column."
    return [text for name, text in remedies.items() if _find_input_column(tables, name) is None]


def _match_covariate_kinds(model: FittedModel, cohort: Cohort) -> Cohort:
    """Make each of a joint model's covariates fixed or time-varying, as it was in the fit."""
    if not isinstance(model, JointModel):
        return cohort
    covariates, paths = dict(cohort.covariates), dict(cohort.covariate_paths)
    for name in model.variables:
        if name not in {*covariates, *paths, *cohort.measurements}:
            raise InputError(f"The cohort has no column '{name}', which the fit needs.")
        if name not in get_time_varying_names(model):
            if name in paths and len(paths[name].values) == len(cohort):
                covariates[name] = paths.pop(name).values
            if name not in covariates:
                raise InputError(
                    f"'{name}' is fixed in time in the fit, but varies here. Give one value for "
                    "each patient."
                )
        elif name not in paths:
            if name not in covariates:
                raise InputError(
                    f"'{name}' changes from visit to visit, but the fit needs its value between "
                    f"visits too. Give its changes in {format_option('time_varying')}."
                )
            count = len(cohort)
            paths[name] = StepFunction(np.arange(count), np.zeros(count), covariates.pop(name))
    return replace(cohort, covariates=covariates, covariate_paths=paths)


def _add_plans(
    model: FittedModel,
    cohort: Cohort,
    source: TableSource,
    layout: CohortLayout,
    levels: Mapping[str, tuple[str, ...]],
) -> PlannedCohort:
    """Read the table `future_covariates`. An empty cell leaves its covariate unchanged."""
    id_names = layout.visit_id or layout.id, layout.id, "id"
    table = CohortTable(source, "future_covariates", id_names, layout)
    table.frame = _match_level_spellings(table.frame, levels)
    varying = [name for name in get_covariate_names(model) if name in cohort.covariate_paths]
    allowed = [*varying, *find_change_times(model, cohort.covariates)]
    names = list(filter(table.find_name, allowed))
    time_name = table.find_name(layout.time) or "time"
    used = {table.id_name, *map(table.find_name, (time_name, *names))}
    # Another column may be a misspelt covariate, or an id under another name.
    if (unused := [name for name in table.names if name not in used]) or not names:
        raise InputError(
            f"{FUTURE_OPTION} takes `id`, `time` and the fit's covariates that change in time "
            f"({format_list(allowed) or 'it has none'}); got {format_list(unused or table.names)}."
        )
    plans = {}
    for name in names:
        values = parse_covariate(table.get_column(name), is_category=name in levels)
        if name not in levels and values.dtype.kind != "f":
            values = parse_numbers(table.get_column(name))
        plan = pd.DataFrame({"value": values})
        if name in varying:
            if contains_dates(time := table.get_column(time_name)):
                raise InputError(f"{FUTURE_OPTION} takes times on the fit's time scale, not dates.")
            plan["time"] = parse_times(time, layout.unit)
        if table.id_name:
            plan["id"] = _match_ids(table.get_column(table.id_name), cohort)
        else:
            plan = plan.merge(pd.DataFrame({"id": cohort.ids}), how="cross")
        plans[name] = plan = plan.dropna(subset="value").drop_duplicates()
        if not np.isfinite(plan.select_dtypes("float")).all(axis=None):
            raise InputError(f"In {FUTURE_OPTION}, '{name}' and its times must be finite.")
        if (is_repeated := plan.drop(columns="value").duplicated()).any():
            raise InputError(
                f"{FUTURE_OPTION} gives '{name}' two values at once for the ids "
                f"{format_list(plan['id'][is_repeated].unique())}. Remove one."
            )
    return PlannedCohort(**{x.name: getattr(cohort, x.name) for x in fields(Cohort)}, plans=plans)


def _match_ids(cells: pd.Series[Any], cohort: Cohort) -> Column:
    """Return the cohort's own spelling of each id in `future_covariates`."""
    labels = [normalize_label(cell) for cell in cells.tolist()]
    indices = {normalize_label(label): index for index, label in enumerate(cohort.ids.tolist())}
    if unknown := [label for label in dict.fromkeys(labels) if label not in indices]:
        raise InputError(
            f"{FUTURE_OPTION} has ids that are not among the patients: {format_list(unknown)}."
        )
    return cohort.ids.take([indices[label] for label in labels])


def read_input_tables(
    visits: TableSource,
    patients: TableSource | None,
    saved_options: Mapping[str, Any],
    options: Mapping[str, Any],
) -> list[pd.DataFrame]:
    """Read the visits and, if given, the patients, with `options` overriding `saved_options`."""
    options = {name: value for name, value in options.items() if name not in _TABLE_OPTIONS}
    layout = CohortLayout.parse({**saved_options, **options})
    sources = zip(expand_table_paths(visits, patients), ("visits", "patients"), strict=True)
    return [_read_source(x, title, layout, options) for x, title in sources if x is not None]


def _read_source(
    source: TableSource, title: str, layout: CohortLayout, options: Mapping[str, Any]
) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    id_columns = ["id", layout.id, layout.visit_id or "id"]
    read = partial(read_table, source, text=id_columns, sheet=title, encoding=layout.encoding)
    # The fit's decimal mark resolves ambiguous numbers, but a new file may use the other mark.
    marks = dict.fromkeys([layout.decimal, options.get("decimal")])
    candidates = (read(decimal=mark) for mark in marks)
    return max(candidates, key=lambda table: table.select_dtypes("number").shape[1])


def _match_level_spellings(
    table: pd.DataFrame, levels: Mapping[str, tuple[str, ...]]
) -> pd.DataFrame:
    """Spell each category as the fit does, where it differs only in letter case or spacing."""
    table = table.copy(deep=False)
    for name, fitted_levels in levels.items():
        if (column := find_column(table, name)) and table[column].dtype.kind == "O":
            spellings = {fold_text(level): level for level in fitted_levels}
            replacements = {
                cell: spellings.get(fold_text(cell), cell)
                for cell in table[column].unique()
                if isinstance(cell, str) and cell not in fitted_levels
            }
            if replacements:
                table[column] = table[column].astype(object).replace(replacements)
    return table


def _find_input_column(tables: Iterable[pd.DataFrame], *names: str) -> pd.Series[Any] | None:
    for table in tables:
        for name in names:
            if column := find_column(table, name):
                return table[column]
    return None


def _add_single_patient_id(
    tables: list[pd.DataFrame], layout: CohortLayout, marker_columns: Iterable[str]
) -> list[pd.DataFrame]:
    """Add an id column to visits that have none, if the tables hold exactly one patient."""
    visits, *patient_tables = tables
    visit_id = _find_input_column([visits], layout.visit_id or layout.id, layout.id, "id")
    if visit_id is not None or any(visits.index.names):
        return tables
    if not patient_tables:  # any other column that varies may be an id under another name
        varying = [find_column(visits, name) for name in (layout.time, "time", *marker_columns)]
        is_single = (visits.drop(columns=list(filter(None, varying))).nunique() < 2).all()
        return [visits.assign(id=1) if is_single else visits]
    (patients,) = patient_tables
    if len(patients) != 1:
        return tables
    ids = _find_input_column([patients], layout.id, "id")
    assigned = {"id": 1} if ids is None else {str(ids.name): ids.iloc[0]}
    return [visits.assign(**assigned), patients.assign(**assigned)]


def _copy_single_id(
    table: pd.DataFrame, visits: pd.DataFrame, layout: CohortLayout
) -> pd.DataFrame:
    """Add an id column to a `table` that has none, if `visits` holds exactly one patient."""
    id_names = layout.visit_id or layout.id, layout.id, "id"
    ids = _find_input_column([visits], *id_names)
    has_id = _find_input_column([table], *id_names) is not None or any(table.index.names)
    if has_id or ids is None or ids.nunique() != 1:
        return table
    return table.assign(**{str(ids.name): ids.iloc[0]})


def _select_saved_options(
    saved_options: Mapping[str, Any], tables: list[pd.DataFrame], layout: CohortLayout
) -> dict[str, Any]:
    """Drop the options that derive the time scale, if the tables' times are on it already."""
    selected = {name: value for name, value in saved_options.items() if name != "decimal"}
    time = _find_input_column(tables[:1], layout.time, "time")
    has_numeric_times = time is not None and len(time) > 0 and not contains_dates(time)
    for option in _TIME_SCALE_OPTIONS:
        if selected.get(option) not in (None, FIRST_VISIT, NO_ENTRY):
            column = _find_input_column(tables, selected[option])
            if column is None or (has_numeric_times and len(column) and contains_dates(column)):
                del selected[option]
    return selected


def _check_time_scale(
    cohort: Cohort,
    saved_options: Mapping[str, Any],
    options: Mapping[str, Any],
    defects: DefectList,
) -> None:
    """Reject options that would put the times on another scale than that of the fit."""
    saved_unit = saved_options.get("unit", "years" if saved_options.get("origin") else None)
    if saved_unit and options.get("unit", saved_unit) != saved_unit:
        defects.add(
            f"unit is '{options['unit']}', but the fit's times are in {saved_unit}. Omit "
            f"{format_option('unit')} or, if it is intended, give "
            f"{format_option('allow_extreme', 'time')}."
        )
    age_column = saved_options.get("entry_age")
    if not age_column or "entry_age" in options or not cohort.read_options.get("entry_age"):
        return
    if cohort.entry is not None and len(cohort.visit_time):
        entry_age = cohort.entry[cohort.visit_patient]
        if (np.min(cohort.visit_time - 2 * entry_age) > -0.5) and entry_age.min() > 1:
            defects.add(
                f"The fit adds '{age_column}' to every time, but these times look like ages "
                f"already. If they are, give {format_option('entry_age', NO_ENTRY)}; otherwise "
                f"give {format_option('entry_age', age_column)}."
            )
