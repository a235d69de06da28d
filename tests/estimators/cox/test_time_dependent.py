"""Several markers, time-varying covariates and effects, and cluster-robust SEs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from estimators.cox.by_definition import assert_is_maximum, build_last_value_marker
from estimators.cox.cohorts import MARKERS, TMERGE_DIRECTORY, read_tmerge_cohort, simulate_registry
from scipy import stats

import simstudy
from simstudy.core.errors import FitError, InputError
from simstudy.estimators.cox import LastValue, Oracle, Separate, TwoStage
from simstudy.estimators.mixed import Mixed
from simstudy.likelihood.mixed import estimate_random_effects


def build_marker_columns(estimator, cohort):
    """Return a function of (patients, time) for each marker, from the estimator's definition."""
    start = cohort.covariates["start"]
    if isinstance(estimator, LastValue):
        return [build_last_value_marker(cohort, name) for name in ("fev1", "bmi")]
    if isinstance(estimator, Oracle):
        latent = cohort.truth.latent
        return [
            lambda i, t: latent(i, t) - 8.0 * (t == start[i]),
            lambda i, t: latent(i, t, "bmi"),
        ]
    fev1, bmi = (Mixed(marker=formula).fit(cohort).model for formula in MARKERS)
    u, v = (estimate_random_effects(model, cohort)[0] for model in (fev1, bmi))

    def evaluate_fev1(i, t, is_treated):
        return fev1.beta[0] + u[i, 0] + (fev1.beta[1] + u[i, 1]) * t + fev1.beta[2] * is_treated

    def evaluate_bmi(i, t):
        return bmi.beta[0] + v[i, 0] + (bmi.beta[1] + v[i, 1]) * t

    if not estimator.carry_forward:
        return [lambda i, t: evaluate_fev1(i, t, t > start[i]), evaluate_bmi]
    i, t, observed = cohort.visit_patient, cohort.visit_time, cohort.measurements
    fitted = {"fev1": evaluate_fev1(i, t, t >= start[i]), "bmi": evaluate_bmi(i, t)}
    masked = {name: values + 0 * observed[name] for name, values in fitted.items()}
    return build_marker_columns(LastValue(), replace(cohort, measurements=masked))


def assert_matches_definition(estimator, cohort, terms, evaluate_terms):
    markers = build_marker_columns(estimator, cohort)
    assert_is_maximum(
        estimator.model_copy(update={"hazard": f"age + severe + {terms}"}),
        cohort,
        lambda i, t: np.column_stack([*evaluate_terms(i, t), *(x(i, t) for x in markers)]),
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [LastValue(), LastValue(strata="centre"), TwoStage(), TwoStage(carry_forward=True), Oracle()],
)
def test_fit_maximises_reference_likelihood(estimator, tied):
    cohort = simulate_registry(1, tied=tied, delayed=True)
    start, severe = cohort.covariates["start"], cohort.covariates["severe"]
    assert_matches_definition(estimator, cohort, "modulator", lambda i, t: [t > start[i]])
    assert_matches_definition(
        estimator,
        cohort,
        "I(time > start) + severe:time + modulator:log(time)",
        lambda i, t: [t > start[i], severe[i] * t, (t > start[i]) * np.log(t)],
    )


@pytest.mark.parametrize("estimator", [LastValue(), TwoStage()])
def test_inclusive_switch_applies_to_event_at_its_root(estimator):
    cohort = simulate_registry(1, tied=True)
    start = cohort.covariates["start"]
    assert (cohort.time == start)[cohort.status > 0].any()
    assert_matches_definition(estimator, cohort, "I(time >= start)", lambda i, t: [t >= start[i]])


@pytest.mark.parametrize("estimator", [LastValue(), TwoStage()])
def test_fit_is_exact_for_short_exposures_with_per_row_refinement(estimator, monkeypatch):
    monkeypatch.setattr("simstudy.estimators.cox.panels._MAX_COUNT_TO_REFINE_ALL", 0)
    cohort = simulate_registry(2, 400)
    start = cohort.covariates["start"]
    assert_matches_definition(
        estimator,
        cohort,
        "I(time > start & time < start + 0.2)",
        lambda i, t: [(t > start[i]) & (t < start[i] + 0.2)],
    )


