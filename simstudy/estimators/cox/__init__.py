"""The estimators that are built on a Cox model."""

lazy from simstudy.estimators.cox.calibration import RegressionCalibration
lazy from simstudy.estimators.cox.covariates import Cox
lazy from simstudy.estimators.cox.estimators import LastValue, Oracle, Separate, TwoStage
lazy from simstudy.estimators.cox.imputation import MultipleImputation
lazy from simstudy.estimators.cox.landmark import Landmark

__all__ = [
    "Cox",
    "Landmark",
    "LastValue",
    "MultipleImputation",
    "Oracle",
    "RegressionCalibration",
    "Separate",
    "TwoStage",
]
