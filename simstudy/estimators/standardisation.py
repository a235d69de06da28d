"""Standardisation: a model's prediction for each arm, averaged over the cohort's covariates."""

import math
from collections.abc import Collection, Sequence

import numpy as np
lazy from scipy.special import stdtrit

from simstudy.core.arrays import Column, Columns, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.core.estimands import (
    DISCONTINUED,
    ArmComparison,
    MeanDifference,
    UnsupportedEstimandError,
)
from simstudy.core.inference import Z_95, Interval
from simstudy.formula.design import Design
from simstudy.formula.parser import parse_response


def assign_arms(
    estimand: ArmComparison, cohort: Cohort, variables: Collection[str]
) -> tuple[Columns, Columns]:
    """Return every patient's covariates under control and under treatment, never discontinued.

    `variables` are the columns that the model reads. Raise `UnsupportedEstimandError` if they lack
    the arm, or if one is not known at time 0.
    """
    name = estimand.treatment
    if name not in variables:
        raise UnsupportedEstimandError(
            f"The model has no term in '{name}'. Add one to its formulas, or set the estimand's "
            f"`treatment`. {suggest_choice(name, cohort.covariates)}"
        )
    if cohort.entry_times.any():
        raise UnsupportedEstimandError(
            "With delayed entry, the cohort is not a sample of the population at time 0. Measure "
            "time from randomisation."
        )
    covariates = dict(cohort.covariates)
    if DISCONTINUED in cohort.covariate_paths and name != DISCONTINUED:
        covariates[DISCONTINUED] = np.zeros(
            len(cohort), cohort.covariate_paths[DISCONTINUED].values.dtype
        )
    if varying := sorted(set(variables) - {"time", *covariates}):
        raise UnsupportedEstimandError(
            f"The model reads {format_list(varying)}, whose values after a patient's follow-up are "
            "unknown. Use covariates that are fixed at time 0."
        )
    control, treated = (_fill_with_level(covariates[name], name, x) for x in estimand.levels)
    return covariates | {name: control}, covariates | {name: treated}


def _fill_with_level(column: Column, name: str, level: float | str) -> Column:
    indices = np.flatnonzero(column == level)
    if not len(indices):
        raise InputError(
            f"No patient has {name} = {level!r}. Set the estimand's `levels` to the control and "
            f"the treated value, from: {format_list(np.unique(column))}."
        )
    return column[indices[:1]].repeat(len(column))  # it keeps the dtype's declared levels


def select_marker(estimand: MeanDifference, responses: Sequence[str]) -> int:
    """Return the index of the estimand's marker in a model's `responses`, or decline."""
    if estimand.marker in responses:
        return responses.index(estimand.marker)
    if estimand.marker is None and len(responses) == 1 and parse_response(responses[0]).is_column:
        return 0
    raise UnsupportedEstimandError(
        f"The model is of {format_list(responses)}, and the estimand's `marker` is "
        f"{estimand.marker or 'not set'}. Make them the same."
    )


def compute_design_differences(
    design: Design, estimand: MeanDifference, cohort: Cohort
) -> FloatArray:
    """Return each patient's row of `design` at the estimand's time, treated minus control."""
    patient_index, time = np.arange(len(cohort)), np.full(len(cohort), estimand.time)
    control, treated = (
        design.evaluate_over_time(covariates, patient_index, time)
        for covariates in assign_arms(estimand, cohort, design.variables)
    )
    return treated - control


def standardise_linear_predictor(
    differences: FloatArray,
    beta: FloatArray,
    covariance: FloatArray,
    degrees: float = math.inf,
    clusters: Column | None = None,
) -> Interval:
    """Estimate the mean of ``differences @ beta``, with `degrees` degrees of freedom."""
    gradient = differences.mean(axis=0)
    if not gradient.any():
        raise UnsupportedEstimandError(
            "The marker's formula fixes the difference between the arms at 0 at this time. Add a "
            "term for it."
        )
    variance = float(gradient @ covariance @ gradient)
    return build_interval(float(gradient @ beta), variance, differences @ beta, degrees, clusters)


def build_interval(
    estimate: float,
    model_variance: float,
    contributions: FloatArray,
    degrees: float = math.inf,
    clusters: Column | None = None,
) -> Interval:
    """Return the 95% interval of a standardised estimate.

    Its variance is `model_variance`, from the parameters, plus that of the mean of the patients'
    `contributions`, from sampling the covariates. The two errors are uncorrelated if the model is
    correct. `clusters` labels patients who are not independent.
    """
    deviations = (contributions - contributions.mean()) / len(contributions)
    if clusters is not None:
        deviations = np.bincount(np.unique(clusters, return_inverse=True)[1], deviations)
    se = math.sqrt(model_variance + deviations @ deviations)
    half_width = se * (Z_95 if math.isinf(degrees) else float(stdtrit(degrees, 0.975)))
    return Interval(estimate, se, estimate - half_width, estimate + half_width)
