"""Analyses of recurrent events, families, variability and serial errors."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import reference
from scipy import linalg, stats
from variants import PART_VARIANTS

import simstudy
from simstudy import InputError
from simstudy.analysis.diagnostics.checks import check_residuals
from simstudy.analysis.diagnostics.marker_residuals import draw_quantile_residuals
from simstudy.cli.app import app

GAP_TIME = "recurrent, gap time and episodes"
COUNTS = "negative binomial with offset"


@cache
def simulate_part(name):
    scenario = PART_VARIANTS[name][0] | {"patients": 200}
    return simstudy.simulate({"scenario": scenario, "estimators": {"joint": {}}})


def fit_part(name, cohort=None, **options):
    options = {"baseline": "weibull"} | PART_VARIANTS[name][1] | options
    return simstudy.fit(cohort or simulate_part(name), **options)


@cache
def diagnose_part(name):
    return simstudy.diagnose(fit_part(name), by="severe")


def test_command_matches_recurrent_reference(tmp_path):
    directory = reference.get_directory("recurrent")
    arguments = ["fit", directory / "visits.csv", directory / "patients.csv"]
    arguments += ["--recurrent-events", directory / "recurrent_events.csv"]
    arguments += ["--marker", "fev1 ~ time", "--hazard", "severe", "--baseline", "weibull"]
    arguments += ["--recurrent", "--set", "recurrent.baseline=weibull", "--out", tmp_path / "a.csv"]
    assert app(list(map(str, arguments)), result_action="return_value") == 0
    estimates = pd.read_csv(tmp_path / "a.csv").set_index("parameter")["estimate"]
    for name, target in reference.load_expected("recurrent")["frailty"]["parameters"].items():
        assert estimates[name] == pytest.approx(target["estimate"], abs=0.01 * target["se"])


@pytest.mark.parametrize("name", [GAP_TIME, "binomial", COUNTS, "Student-t", "detection limit"])
def test_tables_give_same_fit_as_cohort(name):
    cohort = simulate_part(name)
    fit = simstudy.fit(
        cohort.visits,
        cohort.patients,
        recurrent_events=cohort.recurrent_events,
        baseline="weibull",
        **vars(cohort.model) | PART_VARIANTS[name][1],
    )
    np.testing.assert_allclose(fit.estimate, diagnose_part(name).fit.estimate, rtol=1e-8)


def test_cox_needs_only_patients_table():
    visits, patients = reference.load_tables("cf500")
    expected = simstudy.fit(visits, patients, **reference.FORMULAS["cf500"], estimator="cox")
    long = visits.merge(patients.rename(columns={"time": "event_time"}))
    for tables in ([patients], [visits, patients], [long]):
        fit = simstudy.fit(*tables, hazard="age_c + severe", estimator="cox")
        pd.testing.assert_frame_equal(fit.hazard_ratios(), expected.hazard_ratios())
        assert fit.notes == ()
    with pytest.raises(InputError, match="Give the marker's formula"):
        simstudy.compare(patients, hazard="severe", estimators=["cox", "joint"])


@pytest.mark.parametrize("name", PART_VARIANTS)
def test_residuals_of_correct_model_are_standard_normal(name):
    diagnostics = diagnose_part(name)
    tables = [rows for _, rows in diagnostics.marker_residuals.groupby("marker", sort=False)]
    assert not any(x.is_flagged for x in check_residuals(diagnostics.fit.model.markers, tables))
    for table in tables:
        assert stats.kstest(table["drawn_residual"], "norm").pvalue > 0.001
        assert abs(table["residual"].mean()) < 4 * table["residual"].sem()
    sums = diagnostics.event_residuals.groupby("process")[["martingale", "events"]].sum()
    assert (sums["martingale"].abs() < 0.02 * np.sqrt(sums["events"])).all()


def test_quantile_residuals_are_uniform_within_each_value_and_finite_in_tails():
    rng, count = np.random.default_rng(0), 2000
    for distribution, observed, sign, lower, upper in [
        (stats.poisson(2), 1, 0, np.exp(-2), 3 * np.exp(-2)),
        (stats.bernoulli(0.3), 1, 0, 0.7, 1),
        (stats.norm(5, 2), 5, -1, 0, 0.5),
        (stats.norm(5, 2), 5, 1, 0.5, 1),
    ]:
        values, signs = np.full(count, observed), np.full(count, sign)
        probabilities = stats.norm.cdf(draw_quantile_residuals(distribution, values, signs, rng))
        assert stats.kstest(probabilities, stats.uniform(lower, upper - lower).cdf).pvalue > 0.001
    actual = draw_quantile_residuals(stats.norm(), np.array([-20.0, 20.0]), None, rng)
    np.testing.assert_allclose(actual, [-20, 20])


def test_population_mean_of_count_includes_offset_and_random_effect():
    diagnostics = diagnose_part(COUNTS)
    value, cohort = diagnostics.fit.summary["estimate"], diagnostics.cohort
    rows = cohort.visits.merge(cohort.patients[["id", "severe"]])
    log_rate = value["marker.intercept"] + value["marker.time"] * rows["time"]
    log_rate += value["marker.severe"] * rows["severe"] + value["sd.intercept"] ** 2 / 2
    exposure = rows.filter(like="exposure").squeeze()
    np.testing.assert_allclose(
        diagnostics.marker_residuals["population"], exposure * np.exp(log_rate)
    )


def test_poisson_model_of_overdispersed_counts_is_flagged():
    checks = simstudy.diagnose(fit_part(COUNTS, family="poisson")).checks.set_index("check")
    assert checks.loc["overdispersion", "result"] == "WARNING"


def test_serial_residuals_are_whitened_by_cholesky_factor():
    diagnostics = diagnose_part("serial errors")
    value = diagnostics.fit.summary["estimate"]
    for _, rows in diagnostics.marker_residuals.query("id <= 5").groupby("id"):
        lags = np.abs(np.subtract.outer(*[rows["time"].to_numpy()] * 2))
        correlation = value["errors.serial"] * np.exp(-lags / value["errors.range"])
        np.fill_diagonal(correlation, 1)
        error = (rows["observed"] - rows["drawn"]) / value["sigma"]
        expected = linalg.solve_triangular(np.linalg.cholesky(correlation), error, lower=True)
        np.testing.assert_allclose(rows["drawn_residual"], expected, atol=1e-9)


@pytest.mark.parametrize("estimator", ["joint", "mixed"])
def test_variogram_departs_from_fitted_one_only_without_serial_errors(estimator):
    def compute_z_scores(**options):
        fit = simstudy.fit(simulate_part("serial errors"), estimator=estimator, **options)
        table = simstudy.diagnose(fit).variogram
        return table.eval("1.96 * (observed - fitted) / (upper - observed)")

    assert compute_z_scores(serial="exponential").abs().max() < 4
    assert compute_z_scores().iloc[0] < -8


def test_variogram_averages_all_pairs_of_short_series():
    cohort = simulate_part("serial errors")
    is_early = np.arange(len(cohort.visit_time)) - cohort.visit_offsets[cohort.visit_patient] < 4
    diagnostics = simstudy.diagnose(simstudy.fit(cohort.select_visits(is_early), estimator="mixed"))
    pairs = diagnostics.marker_residuals.merge(diagnostics.marker_residuals, on="id")
    halves = pairs.query("time_x < time_y").eval("(drawn_error_x - drawn_error_y) ** 2 / 2")
    table = diagnostics.variogram
    assert table["pairs"].sum() == len(halves)
    assert np.average(table["observed"], weights=table["pairs"]) == pytest.approx(halves.mean())


def test_recurrence_curves_match_nelson_aalen():
    diagnostics = diagnose_part(GAP_TIME)
    cohort = diagnostics.cohort
    is_severe = cohort.covariates["severe"] == 1
    times = cohort.recurrences.time[is_severe[cohort.recurrences.patient_index]]
    increments = 1 / (cohort.time[is_severe] >= times[:, None]).sum(axis=1)
    curve = diagnostics.recurrence_curves.query("group == '1'")
    expected = (times <= curve["time"].to_numpy()[:, None]) @ increments
    np.testing.assert_allclose(curve["observed"], expected, rtol=0.02)
    assert curve.iloc[-1]["lower"] < curve.iloc[-1]["fitted"] < curve.iloc[-1]["upper"]


def test_expected_recurrences_exclude_only_episodes_with_duration():
    cohort = simulate_part(GAP_TIME)
    events = cohort.recurrences
    end = np.where(np.arange(len(events)) % 2, events.time, events.end)
    cohort = replace(cohort, recurrences=replace(events, end=end))
    recurrent = {"baseline": "exponential", "association": [], "hazard": "", "frailty": False}
    fit = fit_part(GAP_TIME, cohort, recurrent=recurrent)
    durations = np.minimum(end, cohort.time[events.patient_index]) - events.time
    time_at_risk = cohort.time - np.bincount(events.patient_index, durations, len(cohort))
    actual = simstudy.diagnose(fit).event_residuals.query("process == 'recurrent'")["expected"]
    np.testing.assert_allclose(actual, time_at_risk * len(events) / time_at_risk.sum(), rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "parameter", "contrast", "label"),
    [
        ("binomial", "assoc.value", 1, "+1 in the log odds of y"),
        (COUNTS, "assoc.value", 1, "+1 in the log mean of y"),
        ("variability", "assoc.log_sigma", 0.1, "+0.1 in the log of the within-patient SD of fev1"),
        (GAP_TIME, "assoc.frailty", 1, "+1 in the frailty"),
        (GAP_TIME, "assoc.recurrent.value", 10, "+10 in latent fev1"),
    ],
)
def test_hazard_ratio_names_its_scale(name, parameter, contrast, label):
    fit = diagnose_part(name).fit
    row = fit.hazard_ratios().set_index("parameter").loc[parameter]
    assert row["contrast"] == label
    expected = np.exp(contrast * fit.summary["estimate"][parameter])
    assert row["hazard_ratio"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "null_options", "df", "mixture_df"),
    [
        ("Student-t", {"family": "gaussian"}, 1, 1),
        (COUNTS, {"family": "poisson"}, 1, 1),
        ("serial errors", {"serial": None}, 2, 2),
        ("variability", {"variability": False}, 4, 7),
        (GAP_TIME, {"recurrent": {"time_scale": "gap", "frailty": False}}, 2, 3),
    ],
)
def test_added_part_is_tested_on_boundary(name, null_options, df, mixture_df):
    null, alternative = fit_part(name, **null_options), diagnose_part(name).fit
    result = simstudy.likelihood_ratio_test(alternative, null)
    assert (result.df, result.boundary) == (df, True)
    statistic = 2 * (alternative.loglik - null.loglik)
    tails = np.nan_to_num(stats.chi2.sf(statistic, [mixture_df - 1, mixture_df]))
    assert result.p_value == pytest.approx(tails.mean(), rel=1e-6, abs=0)


def test_exponential_recurrent_hazard_is_nested_in_gap_time():
    null = fit_part(GAP_TIME, recurrent={"baseline": "exponential"})
    result = simstudy.likelihood_ratio_test(null, diagnose_part(GAP_TIME).fit)
    assert (result.df, result.boundary) == (1, False)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (
            GAP_TIME,
            {"recurrent": {"hazard": ""}},
            "cannot reproduce .* baseline.recurrent.log_time",
        ),
        (COUNTS, {"marker": "y ~ time"}, "offsets of 'y' differ"),
        ("Student-t", {"family": "gaussian", "serial": "exponential"}, "is student_t in one"),
        ("serial errors", {"serial": None, "variability": True}, "only the smaller .* `serial`"),
    ],
)
def test_other_structure_is_not_nested(name, options, message):
    with pytest.raises(InputError, match=message):
        simstudy.likelihood_ratio_test(diagnose_part(name).fit, fit_part(name, **options))


def test_other_episodes_are_different_data():
    cohort = simulate_part(GAP_TIME)
    instants = replace(cohort.recurrences, end=cohort.recurrences.time)
    other = fit_part(GAP_TIME, replace(cohort, recurrences=instants), hazard="severe")
    with pytest.raises(InputError, match="`end` of the recurrent events differs"):
        simstudy.likelihood_ratio_test(diagnose_part(GAP_TIME).fit, other)
