"""Fits of cohorts with reference results."""

import pytest
import reference

import simstudy

CAUSE_OPTIONS = {"event": "status", "censored": "alive"}
OPTIONS = {
    "joint_weibull": {"baseline": "weibull"},
    "joint_piecewise": {"baseline": "piecewise"},
    "joint_weibull_value_slope": {"baseline": "weibull", "association": ["value", "slope"]},
    "joint_weibull_competing": {"baseline": "weibull", "competing": True, **CAUSE_OPTIONS},
}
VARIANCE_KEYS = {
    "sigma": "sigma",
    "sd.intercept": "sd_intercept",
    "sd.time": "sd_slope",
    "corr.intercept.time": "correlation",
}
ENTRIES = [(cohort, entry) for cohort in reference.FORMULAS for entry in list(OPTIONS)[:3]]


def extract_coefficients(expected):
    coefficients = {f"marker.{name}": value for name, value in expected["marker"].items()}
    for process, terms in expected.get("hazard", {}).items():
        infix = "." if process == "event" else f".{process}."
        for name, value in terms.items():
            column = name.removeprefix("log_h0_")
            block = "assoc" if name in ("value", "slope") else "hazard"
            block = block if column == name else "baseline"
            coefficients[f"{block}{infix}{'piece' * column.isdigit()}{column}"] = value
    return coefficients


def fit_reference_cohort(cohort, entry):
    expected = reference.load_expected(cohort)[entry]
    options = {"centre": expected["centre"], "knots": expected.get("knots"), **OPTIONS[entry]}
    return simstudy.fit(
        *reference.load_tables(cohort), **reference.FORMULAS[cohort], **options
    ), expected


def assert_fit_matches(fit, expected):
    assert fit.converged
    assert fit.loglik == pytest.approx(expected["loglik"], abs=0.005)
    assert set(fit.parameters) == {*extract_coefficients(expected), *VARIANCE_KEYS}
    for name, value in extract_coefficients(expected).items():
        reference.assert_estimate_matches(fit, name, value)
    for parameter, reference_key in VARIANCE_KEYS.items():
        estimate, se = fit.summary.loc[parameter, ["estimate", "se"]]
        assert estimate == pytest.approx(expected[reference_key], abs=0.01 * se), parameter


@pytest.mark.parametrize(
    ("cohort", "entry"),
    [*ENTRIES, ("pbc2", "joint_weibull_competing")],
)
def test_joint_fit_matches_reference(cohort, entry):
    assert_fit_matches(*fit_reference_cohort(cohort, entry))


@pytest.mark.parametrize("cohort", reference.FORMULAS)
@pytest.mark.parametrize("reml", [False, True])
def test_mixed_fit_matches_reference(cohort, reml):
    fit = simstudy.fit(
        *reference.load_tables(cohort), **reference.FORMULAS[cohort], estimator="mixed", reml=reml
    )
    assert_fit_matches(fit, reference.load_expected(cohort)["mixed_reml" if reml else "mixed_ml"])
