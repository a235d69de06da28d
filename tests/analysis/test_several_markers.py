"""Hazard ratios, likelihood-ratio tests and diagnostics with two markers and a step function."""

import json
from dataclasses import replace

import numpy as np
import pytest
from analysis.two_marker_cohort import COHORT, FORMULAS, fit_markers, simulate_cohort
from scipy import stats

import simstudy
from simstudy import InputError, likelihood_ratio_test
from simstudy.analysis.diagnostics.checks import check_residuals
from simstudy.core.hazard_ratios import HazardRatioContext
from simstudy.core.parameters import parse_parameter_names


def get_numbers(ratio):
    return [ratio.estimate, ratio.lower, ratio.upper]


def exponentiate(fit, parameter, contrast=1):
    return np.exp(contrast * fit.summary.loc[parameter, ["estimate", "lower", "upper"]].to_numpy())


def fit_dropout(association):
    has_dropped_out = (COHORT.ids % 3 == 0) & (COHORT.time > 3.5)
    dropout_time = np.where(has_dropped_out, 1.5 + COHORT.ids % 7 / 4, COHORT.time)
    cohort = replace(COHORT, dropout=has_dropped_out, dropout_time=dropout_time)
    cohort = cohort.select_visits(cohort.visit_time <= dropout_time[cohort.visit_patient])
    dropout = {"association": association, "baseline": "exponential"}
    return simstudy.fit(cohort, baseline="weibull", dropout=dropout, centre={"fev1": 70, "bmi": 20})


@pytest.mark.parametrize(
    ("contrast", "expected"), [(None, (10, 1)), (5, (5, 5)), ({"bmi": 2}, (10, 2))]
)
def test_each_marker_has_its_own_contrast(contrast, expected):
    fit = fit_markers()
    table = fit.hazard_ratios(contrast).set_index("parameter")
    for marker, size in zip(("fev1", "bmi"), expected, strict=True):
        name = f"assoc.{marker}.value"
        assert table["contrast"][name] == f"+{size} in latent {marker}"
        ratio = fit.hazard_ratio(contrast, name)
        assert get_numbers(ratio) == pytest.approx(exponentiate(fit, name, size))
    assert table["contrast"]["hazard.modulator"] == "+1 in current modulator"
    assert table["adjustment"].iloc[0] == "adjusted for severe, current modulator, latent bmi"


def test_ambiguous_parameter_and_unknown_marker_are_refused():
    with pytest.raises(InputError, match=r"one of: assoc\.fev1\.value, assoc\.bmi\.value"):
        fit_markers().hazard_ratio()
    with pytest.raises(InputError, match="`contrast` names 'BMI'"):
        fit_markers().hazard_ratios({"BMI": 1})


def test_covariate_ratio_equals_refit_centred_at_each_typical_marker():
    options = {"baseline": "weibull", "association": {"fev1": "value*severe", "bmi": "value:site"}}
    fit = simstudy.fit(COHORT, **options, centre={"fev1": 40, "bmi": 15})
    typical_value = round(np.median(COHORT.measurements["fev1"]))
    refit = simstudy.fit(COHORT, **options, centre={"fev1": typical_value, "bmi": 15})
    ratio, context = fit.hazard_ratio(parameter="hazard.severe"), fit.ratio_context
    assert get_numbers(ratio) == pytest.approx(exponentiate(refit, "hazard.severe"), rel=1e-3)
    assert HazardRatioContext.from_dict(json.loads(json.dumps(context.to_dict()))) == context


