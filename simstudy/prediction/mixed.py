"""Empirical Bayes prediction of a marker from a fitted mixed model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core import limits
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.formula.design import IndexedColumns
from simstudy.io.tables import TableSource
from simstudy.models.longitudinal import MixedModel
from simstudy.prediction.future import hold_covariates
from simstudy.prediction.history import get_prediction_times
from simstudy.prediction.input_checks import InputChecker
from simstudy.prediction.marker_forecasts import forecast_mixed_marker
from simstudy.prediction.reading import read_new_patients


def predict_mixed(
    fit: Fit[MixedModel] | MixedModel,
    visits: Cohort | TableSource,
    patients: TableSource | None = None,
    *,
    times: Sequence[float],
    future_covariates: TableSource | None = None,
    level: float = 0.95,
    **layout: Any,
) -> pd.DataFrame:
    """Predict each patient's marker at `times` from all their visits, with the parameters as known.

    Parameters
    ----------
    fit
        A fit of the estimator "mixed".
    visits, patients
        The patients' tables, or a `Cohort`.
    times
        On the fit's time scale.
    future_covariates
        As in `predict_risk`. By default, covariates keep their value at the last visit.
    level
        The intervals' coverage.
    **layout
        Column options, as in `predict_risk`.

    Returns
    -------
    pandas.DataFrame
        A row for each patient and time, with the mean and both kinds of interval.

    Raises
    ------
    InputError
        If the tables have defects, or values far outside the fitted data. All are listed.
    """
    model, grid = get_mixed_model(fit), np.asarray(times, dtype=float).ravel()
    if not (len(grid) and np.isfinite(grid).all()):
        raise InputError(f"times must be finite numbers, such as [1, 2, 3]; got {grid.tolist()}.")

    def build_history(cohort: Cohort) -> Cohort:
        return hold_covariates(model, cohort, get_prediction_times(cohort, None))

    def check_inputs(cohort: Cohort, checker: InputChecker) -> None:
        checker.check_time_unit(cohort)
        checker.check_history(build_history(cohort))
        for time in (grid.min(), grid.max()):
            checker.check_prediction_times(cohort, np.full(len(cohort), time), "times")

    layout["future_covariates"] = future_covariates
    cohort = build_history(read_new_patients(fit, visits, patients, layout, check_inputs))
    limits.check_limit(limits.MAX_VISITS, len(cohort) * len(grid), "predictions", "Reduce `times`.")
    if varying := set(model.fixed.variables + model.random.variables) & set(cohort.measurements):
        raise InputError(
            f"'{min(varying)}' changes from visit to visit, so its future values are unknown. "
            "Give it in `time_varying`."
        )
    patient_index, time = np.arange(len(cohort)).repeat(len(grid)), np.tile(grid, len(cohort))
    future = IndexedColumns(cohort.get_covariates(), patient_index, {"time": time})
    columns = forecast_mixed_marker(model, cohort, patient_index, future).to_columns(level)
    return pd.DataFrame({"id": cohort.ids[patient_index], "time": time, **columns})


def get_mixed_model(fit: object) -> MixedModel:
    model = getattr(fit, "model", fit)
    if not isinstance(model, MixedModel):
        raise InputError(
            "`fit` must be a mixed model of one marker. Fit one with estimator='mixed'."
        )
    return model
