"""The built-in estimators and generators, by the names that users call them. Each loads on use."""

from functools import cache
from pkgutil import resolve_name
from typing import cast

from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.options import Options

ESTIMATORS = {
    "joint": "simstudy.estimators.joint:Joint",
    "separate": "simstudy.estimators.cox:Separate",
    "last_value": "simstudy.estimators.cox:LastValue",
    "two_stage": "simstudy.estimators.cox:TwoStage",
    "oracle": "simstudy.estimators.cox:Oracle",
    "cox": "simstudy.estimators.cox:Cox",
    "landmark": "simstudy.estimators.cox:Landmark",
    "regression_calibration": "simstudy.estimators.cox:RegressionCalibration",
    "multiple_imputation": "simstudy.estimators.cox:MultipleImputation",
    "mixed": "simstudy.estimators.mixed:Mixed",
    "mmrm": "simstudy.estimators.marginal:Mmrm",
    "weighted_gee": "simstudy.estimators.marginal:WeightedGee",
    "joint_bayes": "simstudy.estimators.bayes:JointBayes",
    "prediction": "simstudy.prediction.estimator:PredictionEstimator",
    "validation": "simstudy.prediction.validation.estimator:ValidationScores",
}
GENERATORS = {
    "cf": "simstudy.simulation.cf:CysticFibrosis",
    "lhs": "simstudy.simulation.lhs:LungHealthStudy",
}


@cache
def get_built_in_estimator(name: str) -> type[Options]:
    return _import_class("estimator", name, ESTIMATORS)


@cache
def get_built_in_generator(name: str) -> type[Options]:
    return _import_class("generator", name, GENERATORS)


def _import_class(component: str, name: str, references: dict[str, str]) -> type[Options]:
    if name not in references:
        raise InputError(f"There is no {component} '{name}'. {suggest_choice(name, references)}")
    return cast("type[Options]", resolve_name(references[name]))