@pytest.mark.parametrize(
    ("name", "estimator_class"),
    [("last_value", LastValue), ("separate", Separate), ("two_stage", TwoStage)],
)
def test_fit_matches_coxph_on_tmerge_rows(name, estimator_class):
    expected = pd.read_csv(TMERGE_DIRECTORY / "expected.csv").query("estimator == @name")
    fit, clustered = (
        estimator_class(competing=True, strata="sex", cluster=cluster).fit(read_tmerge_cohort())
        for cluster in (None, "site")
    )
    rows = slice(-len(expected), None)
    assert fit.parameters[-2:] == ("assoc.death.fev1.value", "assoc.death.bmi.value")
    assert np.abs((fit.estimate[rows] - expected.estimate) / expected.se).max() < 1e-4
    assert fit.loglik == pytest.approx(expected.loglik.unique().sum(), abs=1e-4)
    np.testing.assert_allclose(fit.se[rows], expected.se, rtol=2e-4)
    cluster_se = expected.cluster_se * np.sqrt(12 / 11)  # coxph omits the factor G / (G - 1)
    np.testing.assert_allclose(clustered.se[rows], cluster_se, rtol=4e-4)
    half_width = (clustered.upper - clustered.estimate)[rows]
    np.testing.assert_allclose(half_width, stats.t.ppf(0.975, 11) * cluster_se, rtol=4e-4)
    assert clustered.counts["clusters"] == 12


def test_mixed_fits_each_marker_separately():
    cohort = simulate_registry(3)
    fit = Mixed().fit(cohort)
    fev1, bmi = (Mixed(marker=formula).fit(cohort) for formula in MARKERS)
    assert fit.parameters[len(fev1.parameters) :] == (
        "marker.bmi.intercept",
        "marker.bmi.time",
        "sigma.bmi",
        "sd.bmi.intercept",
        "sd.bmi.time",
        "corr.bmi.intercept.bmi.time",
    )
    np.testing.assert_array_equal(fit.summary, np.vstack([fev1.summary, bmi.summary]))
    assert fit.loglik == fev1.loglik + bmi.loglik
    assert fit.counts == {"patients": len(cohort), "visits": len(cohort.visit_time)}
    assert np.isnan(fit.contrast({"marker.fev1.time": 1, "marker.bmi.time": -1}).lower)


def test_mixed_cluster_se_matches_dense_sandwich():
    cohort = simulate_registry(4)
    fit = Mixed(marker="bmi ~ time", cluster="site").fit(cohort)
    model, bmi = fit.model, cohort.measurements["bmi"]
    information, scores = np.zeros((2, 2)), np.zeros((9, 2))
    for patient, site in enumerate(cohort.covariates["site"]):
        rows = (cohort.visit_patient == patient) & np.isfinite(bmi)
        x = np.c_[np.ones(rows.sum()), cohort.visit_time[rows]]
        variance = x @ model.cholesky @ model.cholesky.T @ x.T + model.sigma**2 * np.eye(len(x))
        weighted = x.T @ np.linalg.inv(variance)
        information += weighted @ x
        scores[site] += weighted @ (bmi[rows] - x @ model.beta)
    influence = scores @ np.linalg.inv(information)
    np.testing.assert_allclose(fit.covariance[:2, :2], influence.T @ influence * 9 / 8)
    np.testing.assert_allclose((fit.upper - fit.estimate)[:2], stats.t.ppf(0.975, 8) * fit.se[:2])
    assert np.isnan(fit.se[2:]).all()
    two_stage = TwoStage(marker="bmi ~ time", cluster="site").fit(cohort)
    np.testing.assert_array_equal(two_stage.se[: len(fit.se)], fit.se)


def test_oracle_uses_named_marker_when_fitting_one_of_several():
    cohort = simulate_registry(5)
    fit = simstudy.fit(cohort, marker="bmi ~ time", estimator="oracle")
    latent = cohort.truth.latent
    cohort.truth.latent = lambda patient, time: latent(patient, time, "bmi")
    np.testing.assert_array_equal(fit.estimate, Oracle(marker="bmi ~ time").fit(cohort).estimate)
    with pytest.raises(InputError, match="true trajectory of each"):
        Oracle().fit(cohort)


def test_baseline_absorbs_terms_of_time_alone():
    cohort = simulate_registry(6)
    fit, expected = (
        LastValue(hazard=x).fit(cohort) for x in ("severe*time", "severe + severe:time")
    )
    pd.testing.assert_frame_equal(fit.summary, expected.summary)
    assert "absorbs" in fit.notes[-1]


def test_fit_reports_infinite_estimate_for_exposure_without_events():
    cohort = simulate_registry(7)
    cohort = replace(cohort, status=cohort.status * (cohort.time <= cohort.covariates["start"]))
    with pytest.raises(FitError, match=r"infinite estimate: hazard\.modulator"):
        TwoStage().fit(cohort)


@pytest.mark.parametrize(
    "estimator",
    [LastValue(strata="modulator"), LastValue(cluster="modulator"), Mixed(cluster="modulator")],
)
def test_fit_rejects_time_varying_groups(estimator):
    with pytest.raises(InputError, match="must be fixed in time"):
        estimator.fit(simulate_registry(8))
