"""Simulation studies of joint models for lung function."""

from simstudy.core.version import __version__ as __version__
lazy from simstudy.analysis import fit
lazy from simstudy.analysis.comparison import compare
lazy from simstudy.analysis.cross_validation import cross_validate
lazy from simstudy.analysis.diagnostics import diagnose
lazy from simstudy.analysis.estimands import estimate_estimand
lazy from simstudy.analysis.likelihood_ratio import likelihood_ratio_test
lazy from simstudy.benchmark import check
lazy from simstudy.copd import predict_copd, sample_size
lazy from simstudy.core.cohort import Cohort
lazy from simstudy.core.errors import FitError, InputError, SimstudyError
lazy from simstudy.core.estimands import (
    LinearContrast,
    MarginalHazardRatio,
    MeanDifference,
    RiskDifference,
    RmstDifference,
    UnsupportedEstimandError,
)
lazy from simstudy.core.fit import Fit
lazy from simstudy.core.inference import hazard_ratio
lazy from simstudy.core.model import Model
lazy from simstudy.io.cohorts.reader import read_cohort
lazy from simstudy.metrics.risk_validation import calibration_table, score_risks
lazy from simstudy.prediction.joint import predict_marker, predict_recurrent_events, predict_risk
lazy from simstudy.prediction.mixed import predict_mixed
lazy from simstudy.prediction.plots import plot_prediction
lazy from simstudy.prediction.saved import load_fit, save_fit
lazy from simstudy.prediction.stated import stated_model
lazy from simstudy.prediction.validation import select_model, validate
lazy from simstudy.report.summarize import summarize
lazy from simstudy.results.run_directory import read_run
lazy from simstudy.runner.dry_run import dry_run
lazy from simstudy.runner.merging import merge
lazy from simstudy.runner.replaying import replay
lazy from simstudy.runner.running import run
lazy from simstudy.runner.sample_size import estimate_sample_size
lazy from simstudy.simulation.cf import CysticFibrosis
lazy from simstudy.simulation.lhs import LungHealthStudy
lazy from simstudy.study.from_fit import scenario_from_fit
lazy from simstudy.study.load import load_study
lazy from simstudy.study.preview import preview
lazy from simstudy.study.simulate import simulate

__all__ = [
    "Cohort",
    "CysticFibrosis",
    "Fit",
    "FitError",
    "InputError",
    "LinearContrast",
    "LungHealthStudy",
    "MarginalHazardRatio",
    "MeanDifference",
    "Model",
    "RiskDifference",
    "RmstDifference",
    "SimstudyError",
    "UnsupportedEstimandError",
    "calibration_table",
    "check",
    "compare",
    "cross_validate",
    "diagnose",
    "dry_run",
    "estimate_estimand",
    "estimate_sample_size",
    "fit",
    "hazard_ratio",
    "likelihood_ratio_test",
    "load_fit",
    "load_study",
    "merge",
    "plot_prediction",
    "predict_copd",
    "predict_marker",
    "predict_mixed",
    "predict_recurrent_events",
    "predict_risk",
    "preview",
    "read_cohort",
    "read_run",
    "replay",
    "run",
    "sample_size",
    "save_fit",
    "scenario_from_fit",
    "score_risks",
    "select_model",
    "simulate",
    "stated_model",
    "summarize",
    "validate",
]
