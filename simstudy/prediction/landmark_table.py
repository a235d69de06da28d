"""`predict_risk` for a landmark fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, format_list
from simstudy.core.fit import Fit
from simstudy.estimators.cox.landmark import LandmarkModel
from simstudy.estimators.cox.measurements import MarkerSteps
from simstudy.formula.design import Design
from simstudy.formula.factor import Factor
from simstudy.formula.parser import parse_formula
from simstudy.io.tables import TableSource
from simstudy.models.longitudinal import LongitudinalSubmodel, MixedModel
from simstudy.models.processes import COMPOSITE
from simstudy.prediction.future import FUTURE_OPTION
from simstudy.prediction.history import Now, build_histories
from simstudy.prediction.input_checks import InputChecker
from simstudy.prediction.reading import read_new_patients
from simstudy.prediction.training import ModelInputs


def tabulate_landmark_risks(
    fit: Fit[Any],
    visits: TableSource | Cohort,
    patients: TableSource | None,
    horizons: FloatArray,
    now: Now,
    layout: Mapping[str, Any],
) -> pd.DataFrame:
    """Return the table of `predict_risk`, with NaN limits."""
    model = fit.model
    if not isinstance(model, LandmarkModel) or fit.cohort is None:
        raise InputError("To predict, fit with simstudy.fit(..., estimator='landmark').")
    if layout["future_covariates"] is not None:
        raise InputError(f"A landmark model uses covariates at `now`. Remove {FUTURE_OPTION}.")
    landmarks = model.options.landmark
    landmark: Any = landmarks[0] if now is None else now
    if isinstance(now, str) or np.ndim(landmark) or (now is None and len(landmarks) > 1):
        raise InputError(f"Give one of the fit's landmarks as `now`: {format_list(landmarks, 20)}.")
    inputs = _describe_inputs(model, fit.cohort)

    def check_inputs(cohort: Cohort, checker: InputChecker) -> None:
        checker.check_time_unit(cohort)
        checker.check_history(build_histories(inputs, cohort, landmark))

    source = Fit(
        fit.parameters, fit.estimate, fit.se, fit.lower, fit.upper, model=inputs, cohort=fit.cohort
    )
    cohort = read_new_patients(source, visits, patients, layout, check_inputs)
    history = build_histories(inputs, cohort, landmark)
    risks = model.compute_risks(history, landmark, horizons)
    causes = [cause or COMPOSITE for cause in model.hazards]
    if len(causes) > 1:
        risks, causes = np.dstack([risks, risks.sum(axis=2)]), [*causes, "any"]
    levels: list[Any] = [history.ids, [float(landmark)], horizons, causes]
    index = pd.MultiIndex.from_product(levels, names=["id", "now", "horizon", "cause"])
    table: pd.DataFrame = index.to_frame(index=False)
    return table.assign(risk=risks.ravel(), lower=np.nan, upper=np.nan, caution="")


def _describe_inputs(model: LandmarkModel, training: Cohort) -> ModelInputs:
    markers = (_summarize_marker(x, training) if isinstance(x, str) else x for x in model.markers)
    designs = model.designs
    if strata := model.options.strata:
        (expression,) = parse_formula(f"`{strata}`").expressions
        designs.append(Design(strata, (Factor.from_data(expression, training.covariates),), ()))
    return ModelInputs(tuple(markers), designs)


def _summarize_marker(response: str, training: Cohort) -> MixedModel:
    """Return the mean and SD of a marker's measurements, as a model to check new values against."""
    values = MarkerSteps.from_response(response, training).value
    intercept = Design.from_data("1", {})
    submodel = LongitudinalSubmodel(response, intercept, intercept)
    return submodel.with_values(np.array([values.mean()]), np.zeros((1, 1)), float(values.std()))
