from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import example, given
from hypothesis import strategies as st

import simstudy
from simstudy import InputError
from simstudy.analysis.diagnostics.bins import assign_bins
from simstudy.analysis.diagnostics.checks import check_sensitivity
from simstudy.analysis.diagnostics.summaries import estimate_survival
from simstudy.simulation.cf import CysticFibrosis

VISITS, PATIENTS = reference.load_tables("cf500")
FORMULAS = reference.FORMULAS["cf500"]


@cache
def diagnose_reference_fit():
    return simstudy.diagnose(simstudy.fit(VISITS, PATIENTS, **FORMULAS, baseline="weibull"))


def simulate_cohort(**scenario):
    return CysticFibrosis.parse(scenario).simulate(np.random.default_rng(1))


def get_flagged_checks(diagnostics):
    return set(diagnostics.checks.query("result != 'ok'")["check"])


@pytest.mark.parametrize("patient", [1, 2, 3, 4])
def test_residuals_match_grid_integration(patient):
    diagnostics = diagnose_reference_fit()
    value = diagnostics.fit.summary["estimate"]
    _, end, event, age, severe = PATIENTS.iloc[patient - 1]
    time, fev1 = VISITS.query("id == @patient")[["time", "fev1"]].to_numpy().T
    z0, z1 = (z.reshape(-1, 1) for z in np.meshgrid(*[np.linspace(-6, 6, 161)] * 2))
    rho = value["corr.intercept.time"]
    level = (
        value["marker.intercept"] + value["marker.severe"] * severe + value["marker.age_c"] * age
    )
    level = level + value["sd.intercept"] * z0
    slope = value["marker.time"] + value["marker.time:severe"] * severe
    slope = slope + value["sd.time"] * (rho * z0 + np.sqrt(1 - rho**2) * z1)

    def compute_hazard(t):
        fixed = value["hazard.age_c"] * age + value["hazard.severe"] * severe
        association = value["assoc.value"] * (level + slope * t)
        return (
            np.exp(value["baseline.intercept"] + fixed + association)
            * t ** value["baseline.log_time"]
        )

    cumulative = compute_hazard((np.arange(300) + 0.5) / 300 * end).mean(axis=1) * end
    curve = level + slope * time
    squares = (((fev1 - curve) / value["sigma"]) ** 2).sum(axis=1) + (z0**2 + z1**2)[:, 0]
    weights = np.exp(-squares / 2 - cumulative) * compute_hazard(end)[:, 0] ** event
    weights /= weights.sum()

    row = diagnostics.event_residuals.iloc[patient - 1]
    assert row["expected"] == pytest.approx(weights @ cumulative, rel=1e-3)
    assert row["martingale"] == event - row["expected"]
    rows = diagnostics.marker_residuals.query("id == @patient")
    residual_sd = np.sqrt(value["sigma"] ** 2 - weights @ (curve - weights @ curve) ** 2)
    np.testing.assert_allclose(
        rows["standardised"], (fev1 - weights @ curve) / residual_sd, atol=1e-3
    )


@pytest.mark.parametrize("baseline", ["weibull", "piecewise", "spline"])
def test_martingale_residuals_sum_to_zero_for_each_process(baseline):
    cohort = simulate_cohort(
        causes=["death", "transplant"],
        dropout={"ends": "spirometry"},
        visits={"timing": "random", "gap": 1},
    )
    fit = simstudy.fit(cohort, baseline=baseline, competing=True, dropout=True, visit_process=True)
    sums = simstudy.diagnose(fit).event_residuals.groupby("process")[["martingale", "events"]].sum()
    assert set(sums.index) == {"death", "transplant", "dropout", "visits"}
    assert (sums["martingale"].abs() < 0.01 * np.sqrt(sums["events"])).all()


def test_drawn_residuals_are_uncorrelated_with_sparse_visits():
    cohort = simulate_cohort(patients=3000, sigma=12, visits={"gap": 2.5})
    diagnostics = simstudy.diagnose(simstudy.fit(cohort, baseline="exponential"))
    table = diagnostics.marker_residuals
    tolerance = 4 / np.sqrt(len(table))
    assert table["residual"].corr(table["fitted"]) > 2 * tolerance
    assert abs(table["drawn_residual"].corr(table["drawn"])) < tolerance
    assert table[["standardised", "drawn_residual"]].std().tolist() == pytest.approx(
        [1, 1], abs=tolerance
    )
    events = diagnostics.event_residuals
    for limit in (0.1, 0.5, 1):  # a unit exponential has as many events as time at risk
        count = events.query("cox_snell <= @limit")["events"].sum()
        assert abs(count - events["cox_snell"].clip(upper=limit).sum()) < 4 * np.sqrt(count)


def test_event_curves_match_kaplan_meier_under_left_truncation():
    cohort = simulate_cohort(patients=3000, entry={"distribution": "uniform", "low": 0, "high": 4})
    curves = simstudy.diagnose(simstudy.fit(cohort, baseline="exponential"), "severe").event_curves
    ends = curves.groupby("group").last()
    assert ((ends["fitted"] - ends["observed"]).abs() < ends["upper"] - ends["lower"]).all()
    assert ends["fitted"]["1"] < 0.6 * ends["fitted"]["0"]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3), st.booleans()), max_size=12))
@example([(4, 2, True), (4, 3, False), (5, 3, True), (9, 1, True), (9, 3, False)])
def test_survival_estimate_matches_definition_with_ties_and_empty_risk_sets(records):
    start, duration, has_event = np.array([(0, 1, False), *records], dtype=float).T
    end, time = start + duration, np.arange(16.0)
    at_risk = (start < time[:, None]) & (time[:, None] <= end)
    event_counts = (at_risk & (end == time[:, None])) @ has_event
    expected = np.cumprod(1 - event_counts / at_risk.sum(axis=1).clip(1))
    error_settings = np.geterr()
    actual, lower, upper = estimate_survival(start, end, has_event == 1, time)
    np.testing.assert_allclose(actual, expected)
    assert ((lower <= actual) & (actual <= upper)).all()
    assert np.geterr() == error_settings


