"""Reading the columns that a model's formulas name."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import BoolArray, Column
from simstudy.core.errors import InputError
from simstudy.core.model import Model
from simstudy.core.step_function import StepFunction
from simstudy.formula.parser import (
    get_formula_variables,
    parse_response,
    parse_terms,
    split_formula,
)
from simstudy.io.cohorts.columns import is_empty, parse_covariate, parse_marker
from simstudy.io.cohorts.families import COUNT_FAMILIES
from simstudy.io.cohorts.follow_up import find_end_column
from simstudy.io.cohorts.missing_codes import ValueKind
from simstudy.io.cohorts.paths import PathReader
from simstudy.io.cohorts.records import Records

_ROLE_COLUMNS = ("id", "time", "event_time", "event")
"""The default names of the required columns, which are also the options that rename them."""
_OPTIONAL_COLUMNS = ("cause", "entry", "dropout", "dropout_time")
_TIME_COMPARISON = re.compile(
    r"(?<=\()\s*(time\s*[<>]=?\s*([\w.]+|`[^`]*`)|([\w.]+|`[^`]*`)\s*[<>]=?\s*time)\s*(?=\))"
)
_NAME_OR_TEXT = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|(?>[\w.]+)(?!\s*\()""")


class ModelVariables(NamedTuple):
    """The columns that a model's formulas name."""

    responses: Mapping[str, tuple[str, ...]]
    """Those of each marker's left-hand side."""
    terms: Mapping[str, frozenset[str]]
    """Those of the right-hand sides, each with the markers whose submodel has it."""
    categories: frozenset[str]
    """Those that C() declares."""
    break_points: frozenset[str]
    """Those that occur only in comparisons with time, such as ``I(time > start)``."""
    counts: frozenset[str]
    """The markers whose family is for counts."""


@dataclass(frozen=True)
class MarkerColumns:
    """The visits' columns that the markers' left-hand sides name."""

    values: dict[str, Column]
    """Empty if any of them cannot be parsed."""
    names: dict[str, list[str]]
    """Each marker's keys in `values`."""
    masks: dict[str, BoolArray]
    """For each marker, the visits in which all its columns are filled."""
    is_measured: BoolArray
    """The visits with any marker."""
    censoring: dict[str, Column]
    """`Cohort.censoring`, for each row of the visits table."""


@dataclass
class CovariateColumns:
    """Covariates with one value per patient, with one per visit, and with a step function."""

    constant: dict[str, Column] = field(default_factory=dict)
    varying: dict[str, Column] = field(default_factory=dict)
    paths: dict[str, StepFunction] = field(default_factory=dict)

    def add_from_history(self, name: str, values: Column | StepFunction) -> None:
        if isinstance(values, StepFunction):
            self.paths[name] = values
        else:
            self.constant[name] = values


@lru_cache(maxsize=256)
def _get_model_variables(model: Model) -> ModelVariables:
    responses, formulas = {}, []
    for name, marker in model.markers.items():
        response, terms = split_formula(marker.formula)
        responses[name] = parse_response(response).variables
        formulas += [(terms, {name}), (marker.random, {name})]
    users: dict[str, frozenset[str]] = {}
    categories: set[str] = set()
    for text, markers in [*formulas, (model.hazard, set(responses))]:
        for factor in (factor for term in parse_terms(text) for factor in term):
            categories.update(factor.category_variables)
            for name in factor.variables:
                users[name] = users.get(name, frozenset()) | markers
    texts = [_TIME_COMPARISON.sub("time", text) for text, _ in [*formulas, (model.hazard, None)]]
    break_points = users.keys() - {name for x in texts for name in get_formula_variables(x)}
    counts = frozenset(name for name, x in model.markers.items() if x.family in COUNT_FAMILIES)
    return ModelVariables(responses, users, frozenset(categories), frozenset(break_points), counts)


def rename_time(model: Model, records: Records) -> Model:
    """Replace the name of the visits' time column with `time` in the formulas."""
    time_name = records.visits.find_name(records.layout.time)
    for name in _get_model_variables(model).terms:
        if name == "time" or time_name is None or records.visits.find_name(name) != time_name:
            continue
        patient_column = None if records.is_long else records.patients.find_name(name)
        end_name = find_end_column(records) or ""
        if patient_column and patient_column != records.patients.find_name(end_name):
            if any("time" in get_formula_variables(x.formula) for x in model.markers.values()):
                continue
            raise InputError(
                f"'{name}' is the time of a visit and also a column of the patients table. In "
                "the formulas, write `time` for the first."
            )
        markers = model.markers
        model = replace(
            model,
            marker=tuple(_replace_with_time(x.formula, name) for x in markers.values()),
            random=_replace_with_time(model.random, name)
            if isinstance(model.random, str)
            else {key: _replace_with_time(x.random, name) for key, x in markers.items()},
            hazard=_replace_with_time(model.hazard, name),
        )
    return model


