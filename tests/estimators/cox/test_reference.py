"""Agreement with R's survival package on four cohorts, and with lifelines."""

import numpy as np
import pandas as pd
import pytest
import reference
from estimators.cox.by_definition import simulate_cohort

from simstudy.core.model import Model
from simstudy.estimators.cox import LastValue, Separate, TwoStage
from simstudy.io.cohorts.reader import read_cohort

ESTIMATORS = {
    "cox_no_marker": Separate(first_value=False),
    "cox_first_value": Separate(),
    "cox_last_value": LastValue(),
    "cox_two_stage": TwoStage(),
}
CASES = [(name, entry) for name in reference.FORMULAS for entry in ESTIMATORS]
CASES.remove(("papworth", "cox_no_marker"))  # it has no covariates


def read_reference_cohort(name):
    return read_cohort(*reference.load_tables(name), model=Model(**reference.FORMULAS[name]))


@pytest.mark.parametrize(("name", "entry"), CASES)
def test_fit_matches_coxph(name, entry):
    cohort, expected = read_reference_cohort(name), reference.load_expected(name)[entry]
    fit = ESTIMATORS[entry].fit(cohort)
    robust = ESTIMATORS[entry].model_copy(update={"robust": True}).fit(cohort)
    assert fit.loglik == pytest.approx(expected["loglik"], abs=0.005)
    for term, values in expected["hazard"].items():
        parameter = "assoc.value" if term == "value" else f"hazard.{term}"
        reference.assert_estimate_matches(fit, parameter, values)
        reference.assert_estimate_matches(
            robust, parameter, {**values, "se": expected["robust_se"][term]}
        )
    assert ("assoc.value" in fit.parameters) == ("value" in expected["hazard"])


@pytest.mark.parametrize("estimator", [Separate(), TwoStage()])
def test_fit_includes_mixed_model_estimates(estimator):
    fit, expected = (
        estimator.fit(read_reference_cohort("cf500")),
        reference.load_expected("cf500")["mixed_reml"],
    )
    for term, values in expected["marker"].items():
        reference.assert_estimate_matches(fit, f"marker.{term}", values)
    assert fit.summary.loc["sigma", "estimate"] == pytest.approx(expected["sigma"], rel=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:lifelines")
def test_fit_matches_lifelines_with_ties_strata_and_left_truncation():
    from lifelines import CoxTimeVaryingFitter

    cohort = simulate_cohort(1, 200, tied=True, delayed=True)
    rows = cohort.visits.merge(cohort.patients.rename(columns={"time": "end"}), on="id")
    rows["stop"] = rows.groupby("id")["time"].shift(-1).fillna(rows["end"])
    rows["event"] &= rows["stop"] == rows["end"]
    rows = rows.query("time < stop").assign(centre=lambda frame: pd.factorize(frame["centre"])[0])
    expected = CoxTimeVaryingFitter().fit(
        rows[["id", "time", "stop", "event", "centre", "age", "severe", "fev1"]],
        id_col="id",
        event_col="event",
        start_col="time",
        strata=["centre"],
    )
    fit = LastValue(strata="centre").fit(cohort)
    np.testing.assert_allclose(fit.estimate, expected.params_, rtol=1e-4)
    np.testing.assert_allclose(fit.se, expected.standard_errors_, rtol=1e-4)
    assert fit.loglik == pytest.approx(expected.log_likelihood_, abs=1e-6)
