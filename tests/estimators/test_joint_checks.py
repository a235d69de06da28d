"""Designs and options under which a fit would be silently wrong."""

from dataclasses import replace

import numpy as np
import pytest

import simstudy
from simstudy import FitError, InputError

MODEL_OPTIONS = {"marker": "fev1 ~ time", "baseline": "weibull"}


@pytest.mark.parametrize("estimator", ["mixed", "separate", "two_stage", "joint"])
@pytest.mark.parametrize(
    ("times", "random"),
    [([0, 1], "time"), ([0, 1, 3], "time + I(time^2)"), ([0, 1, 2, 3], "time + severe")],
)
def test_unidentifiable_variances_are_rejected(estimator, times, random):
    cohort = simstudy.simulate("cf-quick", visits={"times": times})
    with pytest.raises(FitError, match="random='1'") as failure:
        simstudy.fit(cohort, estimator=estimator, random=random)
    assert failure.value.reason == "not identifiable"
    assert simstudy.fit(cohort, estimator=estimator, random="1").converged


def test_random_effect_of_continuous_covariate_is_identifiable():
    assert simstudy.fit(simstudy.simulate("cf-quick"), estimator="mixed", random="age_c").converged


def test_leap_day_does_not_identify_random_slope():
    cohort = simstudy.simulate("cf-quick", visits={"times": [0, 1]})
    days = cohort.visit_time * (365 + (cohort.visit_patient % 4 == 0))
    with pytest.raises(FitError, match="not identifiable"):
        simstudy.fit(replace(cohort, visit_time=days), estimator="mixed")


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (2015, 1), (0, 365.25)])
def test_three_visits_identify_random_slope(origin, unit):
    cohort = simstudy.simulate("cf-quick", visits={"times": [0, 1, 2]}, sigma=6)
    shifted = replace(cohort, visit_time=origin + unit * cohort.visit_time)
    sigma = simstudy.fit(shifted, estimator="mixed").summary.loc["sigma"]
    assert abs(sigma["estimate"] - 6) < 3 * sigma["se"] < 1


@pytest.mark.parametrize(
    ("options", "depends_on_centre"),
    [
        ({"association": "value*severe", "hazard": "age_c"}, True),
        ({"association": "lagged:age_c", "lag": 1, "hazard": "severe"}, True),
        ({"association": "area"}, True),
        ({"association": "area*severe", "hazard": "severe", "baseline": "gompertz"}, True),
        ({"association": "value*severe", "hazard": "I(1 - severe)"}, False),
        ({"association": "value*severe", "strata": "severe", "baseline": "piecewise"}, False),
        ({"association": "area", "baseline": "gompertz"}, False),
        ({"association": "value, slope:severe"}, False),
    ],
)
def test_centre_is_required_exactly_where_it_changes_the_model(options, depends_on_centre):
    cohort = simstudy.simulate("cf-quick")

    def fit_model(**centre):
        return simstudy.fit(cohort.visits, cohort.patients, **MODEL_OPTIONS | options, **centre)

    difference = abs(fit_model(centre=0).loglik - fit_model(centre=70).loglik)
    assert (difference > 0.005) == depends_on_centre
    if depends_on_centre:
        with pytest.raises(InputError, match="--centre"):
            fit_model()
    else:
        assert fit_model().loglik == fit_model(centre=0).loglik


@pytest.mark.parametrize(
    "scenario", [{}, {"visits.gap": 1}, {"visits.times": [0, 1, 2, 4]}, {"missed.probability": 0.3}]
)
def test_visit_process_rejects_scheduled_visits(scenario):
    cohort = simstudy.simulate("cf-quick", **scenario)
    with pytest.raises(FitError, match="visit_process") as failure:
        simstudy.fit(cohort, visit_process=True, robust=True)
    assert failure.value.reason == "scheduled visits"


@pytest.mark.parametrize("patient_count", [40, 500])
def test_visit_process_accepts_poisson_visits(patient_count):
    scenario = {"visits.gap": 1, "visits.strength": -0.04, "patients": patient_count}
    for replicate in range(1, 6):
        cohort = simstudy.simulate("cf-quick", replicate=replicate, **scenario)
        fit = simstudy.fit(cohort, visit_process=True, baseline="weibull")
        estimate, se = fit.summary.loc["assoc.visits.value", ["estimate", "se"]]
        assert abs(estimate + 0.04) < 4 * se


@pytest.mark.parametrize("replicate", [16, 18, 20, 262])
def test_dropout_with_strong_slope_association_converges(replicate):
    """In these cohorts the log hazard of dropout has an SD of 3 to 6 between patients."""
    study = simstudy.load_study("cf-dropout")
    cohort = study.simulate_cohort("dropout.ends=follow_up, missingness=slope_strong", replicate)
    fit = study.estimators["joint_dropout"].fit(cohort, np.random.default_rng(0))
    assert fit.converged
    assert fit.summary.estimate["assoc.dropout.slope"] < -1.5


def test_nearly_deterministic_dropout_converges_as_boundary_fit():
    study = simstudy.load_study("cf-dropout")
    cohort = study.simulate_cohort("dropout.ends=follow_up, missingness=slope_strong", 86)
    fit = study.estimators["joint_dropout"].fit(cohort, np.random.default_rng(0))
    assert fit.converged
    assert any("'dropout' is on its boundary" in note for note in fit.notes)
    se = fit.summary.se
    assert set(se.index[se.isna()]) == {name for name in fit.parameters if ".dropout." in name}
    assert np.isnan(se["assoc.dropout.slope"])
    assert 0 < se["marker.time"] < np.inf