@given(st.lists(st.integers(0, 6), min_size=1, max_size=60))
def test_assign_bins_returns_ordered_nonempty_bins_that_keep_ties(values):
    values = np.sort(values).astype(float)
    codes = assign_bins(values, 5, 2)
    assert codes[0] == 0
    assert set(np.diff(codes)) <= {0, 1}
    assert not np.diff(codes)[np.diff(values) == 0].any()


def test_visits_before_time_zero_have_residuals_and_curves():
    screening = VISITS.query("time == 0").assign(time=-0.04, fev1=lambda table: table["fev1"] + 1)
    fit = simstudy.fit(pd.concat([screening, VISITS]), PATIENTS, **FORMULAS, baseline="weibull")
    diagnostics = simstudy.diagnose(fit)
    assert diagnostics.marker_residuals["time"].min() == -0.04
    assert np.isfinite(diagnostics.marker_residuals["standardised"]).all()
    assert np.isfinite(diagnostics.event_curves[["observed", "fitted"]]).all(axis=None)


def test_checks_pass_correct_model():
    assert len(diagnose_reference_fit().checks) == 14
    assert get_flagged_checks(diagnose_reference_fit()) == set()


@pytest.mark.parametrize(
    ("scenario", "options", "checks"),
    [
        (
            {"marker": {"I(time**2)": -1}},
            {"marker": FORMULAS["marker"]},
            {"residuals against time", "other trajectory"},
        ),
        ({"errors": {"distribution": "t", "df": 3}}, {}, {"outlying residuals"}),
        ({"errors": {"level": 0.02}}, {}, {"residual spread"}),
        ({"errors": {"serial": 0.8}}, {}, {"serial correlation"}),
        ({"hazard": {"severe": 1.5}}, {"hazard": "age_c"}, {"events by group"}),
        ({"baseline": {"log_time": -0.5}}, {"baseline": "exponential"}, {"other baseline"}),
        ({"patients": 50}, {}, {"events"}),
        ({}, {"hazard": "age_c + I(age_c + severe / 2)"}, {"size of SEs"}),
    ],
)
def test_checks_flag_misspecified_model(scenario, options, checks):
    fit = simstudy.fit(simulate_cohort(**scenario), **{"baseline": "weibull"} | options)
    assert checks <= get_flagged_checks(simstudy.diagnose(fit))


def test_check_sensitivity_ignores_association_without_se():
    table = diagnose_reference_fit().sensitivity
    bounded = table.assign(parameter="assoc.visits.value", se=np.nan, shift=np.nan)
    actual = list(check_sensitivity(pd.concat([table, bounded], ignore_index=True)))
    assert actual == list(check_sensitivity(table))
    assert not any(finding.is_flagged for finding in actual)


def test_sensitivity_matches_explicit_refits():
    table = diagnose_reference_fit().sensitivity.set_index("to")
    knots = VISITS["time"].drop_duplicates().quantile([1 / 3, 2 / 3]).tolist()
    for name, options in {
        "gompertz": {"baseline": "gompertz"},
        "spline": {
            "baseline": "weibull",
            "marker": f"fev1 ~ ns(time, knots={knots}) + severe + age_c + time:severe",
        },
    }.items():
        other = simstudy.fit(VISITS, PATIENTS, **FORMULAS | options)
        row = table.loc[[name]].iloc[-1]
        assert row["estimate"] == pytest.approx(other.summary["estimate"]["assoc.value"], rel=1e-6)
        assert row["aic_change"] == pytest.approx(
            other.aic - diagnose_reference_fit().fit.aic, abs=1e-4
        )


@pytest.mark.parametrize("name", ["marker_curves", "event_curves"])
def test_curves_distinguish_groups_by_marker(name):
    for axes in diagnose_reference_fit().plot(name).axes:
        legend = {(x.get_color(), x.get_marker()) for x in axes.get_legend().get_lines()}
        assert len({marker for _, marker in legend}) == len(legend) > 1
        assert legend <= {(line.get_color(), line.get_marker()) for line in axes.lines}


def test_diagnose_limits_tables_to_fitted_submodels(tmp_path):
    fits = simstudy.compare(VISITS, PATIENTS, **FORMULAS, estimators=["mixed", "last_value"]).fits
    mixed, cox = map(simstudy.diagnose, fits.values())
    assert (mixed.plots, cox.plots) == (["marker_residuals", "marker_curves", "variogram"], [])
    assert get_flagged_checks(mixed) == get_flagged_checks(cox) == set()
    cox.write_html(tmp_path / "cox.html")
    with pytest.raises(InputError, match="needs a joint model"):
        mixed.plot("event_curves")
    with pytest.raises(InputError, match="need the data"):
        simstudy.diagnose(replace(fits["mixed"], cohort=None))
    with pytest.raises(InputError, match="cannot be grouped by 'sex'"):
        simstudy.diagnose(fits["mixed"], by="sex")


def test_write_html_escapes_text_and_omits_patient_ids(tmp_path):
    ids = {"id": lambda table: "secret" + table["id"].astype(str)}
    site = np.array(["<script>x</script>", "$a_$", "_b"])[PATIENTS["id"] % 3]
    fit = simstudy.fit(
        VISITS.assign(**ids), PATIENTS.assign(**ids, site=site), marker="fev1 ~ time", hazard="site"
    )
    simstudy.diagnose(fit).write_html(tmp_path / "fit.html")
    page = (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "secret", 'src="http'))