def _replace_with_time(formula: str, name: str) -> str:
    return _NAME_OR_TEXT.sub(lambda m: "time" if m[0].strip("`") == name else m[0], formula)


def read_markers(records: Records, model: Model, allow_empty: bool) -> MarkerColumns:
    """Read and validate each marker's columns."""
    model_variables = _get_model_variables(model)
    responses = model_variables.responses
    columns: dict[str, Column] = {}
    names: dict[str, list[str]] = {}
    masks: dict[str, BoolArray] = {}
    censoring: dict[str, Column] = {}
    for marker, variables in responses.items():
        names[marker] = [x for x in variables if records.visits.find_name(x)] or [*variables[:1]]
        with records.defects.collect_errors():
            if len(variables) == 1 and not records.visits.find_name(variables[0]):
                _check_single_response(marker)
            for name in names[marker]:
                cells = records.visits.get_cells(name)
                columns[name], signs = parse_marker(cells, records.layout.decimal)
                if signs is not None:
                    censoring[name] = signs
            masks[marker] = ~reduce(np.logical_or, [np.isnan(columns[x]) for x in names[marker]])
            if not (allow_empty or np.count_nonzero(masks[marker])):
                raise InputError(f"The marker's column '{names[marker][0]}' is empty.")
    is_measured = (
        reduce(np.logical_or, masks.values())
        if masks
        else np.full(len(records.patient_index), not responses)
    )
    has_several = len(responses) > 1
    if has_several:
        _check_distinct_columns(records, masks.keys() & columns.keys())
    if empty_count := len(is_measured) - np.count_nonzero(is_measured):
        subject = "every marker" if has_several else "the marker"
        records.notes.append(f"Visits left out because {subject} is empty: {empty_count:,}.")
    records.check_known_patients(is_measured)
    for marker, mask in masks.items():
        mask &= is_measured
        kind: ValueKind = "count" if marker in model_variables.counts else "number"
        for name in names[marker]:
            if name in censoring:  # a limit is round and extreme, as a missing-value code is
                records.check_filled(columns[name], name, mask)
                records.check_codes(columns[name], name, mask & (censoring[name] == 0))
            else:
                records.check_numbers(columns[name], name, mask, kind)
    values = columns if len(masks) == len(names) else {}
    return MarkerColumns(values, names, masks, is_measured, censoring)


def _check_single_response(response: str) -> None:
    if re.search("[+,]", response):
        raise InputError(
            f"There is no column '{response}'. For several markers, give one formula each, as in "
            "marker=['fev1 ~ time', 'bmi ~ time'] (repeat --marker)."
        )


def _check_distinct_columns(records: Records, names: Collection[str]) -> None:
    labels = [records.visits.find_name(name) for name in sorted(names)]
    for label in dict.fromkeys(label for label in labels if labels.count(label) > 1):
        records.defects.add(f"`marker` has several formulas for the column '{label}'. Keep one.")


def read_covariates(
    records: Records,
    model: Model,
    keep: Iterable[str],
    categories: Collection[str],
    markers: MarkerColumns,
    is_used: BoolArray,
    path_readers: Sequence[PathReader],
) -> CovariateColumns:
    """Read and validate the covariates that `model`, `keep` and `categories` name."""
    responses, terms, declared_categories, break_points, _ = _get_model_variables(model)
    response_names = [name for names in responses.values() for name in names]
    marker_names = {name for names in markers.names.values() for name in names}
    patient_level = [name for name in response_names if name not in marker_names]
    columns = CovariateColumns()
    for name in dict.fromkeys([*patient_level, *terms, *keep, *categories]):
        if name == "time":
            continue
        is_category = name in declared_categories or name in categories
        is_required = is_used
        if len(markers.masks) > 1 and (name in terms or name in marker_names):
            masks = [mask for key, mask in markers.masks.items() if key in terms.get(name, ())]
            is_required = is_used & np.any(masks, axis=0)
        with records.defects.collect_errors():
            if name in terms and name in markers.masks and len(markers.masks) > 1:
                raise InputError(
                    f"'{name}' is a marker, so it cannot be a covariate too. A marker enters the "
                    "hazard through `association`, and other markers through the correlation of "
                    "their random effects."
                )
            if (
                records.histories
                and name not in marker_names
                and _read_from_history(records, name, is_category, is_used, path_readers, columns)
            ):
                continue
            values, is_varying = _read_covariate(records, name, is_category, is_required)
            rows = is_required if is_varying else None
            if name in break_points and not is_varying and values.dtype.kind == "f":
                _check_break_points(records, values, name)
            elif values.dtype.kind == "f" and not is_category:
                records.check_numbers(values, name, rows)
            else:
                records.check_filled(values, name, rows)
            if not records.is_long and name not in response_names:
                _check_tables_agree(records, name, values, is_category)
            (columns.varying if is_varying else columns.constant)[name] = values
            continue
        records.is_complete = False
    return columns


