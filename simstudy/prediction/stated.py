"""Joint fits built from stated parameter values, such as those of a publication."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.fit import Fit, FitFields
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.joint.options import JointOptions
from simstudy.estimators.joint.specification import build_stated_model
from simstudy.models.joint import JointModel
from simstudy.prediction.saved import infer_model_ratio_context


def stated_model(
    values: Mapping[str, float],
    *,
    marker: str | Sequence[str],
    causes: Sequence[str] = (),
    time_varying: str | Sequence[str] = (),
    **options: Any,
) -> Fit[JointModel]:
    """Build a joint fit from parameter values that have no uncertainty.

    Parameters
    ----------
    values
        The value of each parameter, named as in a fit.
    marker
        The marker's formula, or one for each of several markers.
    causes
        The names of competing causes.
    time_varying
        The names of the covariates that vary in time.
    **options
        The other formulas and options of the joint estimator. Unless they name a baseline, it is
        a Weibull if `values` has `baseline.log_time`, and else exponential.

    Returns
    -------
    Fit

    Raises
    ------
    InputError
        If a value is missing, unknown or invalid.
    """
    if not all(isinstance(value, int | float | np.number) for value in values.values()):
        raise InputError("Each entry of `values` must be a number.")
    is_weibull = ParameterKey("baseline", "log_time", process="".join(causes[:1])).name in values
    defaults = {"marker": marker, "baseline": "weibull" if is_weibull else "exponential"}
    varying = [time_varying] if isinstance(time_varying, str) else time_varying
    model = build_stated_model(JointOptions.parse(defaults | options), values, causes, varying)
    for name in set(varying).difference(model.variables):
        hint = suggest_choice(name, model.variables)
        raise InputError(f"`time_varying` names '{name}', which no formula uses. {hint}")
    names, keys = model.specification.names, model.specification.keys
    estimate = np.array([values[name] for name in names], dtype=float)
    context = infer_model_ratio_context(model, values)
    fields = FitFields(estimator="stated", model=model, ratio_context=context, keys=keys)
    return Fit.from_covariance(names, estimate, model.covariance, **fields)
