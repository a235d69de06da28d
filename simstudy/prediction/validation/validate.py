"""Predicting a cohort's later visits from its first ones, and scoring the result."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from simstudy.copd.grades import GRADE_LOWER_BOUNDS
from simstudy.copd.inputs import find_input_column
from simstudy.copd.patients import CopdPatients
from simstudy.copd.published import forecast_published_fev1
from simstudy.copd.reading import extract_copd_patients
from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.copd_equations import get_equation
from simstudy.core.errors import InputError, format_list
from simstudy.core.fit import Fit
from simstudy.core.model import Model
from simstudy.formula.parser import parse_response
from simstudy.io.cohorts.reader import read_cohort
from simstudy.io.cohorts.records import find_time_varying_path
from simstudy.io.tables import TableSource
from simstudy.metrics.prediction import compute_concordance, compute_marker_scores
from simstudy.models.longitudinal import (
    MixedModel,
    evaluate_response,
    get_visit_columns,
    select_measured_visits,
)
from simstudy.models.marker_forecast import MarkerForecast
from simstudy.prediction.future import hold_covariates
from simstudy.prediction.history import get_prediction_times
from simstudy.prediction.input_checks import InputChecker
from simstudy.prediction.marker_forecasts import forecast_mixed_marker
from simstudy.prediction.mixed import get_mixed_model
from simstudy.prediction.reading import read_input_tables, read_new_patients
from simstudy.prediction.saved import get_training_summary
lazy from simstudy.prediction.validation.plots import plot_validation
lazy from simstudy.rendering.tables import FormattedTable, render_notebook_html

_GRADE_INPUTS = ("age", "sex", "male", "height", "ethnicity")
_EQUATION_INPUTS = (*_GRADE_INPUTS, "weight", "smoking", "ipratropium", "jump", "oconnor")


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """Predicted and observed values at the later visits, as `validate` returns them.

    Attributes
    ----------
    marker
        The response of the model.
    level
        The nominal coverage of the intervals.
    rows
        The columns of `predictions`.
    """

    marker: str
    level: float
    rows: Columns

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row for each visit: `id`, `time`, `period`, `observed`, `mean` and both intervals."""
        return pd.DataFrame(dict(self.rows))

    @cached_property
    def overall(self) -> dict[str, float]:
        """Each measure over all predicted visits."""
        return _score_rows(self.rows)

    def score_period(self, period: float) -> dict[str, float]:
        """Return each measure over one period's visits, or none if it has no visits."""
        if not (is_in_period := self.rows["period"] == period).any():
            return {}
        return _score_rows({name: values[is_in_period] for name, values in self.rows.items()})

    @cached_property
    def measures(self) -> pd.DataFrame:
        """The measures and their counts: a row for "all" visits, and one for each period."""
        groups = [("all", self.predictions["id"], self.overall)]
        for period in np.unique(self.rows["period"]):
            ids = self.predictions["id"][self.rows["period"] == period]
            groups.append((f"{period:g}", ids, self.score_period(period)))
        return pd.DataFrame(
            {"period": label, "patients": ids.nunique(), "visits": len(ids), **scores}
            for label, ids, scores in groups
        ).set_index("period")

    def plot(self) -> Figure:
        """Plot observed against predicted values, their means over time, and the coverage."""
        return plot_validation(self.predictions, self.marker, self.level)

    def __repr__(self) -> str:
        return self.measures.round(3).to_string()

    def _repr_html_(self) -> str:
        caption = f"Accuracy of the predictions of {self.marker}."
        return render_notebook_html(FormattedTable.from_frame(self.measures.reset_index(), caption))


def _score_rows(rows: Columns) -> dict[str, float]:
    """Add the C statistic of GOLD grades, where the rows have a healthy `reference` FEV1."""
    scores = compute_marker_scores(rows)
    if "reference" in rows:
        is_graded = ~np.isnan(rows["reference"])
        one_percent = rows["reference"][is_graded] / 100
        observed, predicted = (rows[name][is_graded] / one_percent for name in ("observed", "mean"))
        # As in the equations' publication, severe and very severe are one grade.
        grade = np.searchsorted(GRADE_LOWER_BOUNDS[1::-1], observed, side="right")
        scores["c_statistic"] = compute_concordance(predicted, grade)
    return scores