def _check_break_points(records: Records, values: Column, name: str) -> None:
    """Validate the times of a change. A large one, such as 999, means never and is no code."""
    if (is_invalid := ~np.isfinite(values)).any():
        raise InputError(
            f"The column '{name}' is empty or infinite for {records.format_patients(is_invalid)}. "
            "If the change never happens, give a time after all follow-up, such as 99999. Removing "
            "such patients would bias the fit."
        )
    if (values < 0).any():
        records.check_codes(np.where(values < values.max(), values, np.nan), name, kind="time")


def _read_from_history(
    records: Records,
    name: str,
    is_category: bool,
    is_used: BoolArray,
    path_readers: Sequence[PathReader],
    columns: CovariateColumns,
) -> bool:
    """Add the covariate to `columns`, or return False if the other tables provide it."""
    if not any(history.table.find_name(name) for history in records.histories):
        return False
    readers = [reader for reader in path_readers if reader.table.find_name(name)]
    if not readers:  # the times have a defect
        return True
    if records.intervals is None and not records.is_long and records.patients.find_name(name):
        values = parse_covariate(records.patients.get_column(name), is_category=is_category)
        readers[0].check_agreement(name, is_category, values, "patients")
        return False
    first, *others = readers
    if first.table is records.visits:
        cells = parse_covariate(records.visits.get_column(name), is_category=is_category)
        if not (len(records.collapse_visits(cells)[1]) or is_empty(cells[is_used]).any()):
            return False
    path = first.read_covariate(name, is_category)
    for reader in others:
        reader.check_agreement(name, is_category, path, "patients")
    if records.visits.find_name(name) and all(x.table is not records.visits for x in readers):
        first.check_visits(name, is_category, path, is_used)
    columns.add_from_history(name, path)
    return True


def _read_covariate(
    records: Records, name: str, is_category: bool, is_used: BoolArray
) -> tuple[Column, bool]:
    """Return a covariate's values, and whether they are per visit rather than per patient."""
    if not records.is_long and records.patients.find_name(name):
        return parse_covariate(records.patients.get_cells(name), is_category=is_category), False
    if not records.visits.find_name(name):
        raise InputError(f"There is no column '{name}'. {records.suggest_column(name)}")
    values = parse_covariate(records.visits.get_cells(name), is_category=is_category)
    collapsed, varying_patients = records.collapse_visits(values)
    if len(varying_patients) or is_empty(values[is_used]).any():
        return values, True
    return collapsed, False


def add_other_columns(
    records: Records,
    columns: CovariateColumns,
    marker_names: Iterable[str],
    path_readers: Sequence[PathReader],
) -> None:
    """Add the remaining parsable columns to `columns`, without reporting their defects."""
    constant, varying = columns.constant, columns.varying
    renamed = [getattr(records.layout, option) for option in ("visit_id", *_ROLE_COLUMNS)]
    known = [*marker_names, *varying, *filter(None, renamed), *_ROLE_COLUMNS, *_OPTIONAL_COLUMNS]
    known += [name for history in records.histories for name in history.time_names]
    for reader in path_readers:
        excluded = {reader.table.find_name(name) for name in (*known, *constant, *columns.paths)}
        for name in reader.table.names:
            if isinstance(name, str) and name not in excluded:
                with suppress(InputError):
                    columns.add_from_history(
                        name, reader.read_covariate(name, False, is_required=False)
                    )
    # The last of a patient's intervals does not give their baseline values.
    tables = [records.visits] if records.intervals else [records.patients, records.visits]
    for table in dict.fromkeys(tables):
        excluded = {table.find_name(name) for name in (*known, *constant, *columns.paths)}
        for name in (
            name for name in table.names if isinstance(name, str) and name not in excluded
        ):
            with suppress(InputError):
                values = parse_covariate(table.get_column(name))
                is_per_visit = table is records.visits
                collapsed, changes = (
                    records.collapse_visits(values) if is_per_visit else (values, ())
                )
                if len(changes):
                    varying[name] = values
                else:
                    constant[name] = collapsed


def _check_tables_agree(records: Records, name: str, values: Column, is_category: bool) -> None:
    """Refuse a column with two meanings, such as age at entry and age at the visit."""
    is_shared = records.visits.find_name(name) not in (
        None,
        records.visits.find_name(records.layout.time),
    )
    if not (is_shared and records.patients.find_name(name)):
        return
    visit_values = parse_covariate(records.visits.get_column(name), is_category=is_category)
    rows = ~is_empty(visit_values) & (records.patient_index >= 0)
    differs = visit_values[rows] != values[records.patient_index[rows]]
    if differs.any():
        raise InputError(
            f"Both tables have a column '{name}', and they differ for "
            f"{records.format_patients(records.patient_index[rows][differs])}. Rename "
            "one of them."
        )