@pytest.mark.parametrize(
    ("terms", "shifted_terms"),
    [
        ("severe:time", "severe:I(time - {0})"),
        ("log(time):severe", "severe:log(time / {0})"),
        ("severe:poly(time, 2)", "severe:I(time - {0}) + severe:I((time - {0})**2)"),
    ],
)
def test_time_varying_effect_equals_refit_centred_at_stated_time(terms, shifted_terms):
    time = round(float(np.median(COHORT.time[COHORT.status > 0])), 1)
    fit = fit_markers(hazard=f"severe + {terms}")
    ratio = fit.hazard_ratio(parameter="hazard.severe")
    refit = fit_markers(hazard=f"severe + {shifted_terms.format(time)}")
    assert get_numbers(ratio) == pytest.approx(exponentiate(refit, "hazard.severe"), rel=1e-3)
    assert f"in severe, where time is {time}:" in str(ratio)
    interactions = fit.hazard_ratios().query("parameter.str.contains(':')")
    assert set(interactions["measure"]) <= {"ratio of hazard ratios"}


def test_cluster_contrasts_use_t_quantile_and_likelihood_ratio_test_is_refused():
    fit = fit_markers(cluster="site")
    interval = fit.contrast({"hazard.severe": 2})
    assert interval.upper - interval.estimate == pytest.approx(stats.t(5).ppf(0.975) * interval.se)
    assert interval.upper == pytest.approx(2 * fit.summary["upper"]["hazard.severe"])
    with pytest.raises(InputError, match="invalid with `cluster`"):
        likelihood_ratio_test(fit_markers(hazard="severe"), fit)


def test_observed_association_has_labels_keys_nesting_and_residuals():
    fit = fit_dropout("value, observed")
    assert parse_parameter_names(fit.parameters) == fit.keys
    ratio = fit.hazard_ratio(parameter="assoc.dropout.fev1.observed")
    assert "(dropout) for +10 in the latest observed fev1" in str(ratio)
    assert likelihood_ratio_test(fit_dropout("observed"), fit).df == 2
    sums = simstudy.diagnose(fit).event_residuals.groupby("process")["martingale"].sum()
    assert sums.to_dict() == pytest.approx({"dropout": 0, "event": 0}, abs=0.05)


@pytest.mark.parametrize(
    ("options", "df", "boundary"),
    [
        ({"correlated": False}, 4, False),
        ({"hazard": "severe"}, 1, False),
        ({"hazard": "I(time > start)"}, 1, False),
        ({"random": frozendict(bmi="1")}, 4, True),
    ],
)
def test_likelihood_ratio_test_accepts_nested_models(options, df, boundary):
    result = likelihood_ratio_test(fit_markers(**options), fit_markers())
    assert (result.df, result.boundary) == (df, boundary)
    assert result.statistic == 2 * (fit_markers().loglik - fit_markers(**options).loglik)


def test_likelihood_ratio_test_refuses_other_markers_correlations_and_covariate_paths():
    with pytest.raises(InputError, match="the same markers"):
        likelihood_ratio_test(fit_markers(marker=FORMULAS[0]), fit_markers())
    with pytest.raises(InputError, match="only the smaller model has `correlated`"):
        likelihood_ratio_test(
            fit_markers(random="1", hazard="severe"), fit_markers(correlated=False)
        )
    path = COHORT.covariate_paths["modulator"]
    time = path.time.copy()
    time[2 * np.flatnonzero(COHORT.covariates["start"] < COHORT.time)[0] + 1] -= 0.001
    edited = replace(COHORT, covariate_paths={"modulator": replace(path, time=time)})
    with pytest.raises(InputError, match="`time` of the changes of modulator differs"):
        likelihood_ratio_test(simstudy.fit(edited, baseline="exponential"), fit_markers())


@pytest.mark.parametrize("hazard", ["severe + modulator", "severe + severe:time + I(time > start)"])
def test_martingale_residuals_satisfy_score_equations(hazard):
    residuals = simstudy.diagnose(fit_markers(hazard=hazard)).event_residuals
    sums = residuals["martingale"].groupby(COHORT.covariates["severe"]).sum()
    assert sums.tolist() == pytest.approx([0, 0], abs=0.02)


