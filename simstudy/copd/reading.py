"""Reading the patients of the COPD equations from typed values, tables or a cohort."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from simstudy.copd.inputs import ID_HEADERS, INPUT_NAMES, InputTable, find_input_column
from simstudy.copd.patients import CopdPatients
from simstudy.core import limits
from simstudy.core.arrays import Column, Columns, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.copd_equations import LHS_AGES, LHS_YEARS
from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.io.cells import parse_number
from simstudy.io.cohorts.layout import format_option
from simstudy.io.summary_rows import check_summary_rows
from simstudy.io.tables import TableSource, read_table

Measurements = TableSource | Mapping[float, float] | list[tuple[float, float]]
type _Visits = tuple[IntArray, FloatArray, FloatArray]
"""The patient index, time and FEV1 of each measurement."""

# Twice the span of the Lung Health Study, as for a fitted model.
MAX_SUPPORTED_YEARS = 2 * LHS_YEARS
_MAX_SUPPORTED_AGE = 2 * LHS_AGES[1] - LHS_AGES[0]
_MAX_BODY_MASS_INDEX = 50
_FEV1_TOLERANCE = 1e-9  # litres; absorbs rounding error only


def read_patients(
    source: TableSource | None,
    measurements: Measurements | None,
    inputs: Mapping[str, Any],
    decimal: str | None = None,
    encoding: str | None = None,
    allow_extreme: Collection[str] = (),
) -> tuple[CopdPatients, list[str]]:
    """Return the patients of `source`, or one patient from `inputs`, and the unused columns."""
    for name in inputs.keys() - INPUT_NAMES:
        raise InputError(f"There is no input '{name}'. {suggest_choice(name, INPUT_NAMES)}")
    if array_inputs := [name for name, value in inputs.items() if np.ndim(value)]:
        raise InputError(
            f"Give one value of {format_list(array_inputs)}, or the patients as a table."
        )
    read_input = partial(_read_input_table, decimal=decimal, encoding=encoding)
    frame = pd.DataFrame(index=[0]) if source is None else read_input(source, "patients")
    if len(frame) == 0:
        raise InputError("The table of patients has no rows.")
    limits.check_limit(limits.MAX_PATIENTS, len(frame), "patients", "Split the file.")
    constants = {name: value for name, value in inputs.items() if value is not None}
    table = InputTable(frame, constants=constants)
    if measurements is None and not table.has_input("fev1"):
        hint = f" The columns are: {format_list(frame.columns, 20)}." if source is not None else ""
        raise InputError(f"Give fev1, the FEV1 at baseline in litres.{hint}")
    ids = _read_ids(table)
    visits = _read_visits(measurements, table, ids, read_input)
    patients = _build_patients(table, ids, *_add_baseline(table, visits))
    _check_extrapolation(table, patients, allow_extreme)
    table.defects.raise_if_any()
    used = {table.find_column(name) for name in ("id", *INPUT_NAMES)}
    return patients, [str(column) for column in frame.columns if column not in used]


def extract_copd_patients(cohort: Cohort, inputs: Columns, fev1: FloatArray) -> CopdPatients:
    """Return the patients of `cohort`, with covariates `inputs` and `fev1` at its visits."""
    table = InputTable(pd.DataFrame({"id": cohort.ids, **inputs}, copy=False))
    # Only units are validated: single simulated values follow the model's normal tails.
    for name, value in (("fev1", np.median(fev1)), ("time", cohort.time.max())):
        InputTable(pd.DataFrame({name: [value]}), table.defects).read_numbers(name)
    baseline = np.full(len(cohort), np.nan)
    visits = cohort.visit_patient, cohort.visit_time, fev1
    patients = _build_patients(table, cohort.ids, baseline, visits)
    table.defects.raise_if_any()
    return patients


def _build_patients(
    table: InputTable, ids: Column, baseline: FloatArray, visits: _Visits
) -> CopdPatients:
    covariates = {name: table.read_numbers(name) for name in ("age", "weight", "height", "oconnor")}
    male = table.read_codes(
        "male" if table.has_input("male") and not table.has_input("sex") else "sex"
    )
    return CopdPatients(
        ids,
        covariates | {"male": np.where(male < 0, np.nan, male)},
        table.read_codes("smoking"),
        table.read_codes("ethnicity")
        if table.has_input("ethnicity")
        else np.zeros(len(ids), np.int64),
        table.read_codes("ipratropium") == 1,
        np.nan_to_num(table.read_numbers("jump")),
        baseline,
        *visits,
    )


def _check_extrapolation(
    table: InputTable, patients: CopdPatients, allow_extreme: Collection[str]
) -> None:
    """Add a defect for values that are possible, but far outside the fitted data."""
    age, weight, height = (patients.covariates[name] for name in ("age", "weight", "height"))
    is_distant = np.abs(patients.visit_time) > MAX_SUPPORTED_YEARS
    defects = {
        "age": (
            age > _MAX_SUPPORTED_AGE,
            f"age is over {_MAX_SUPPORTED_AGE:g}, but the equations were fitted to ages "
            f"{LHS_AGES[0]:g} to {LHS_AGES[1]:g}",
        ),
        "weight": (
            weight > _MAX_BODY_MASS_INDEX * height**2,
            f"weight gives a body mass index over {_MAX_BODY_MASS_INDEX}, as pounds in place of "
            "kg do",
        ),
        "time": (
            np.isin(np.arange(len(age)), patients.visit_patient[is_distant]),
            f"time must be in years, not months: a measurement is over {MAX_SUPPORTED_YEARS:g} "
            "from baseline",
        ),
    }
    for name, (rows, message) in defects.items():
        if name not in allow_extreme:
            option = format_option("allow_extreme", name)
            table.add_defect(rows, message, f"If the values are intended, give {option}.")


def parse_measurements(text: str) -> list[tuple[float, float]]:
    """Parse pairs such as ``-1:2.80, 2:2.61``: years from baseline, and litres."""
    pairs = []
    normalized = re.sub(r"\s*:\s*", ":", text.strip(" ,;\n"))
    for pair in filter(None, re.split(r"[,;]?\s+|;", normalized)):
        try:
            year, litres = map(parse_number, pair.split(":"))
        except ValueError:
            raise InputError(
                f"Write a measurement as YEAR:LITRES, such as -1:2.80, not as '{pair}'."
            ) from None
        pairs.append((year, litres))
    return pairs


def _read_input_table(
    source: TableSource, title: str, decimal: str | None, encoding: str | None
) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame) and any(source.index.names):
        source = source.reset_index(drop=not set(source.index.names).isdisjoint(source.columns))
    frame = read_table(source, text=ID_HEADERS, decimal=decimal, encoding=encoding)
    id_column = find_input_column(tuple(frame.columns), "id")
    check_summary_rows(frame, id_column, table_name=f"The {title} table")
    return frame


def _read_ids(table: InputTable) -> Column:
    if (header := table.find_column("id")) is None:
        return np.arange(1, len(table.frame) + 1)
    ids = table.frame[header]
    table.add_defect(ids.isna().to_numpy(), "The id is empty")
    remedy = "Keep one row each, and give other FEV1 values as measurements"
    is_duplicate = (ids.duplicated() & ids.notna()).to_numpy()
    table.add_defect(is_duplicate, f"A patient is listed twice. {remedy}")
    table.defects.raise_if_any()
    return ids.to_numpy(object)


def _read_visits(
    source: Measurements | None,
    patients: InputTable,
    ids: Column,
    read_input: Callable[[TableSource, str], pd.DataFrame],
) -> _Visits:
    """Return the patient index, time and FEV1 of each non-empty, distinct measurement."""
    if source is None or isinstance(source, Mapping | list | tuple):
        pairs = list(source.items() if isinstance(source, Mapping) else source or ())
        if any(np.shape(pair) != (2,) for pair in pairs):
            raise InputError("Give measurements as {years from baseline: litres}, as {-1: 2.8}.")
        if not pairs:
            return np.zeros(0, np.int64), np.zeros(0), np.zeros(0)
        source = pd.DataFrame(pairs, columns=["time", "fev1"])
    table = InputTable(read_input(source, "measurements"), patients.defects)
    matches_by_id = len(ids) > 1 or patients.has_input("id")
    if not (
        table.has_input("time")
        and table.has_input("fev1")
        and (table.has_input("id") or len(ids) == 1)
    ):
        raise InputError(
            f"The measurements need the columns {'id, ' * (len(ids) > 1)}time and fev1, but have "
            f"{format_list(table.frame.columns)}."
        )
    patient = np.zeros(len(table.frame), np.int64)
    if header := table.find_column("id"):
        if matches_by_id and not patients.has_input("id"):
            raise InputError("The patients need an id column, to be matched with measurements.")
        visit_ids = table.frame[header]
        patient = pd.Index(ids if matches_by_id else visit_ids[:1]).get_indexer(pd.Index(visit_ids))
        table.add_defect(patient < 0, "There are measurements of another patient than those given")
    time, fev1 = table.read_numbers("time"), table.read_numbers("fev1")
    table.add_defect(np.isnan(time) & ~np.isnan(fev1), "A measurement has no time")
    keep = ~np.isnan(fev1) & (patient >= 0)
    keep &= ~pd.DataFrame({"patient": patient, "time": time, "fev1": fev1}).duplicated().to_numpy()
    return patient[keep], time[keep], fev1[keep]


def _add_baseline(table: InputTable, visits: _Visits) -> tuple[FloatArray, _Visits]:
    """Return the baseline FEV1 and all measurements. A baseline in both tables counts once."""
    patient, time, fev1 = visits
    given, at_baseline = table.read_numbers("fev1"), time == 0
    measured = (
        pd.Series(fev1[at_baseline]).groupby(patient[at_baseline]).mean().reindex(range(len(given)))
    )
    baseline = np.where(np.isnan(given), measured, given)
    table.add_defect(np.isnan(baseline), "fev1 at baseline is empty or not a number")
    is_new = ~np.isnan(given)
    is_new[patient[at_baseline & (np.abs(fev1 - given[patient]) < _FEV1_TOLERANCE)]] = False
    new = np.flatnonzero(is_new)
    time = np.r_[np.zeros(len(new)), time]
    return baseline, (np.r_[new, patient], time, np.r_[given[new], fev1])