def validate(
    model: Fit[MixedModel] | MixedModel | str,
    visits: Cohort | TableSource,
    patients: TableSource | None = None,
    *,
    known: int = 1,
    period: float = 1.0,
    grades: bool = True,
    level: float = 0.95,
    **layout: Any,
) -> Validation:
    """Predict each patient's later visits from their first `known` ones, and score the result.

    Covariates in `time_varying` keep their value at the last known visit.

    Parameters
    ----------
    model
        A fitted mixed model, or a published equation: "full", "no_oconnor" or "fev1_alone".
    visits, patients
        The validation cohort's tables, or a `Cohort`.
    known
        The number of each patient's first visits that the predictions condition on.
    period
        The measures are also given by visit time, rounded to a multiple of `period`.
    grades
        Add the C statistic for GOLD grades, which needs FEV1 in litres and the columns `age`,
        `sex` and `height`.
    level
        The intervals' coverage.
    **layout
        Column options, as in `predict_risk`. They override those that `model` was read with.

    Returns
    -------
    Validation
        The `overall` scores, the `measures` by year, the `predictions` by visit, and `plot()`.

    Raises
    ------
    InputError
        If the tables have defects or values far outside the fitted data, or if no patient has
        more than `known` visits.
    """
    if known < 1 or not period > 0:
        raise InputError(f"known must be at least 1 and period positive; got {known}, {period}.")
    source = model if isinstance(model, str) else get_mixed_model(model)
    keep: list[str] = []
    if not isinstance(visits, Cohort):
        if layout.get("time_varying") is None and patients is None:
            layout["time_varying"] = find_time_varying_path(visits)
        saved_options = {} if isinstance(model, str) else get_training_summary(model).read_options
        tables = read_input_tables(visits, patients, saved_options, layout)
        keep += _find_copd_columns(source, grades, tables[-1].columns).values()
        visits, patients = tables[0], tables[1] if len(tables) > 1 else None
    if not isinstance(model, str):
        visits = read_new_patients(model, visits, patients, layout, _check_inputs, keep)
    elif not isinstance(visits, Cohort):
        formulas = Model("fev1 ~ time")
        visits = read_cohort(*tables, model=formulas, keep=keep, need_outcomes=False, **layout)
    return validate_cohort(source, visits, known, period, grades, level)


def _check_inputs(cohort: Cohort, checker: InputChecker) -> None:
    checker.check_time_unit(cohort)
    checker.check_history(cohort)


def validate_cohort(
    model: MixedModel | str,
    cohort: Cohort,
    known_count: int,
    period: float = 1.0,
    grades: bool = True,
    level: float = 0.95,
) -> Validation:
    """Compute `validate` without its input checks, which a simulated cohort does not need."""
    marker = "fev1" if isinstance(model, str) else model.response
    cohort = select_measured_visits(marker, cohort)
    visit_rank = np.arange(len(cohort.visit_time)) - cohort.visit_offsets[cohort.visit_patient]
    if (is_known := visit_rank < known_count).all():
        raise InputError(f"No patient has a visit after the first {known_count}. Reduce `known`.")
    if not isinstance(model, str):
        landmarks = get_prediction_times(cohort.select_visits(is_known), None)
        cohort = hold_covariates(model, cohort, landmarks)
    history, future = cohort.select_visits(is_known), cohort.select_visits(~is_known)
    headers = _find_copd_columns(model, grades, cohort.covariates)
    inputs = {name: cohort.covariates[header] for name, header in headers.items()}
    grades = grades and {"age", "height"} <= set(inputs) and bool({"sex", "male"} & set(inputs))

    patient_index, time = future.visit_patient, future.visit_time
    known_values = evaluate_response(marker, history)
    if isinstance(model, str):
        patients = extract_copd_patients(history, inputs, known_values)
        forecast = _forecast_from_equation(model, patients, patient_index, time)
    else:
        forecast = forecast_mixed_marker(model, history, patient_index, get_visit_columns(future))
        if grades:
            try:
                patients = extract_copd_patients(history, inputs, known_values)
            except InputError as error:
                raise InputError(f"{error}\nOr omit the GOLD grades with grades=False.") from None
    rows = {
        "id": cohort.ids[patient_index],
        "time": time,
        "period": period * np.maximum(np.floor(time / period + 0.5), 1),
        "observed": evaluate_response(marker, future),
        **forecast.to_columns(level),
    }
    if grades:
        rows["reference"] = patients.compute_reference_fev1(patient_index, time)
    return Validation(marker, level, rows)


def _find_copd_columns(
    model: MixedModel | str, grades: bool, headers: Iterable[str]
) -> dict[str, str]:
    """Map each COPD input that the equation or the GOLD grades use to its name in `headers`."""
    has_raw_response = isinstance(model, str) or parse_response(model.response).is_column
    names: Iterable[str] = _GRADE_INPUTS if grades and has_raw_response else ()
    if isinstance(model, str) and "age" in (terms := get_equation(model).terms):
        names = (name for name in _EQUATION_INPUTS if name != "oconnor" or name in terms)
    return {name: header for name in names if (header := find_input_column(tuple(headers), name))}


def _forecast_from_equation(
    name: str, patients: CopdPatients, patient_index: IntArray, time: FloatArray
) -> MarkerForecast:
    equation = get_equation(name)
    missing_masks = patients.missing_inputs if "age" in equation.terms else {}
    if "oconnor" in equation.terms:
        missing_masks = missing_masks | {"oconnor": np.isnan(patients.covariates["oconnor"])}
    if missing := [column for column, mask in missing_masks.items() if mask.any()]:
        raise InputError(
            f"The equation '{name}' needs one value per patient of: {format_list(missing)}. Add "
            "those columns, or choose a simpler equation."
        )
    cases = np.arange(len(patients.ids)), patients.smoking
    return forecast_published_fev1(equation, patients, *cases, patient_index, time)