def test_checks_cover_each_marker_and_pass_correct_model():
    diagnostics = simstudy.diagnose(fit_markers())
    checks = diagnostics.checks.set_index("check")["result"]
    assert {"serial correlation (fev1)", "serial correlation (bmi)"} < set(checks.index)
    assert set(checks) == {"ok"}
    assert (diagnostics.sensitivity["failure"] == "").all()
    for marker, rows in diagnostics.marker_residuals.groupby("marker"):
        values = COHORT.measurements[marker]
        np.testing.assert_array_equal(rows["observed"], values[~np.isnan(values)])
        assert rows["drawn_residual"].std() == pytest.approx(1, abs=3 / np.sqrt(len(rows)))
    labels = [axes.get_xlabel() for axes in diagnostics.plot("event_residuals").axes]
    assert labels[1:] == ["Latent fev1 at entry", "Latent bmi at entry"]


def test_checks_flag_only_the_misspecified_marker():
    bmi = COHORT.measurements["bmi"] + 0.15 * COHORT.visit_time**2
    cohort = replace(COHORT, measurements={**COHORT.measurements, "bmi": bmi})
    fit = simstudy.fit(cohort, baseline="exponential")
    tables = [
        rows for _, rows in simstudy.diagnose(fit).marker_residuals.groupby("marker", sort=False)
    ]
    flagged = {x.check for x in check_residuals(fit.model.markers, tables) if x.is_flagged}
    assert "residuals against time (bmi)" in flagged
    assert not any("fev1" in check for check in flagged)


def test_drawn_effects_have_posterior_variance_that_the_hazard_does_not_see():
    cohort = simulate_cohort(size=1000, value=(0, 0), slope=-0.3)
    fit = simstudy.fit(cohort, marker=FORMULAS[0], association="slope", baseline="exponential")
    diagnostics = simstudy.diagnose(fit)
    first_visits = diagnostics.marker_residuals.query("time == 0")
    errors = first_visits["observed"].to_numpy() - diagnostics.event_residuals["drawn_at_entry"]
    assert errors.std() / fit.model.marker.sigma == pytest.approx(1, abs=3 / np.sqrt(2 * 1000))


def test_groups_never_depend_on_covariates_after_entry():
    diagnostics = simstudy.diagnose(fit_markers(hazard="I(time > start)"))
    assert set(diagnostics.event_counts["by"]) == {"patients"}
    with pytest.raises(InputError, match="varies in time"):
        simstudy.diagnose(fit_markers(), by="modulator")


def test_compare_gives_every_estimator_each_marker_and_the_stated_time():
    results = simstudy.compare(COHORT, hazard="severe + severe:time", baseline="exponential")
    contrasts = results.hazard_ratios({"bmi": 2}).set_index(["parameter", "estimator"])["contrast"]
    assert contrasts["assoc.bmi.value"].to_dict() == {
        "joint": "+2 in latent bmi",
        "two_stage": "+2 in latent bmi",
        "last_value": "+2 in the latest observed bmi",
        "separate": "+2 in the first observed bmi",
    }
    assert set(contrasts["hazard.severe"]) == {"+1 in severe, where time is 2.1"}


@pytest.mark.parametrize("estimator", ["mixed", "two_stage"])
def test_separate_mixed_models_have_the_residuals_of_single_marker_fits(estimator):
    residuals = simstudy.diagnose(simstudy.fit(COHORT, estimator=estimator)).marker_residuals
    single = simstudy.diagnose(simstudy.fit(COHORT, estimator="mixed", marker=FORMULAS[1]))
    actual = residuals.query("marker == 'bmi'")["standardised"]
    np.testing.assert_allclose(actual, single.marker_residuals["standardised"])


def test_cox_nesting_compares_columns_over_time():
    def fit_cox(hazard):
        return simstudy.fit(COHORT, estimator="last_value", hazard=hazard)

    larger = fit_cox("severe + severe:time + modulator")
    assert likelihood_ratio_test(fit_cox("severe*time"), larger).df == 1
    with pytest.raises(InputError, match=r"cannot reproduce the hazard terms severe:log\(time\)"):
        likelihood_ratio_test(fit_cox("severe + severe:log(time)"), larger)
