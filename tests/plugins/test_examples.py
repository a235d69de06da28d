import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import reference

from simstudy.core.errors import FitError
from simstudy.core.model import Model
from simstudy.core.step_function import StepFunction
from simstudy.io.cohorts.reader import read_cohort
from simstudy.plugins import load_estimator, run_estimator

EXAMPLES = Path(__file__).parents[2] / "examples"
NEEDS_R = pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")


def fit(use, tables, **options):
    cohort = read_cohort(*tables, model=Model(**reference.FORMULAS["cf500"]))
    return run_estimator(load_estimator(use, options, EXAMPLES), cohort, np.random.default_rng(0))


def test_landmark_model_is_last_value_cox_on_those_still_at_risk():
    visits, patients = reference.load_tables("cf500")
    actual = fit("landmark.py", (visits, patients), landmark=2)
    survivors = patients[patients["time"] > 2]
    known = visits[(visits["time"] <= 2) & visits["id"].isin(survivors["id"])]
    expected = fit("last_value", (known, survivors)).summary
    for parameter in ("assoc.value", "hazard.age_c", "hazard.severe"):
        reference.assert_estimate_matches(actual, parameter, expected.loc[parameter])


@NEEDS_R
def test_r_script_agrees_with_built_in_two_stage():
    tables = reference.load_tables("cf500")
    actual, expected = fit("two_stage.R", tables), fit("two_stage", tables).summary
    assert len(actual.parameters) == 8
    for parameter in actual.parameters:
        reference.assert_estimate_matches(actual, parameter, expected.loc[parameter])


@pytest.mark.parametrize("use", ["landmark.py", pytest.param("two_stage.R", marks=NEEDS_R)])
@pytest.mark.parametrize(
    "changes",
    [
        {"model": Model(("fev1 ~ time", "bmi ~ time"))},
        {"covariate_paths": {"modulator": StepFunction(np.arange(3), np.zeros(3), np.ones(3))}},
    ],
)
def test_example_rejects_model_that_it_would_truncate(use, changes, cohort):
    estimator = load_estimator(use, {}, EXAMPLES)
    with pytest.raises(FitError, match="unsupported model"):
        run_estimator(estimator, replace(cohort, **changes), np.random.default_rng(0))
