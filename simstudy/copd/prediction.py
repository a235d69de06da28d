"""Predicting FEV1, GOLD grades and rapid decline from the published equations."""

from collections.abc import Sequence
from itertools import compress
from numbers import Real
from typing import Any, get_args

import numpy as np
import pandas as pd

from simstudy.copd.grades import ETHNICITIES, compute_grade_probabilities
from simstudy.copd.inputs import MAX_YEARS
from simstudy.copd.patients import CopdPatients, NoteMasks
from simstudy.copd.published import forecast_published_fev1
from simstudy.copd.reading import MAX_SUPPORTED_YEARS, Measurements, read_patients
from simstudy.copd.result import CopdPrediction
from simstudy.core import limits
from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.copd_equations import EQUATIONS, LHS_YEARS, SMOKING
from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError
from simstudy.io.cohorts.layout import format_option
from simstudy.io.tables import TableSource
from simstudy.models.marker_forecast import MarkerForecast, Target


def predict_copd(
    patients: TableSource | None = None,
    *,
    measurements: Measurements | None = None,
    years: float | Sequence[float] = LHS_YEARS,
    compare: bool = False,
    rapid: float = 40.0,
    chances_of: Target = "latent",
    level: float = 0.95,
    decimal: str | None = None,
    encoding: str | None = None,
    allow_extreme: str | Sequence[str] = (),
    **inputs: Any,
) -> CopdPrediction:
    """Predict post-bronchodilator FEV1 in smokers with mild to moderate COPD.

    Each patient gets the largest equation that their inputs allow.

    Parameters
    ----------
    patients
        A table with a row for each patient, whose columns are named like the inputs.
    measurements
        Further FEV1 values: ``{years from baseline: litres}``, or a table with `id`, `time` and
        `fev1`.
    years
        The last year, or a list of times.
    compare
        Add predictions for continued smoking and for sustained quitting.
    rapid
        The threshold of rapid decline, in mL a year.
    chances_of
        Whether probabilities are for the "latent" FEV1, as in the paper, or a "measurement".
    level
        The intervals' coverage.
    decimal, encoding
        The files' decimal mark and text encoding, where they are ambiguous.
    allow_extreme
        Any of "age", "weight", "time" and "years", to accept values far outside the study's data.
    **inputs
        `fev1` (litres), `age`, `sex`, `weight` (kg), `height` (m), `smoking`, `oconnor`,
        `ethnicity`, `ipratropium` and `jump` (litres). They hold for every row of `patients`.

    Returns
    -------
    CopdPrediction
        The tables `years` and `summary`, with methods to plot them.

    Raises
    ------
    InputError
        The message has a line for each defect of the inputs.

    References
    ----------
    Zafari et al. (2016). CMAJ 188, 1004-1011. doi:10.1503/cmaj.151483
    """
    if chances_of not in get_args(Target):
        raise InputError(f"chances_of must be 'latent' or 'measurement', not {chances_of!r}.")
    if not 1 <= rapid <= 1000:
        raise InputError(f"rapid must be from 1 to 1000 mL a year, such as 40; got {rapid:g}.")
    times = _build_time_grid(years)
    allowed = [allow_extreme] if isinstance(allow_extreme, str) else allow_extreme
    defects = DefectList()
    if times[-1] > MAX_SUPPORTED_YEARS and "years" not in allowed:
        defects.add(
            f"years is {times[-1]:g}, but the equations were fitted to {LHS_YEARS:g} years. "
            f"Give at most {MAX_SUPPORTED_YEARS:g} or, if it is intended, "
            f"{format_option('allow_extreme', 'years')}."
        )
    with defects.collect_errors():
        cohort, unused = read_patients(patients, measurements, inputs, decimal, encoding, allowed)
    defects.raise_if_any()
    case_patient, smoking = _build_cases(cohort, compare)
    row_count = len(case_patient) * len(times)
    limits.check_limit(
        limits.MAX_VISITS, row_count, "predictions", "Request fewer patients or years."
    )
    forecast = _forecast_cases(cohort, case_patient, smoking, times)
    reference = cohort.compute_reference_fev1(case_patient[:, None], times)
    litres = {name: np.maximum(values, 0) for name, values in forecast.to_columns(level).items()}
    by_year = litres | {"percent_predicted": 100 * litres["mean"] / reference}
    by_year |= compute_grade_probabilities(forecast, reference, chances_of)

    baseline, horizon = cohort.fev1[case_patient], times[-1]
    error_variance = np.ravel(forecast.error_variance)
    last = MarkerForecast(forecast.mean[:, -1], forecast.latent_variance[:, -1], error_variance)
    changes = {
        f"change_ml_{name}".removesuffix("_mean"): 1000 * (values[:, -1] - baseline) / horizon
        for name, values in litres.items()
    }
    notes = list(cohort.iterate_extrapolation_notes(horizon))
    is_extrapolated = np.any([mask for _, mask in notes], axis=0)
    notes += cohort.iterate_missing_input_notes()
    equations = pd.Index(list(EQUATIONS))
    labels: dict[str, Any] = {
        "id": pd.Series(cohort.ids).array.take(case_patient),
        "smoking": pd.Categorical.from_codes(smoking, pd.Index(SMOKING)),
        "equation": pd.Categorical.from_codes(cohort.equation, equations)[case_patient],
        "outside_population": is_extrapolated[case_patient],
    }
    summary = labels | {"year": horizon, "fev1": baseline, **changes}
    summary["rapid_decline"] = last.compute_probability_below(
        baseline - rapid * horizon / 1000, chances_of
    )
    summary |= {name: values[:, -1] for name, values in by_year.items()}
    groups = np.where(cohort.ethnicity < len(ETHNICITIES), cohort.ethnicity, -1)
    summary["ethnicity"] = pd.Categorical.from_codes(groups[case_patient], pd.Index(ETHNICITIES))
    summary["notes"] = _join_notes(notes)[case_patient]
    table = {name: column.repeat(len(times)) for name, column in labels.items()}
    table |= {"year": np.tile(times, len(case_patient))}
    table |= {name: values.ravel() for name, values in by_year.items()}
    tables = pd.DataFrame(table, copy=False), pd.DataFrame(summary)
    return CopdPrediction(*tables, cohort, level, rapid, chances_of, tuple(unused))


