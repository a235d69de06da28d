from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import reference
from scipy.stats import chi2

import simstudy
from simstudy import InputError, likelihood_ratio_test

VISITS, PATIENTS = reference.load_tables("cf500")
PATIENTS = PATIENTS.assign(
    site=np.array(["a", "b", "c"])[PATIENTS["id"] % 3],
    is_site_a=(PATIENTS["id"] % 3 == 0).astype(int),
    age=PATIENTS["age_c"] * 12 + 240,
)
JOINT = {"marker": "fev1 ~ time", "hazard": "severe", "baseline": "weibull"}
MIXED = {"estimator": "mixed", "reml": False, "baseline": None}
COX = {"estimator": "last_value", "baseline": None}
TWO_STAGE = COX | {"estimator": "two_stage"}
LARGER = {"hazard": "severe + age_c"}


@cache
def fit_model(**options):
    return simstudy.fit(VISITS, PATIENTS, **JOINT | options)


@pytest.mark.parametrize(
    ("null", "alternative", "df"),
    [
        ({"baseline": "exponential"}, {}, 1),
        ({"baseline": "exponential"}, {"baseline": "gompertz"}, 1),
        ({"baseline": "exponential"}, {"baseline": "piecewise", "knots": 2}, 2),
        ({}, {"baseline": "spline"}, 2),
        (
            {"baseline": "spline", "knots": (1, 4, 8)},
            {"baseline": "spline", "knots": (1, 3, 4, 8)},
            1,
        ),
        ({}, {"marker": "fev1 ~ ns(time, 3)"}, 2),
        ({"hazard": "age"}, {"hazard": "ns(age_c, 3)"}, 2),
        ({"hazard": "is_site_a"}, {"hazard": "site"}, 1),
        ({}, {"strata": "severe", "hazard": ""}, 1),
        ({"centre": 70}, {"association": "value*severe", "centre": 50}, 1),
        ({}, {"association": "value, slope"}, 1),
        (
            {"association": "area", "centre": 70, "baseline": "exponential"},
            {"association": "area", "centre": 0, "baseline": "gompertz"},
            1,
        ),
        (MIXED, MIXED | {"marker": "fev1 ~ time*severe"}, 2),
        (COX, COX | {"hazard": "severe + site"}, 2),
        (TWO_STAGE, TWO_STAGE | LARGER, 1),
    ],
)
def test_nested_models_are_tested_in_either_order(null, alternative, df):
    small, large = fit_model(**null), fit_model(**alternative)
    result = likelihood_ratio_test(large, small)
    assert result == likelihood_ratio_test(small, large)
    assert (result.df, result.boundary) == (df, False)
    assert result.p_value == pytest.approx(chi2.sf(2 * (large.loglik - small.loglik), df))


@pytest.mark.parametrize(
    ("null", "alternative", "message"),
    [
        ({"hazard": "site"}, {"hazard": "severe*age_c"}, r"hazard\.site"),
        (
            {"marker": "fev1 ~ time + site"},
            {"marker": "fev1 ~ time*severe + age_c"},
            "marker terms",
        ),
        ({"marker": "fev1 ~ ns(time, 2)"}, {"marker": "fev1 ~ ns(time, 3)"}, "marker terms"),
        ({"baseline": "gompertz"}, {"baseline": "spline"}, r"baseline\.time"),
        ({}, {"baseline": "piecewise"}, r"baseline\.log_time"),
        ({"baseline": "spline", "knots": 1}, {"baseline": "spline", "knots": 2}, "spline1"),
        ({"association": "slope"}, LARGER, r"assoc\.slope"),
        (
            {"association": "lagged", "lag": 1},
            LARGER | {"association": "lagged", "lag": 2},
            "lagged",
        ),
        (
            {"association": "area", "centre": 0},
            LARGER | {"association": "area", "centre": 70},
            "area",
        ),
        ({"random": "0 + time"}, LARGER | {"random": "1"}, "random effects time"),
        ({"random": "1", "association": "shared"}, {"association": "shared"}, "not identified"),
        ({}, {"centre": 70}, "nothing to test"),
        (MIXED, {}, "not comparable"),
        (
            MIXED | {"reml": True},
            MIXED | {"reml": True, "marker": "fev1 ~ time + age"},
            "reml=False",
        ),
        (COX | {"hazard": "is_site_a"}, COX | LARGER, "is_site_a"),
        (COX, COX | LARGER | {"strata": "site"}, "strata"),
        (COX | {"estimator": "separate"}, TWO_STAGE | LARGER, "different ways"),
        (TWO_STAGE, TWO_STAGE | LARGER | {"marker": "fev1 ~ time*severe"}, "marker terms"),
    ],
)
def test_models_that_are_not_nested_are_refused(null, alternative, message):
    with pytest.raises(InputError, match=message):
        likelihood_ratio_test(fit_model(**null), fit_model(**alternative))


@pytest.mark.parametrize("estimator", [{}, COX])
@pytest.mark.parametrize(
    ("visits", "patients", "message"),
    [
        (VISITS.assign(fev1=VISITS["fev1"] * 0.99), PATIENTS, "`marker` of the visits"),
        (VISITS, PATIENTS.assign(time=PATIENTS["time"] + 0.1), "`time` of the patients"),
        (VISITS, PATIENTS.assign(severe=np.roll(PATIENTS["severe"], 1)), "severe"),
    ],
)
def test_other_data_with_equal_counts_are_refused(estimator, visits, patients, message):
    other = simstudy.fit(visits, patients, **JOINT | estimator | LARGER)
    with pytest.raises(InputError, match=message):
        likelihood_ratio_test(fit_model(**estimator), other)


def test_row_order_does_not_matter():
    reversed_fit = simstudy.fit(VISITS[::-1], PATIENTS[::-1], **JOINT | LARGER)
    expected = likelihood_ratio_test(fit_model(), fit_model(**LARGER)).statistic
    assert likelihood_ratio_test(fit_model(), reversed_fit).statistic == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize("estimator", [{}, MIXED, MIXED | {"reml": True}])
def test_added_random_effect_uses_chi_squared_mixture(estimator):
    large = fit_model(**estimator)
    small = replace(fit_model(**estimator, random="1"), loglik=large.loglik - 5.138 / 2)
    result = likelihood_ratio_test(small, large)
    assert (result.df, result.boundary) == (2, True)
    assert result.p_value == pytest.approx(0.05, abs=1e-4)  # the tabulated 5% point is 5.138


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cohort": None}, "a saved fit has none"),
        ({"converged": False}, "two converged fits"),
        ({"loglik": -1e9}, "not at its maximum"),
    ],
)
def test_unusable_fit_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        likelihood_ratio_test(fit_model(), replace(fit_model(**LARGER), **changes))