def _build_time_grid(years: float | Sequence[float]) -> FloatArray:
    times = np.unique(np.asarray(years, dtype=float))
    if not (len(times) and times[0] >= 0 and 0 < times[-1] <= MAX_YEARS):
        raise InputError(f"years must be after baseline and at most {MAX_YEARS}, not {years}.")
    if isinstance(years, Real):
        times = np.append(np.arange(times[0]), times)
    return times.astype(np.int64) if (times % 1 == 0).all() else times


def _build_cases(patients: CopdPatients, compare: bool) -> tuple[IntArray, IntArray]:
    """Return each case's patient index and smoking code, with the actual behaviour first."""
    uses_smoking = patients.equation < len(EQUATIONS) - 1
    actual = np.where(uses_smoking, patients.smoking, -1)
    alternatives = [SMOKING.index(name) for name in ("continuous", "sustained") if compare]
    smoking = np.column_stack([actual, *(np.full_like(actual, code) for code in alternatives)])
    is_included: BoolArray = (smoking != actual[:, None]) & uses_smoking[:, None]
    is_included[:, 0] = True
    return np.nonzero(is_included)[0], smoking[is_included]


def _forecast_cases(
    patients: CopdPatients, case_patient: IntArray, smoking: IntArray, times: FloatArray
) -> MarkerForecast:
    """Forecast each case from its equation, with a row per case and a column per time."""
    mean, variance = np.empty((2, len(case_patient), len(times)))
    error_variance = np.empty((len(case_patient), 1))
    for index, equation in enumerate(EQUATIONS.values()):
        rows = np.flatnonzero(patients.equation[case_patient] == index)
        if len(rows):
            cases = case_patient[rows], smoking[rows], np.arange(len(rows))[:, None]
            forecast = forecast_published_fev1(equation, patients, *cases, times)
            mean[rows], variance[rows] = forecast.mean, forecast.latent_variance
            error_variance[rows] = forecast.error_variance
    return MarkerForecast(mean, variance, error_variance)


def _join_notes(notes: NoteMasks) -> pd.Categorical[str]:
    """Return each patient's notes as one text, joined once for each combination that occurs."""
    texts, masks = zip(*notes, strict=True)
    bit_values = 2 ** np.arange(len(texts))
    codes, combinations = pd.factorize(bit_values @ np.array(masks))
    joined = [" ".join(compress(texts, bits & bit_values)) for bits in combinations]
    return pd.Categorical.from_codes(codes, pd.Index(joined))
