"""Properties of a joint fit that the reference results do not cover."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from joint_by_definition import PatientModel, build_arbitrary_cohort, compute_log_likelihood
from scipy.optimize import minimize

import simstudy
from simstudy import FitError, InputError, likelihood_ratio_test
from simstudy.core.step_function import StepFunction
from simstudy.estimators.joint import Joint
from simstudy.estimators.joint.specification import build_stated_model
from simstudy.estimators.mixed import Mixed
from simstudy.models.serialization import deserialize_model, serialize_model
from simstudy.simulation.cf import CysticFibrosis

SPARSE_SCENARIO = {"patients": 80, "visits": {"gap": 1}, "sigma": 8, "sd": {"time": 1}}


def simulate_cohort(seed=0, **scenario):
    return CysticFibrosis.parse(scenario).simulate(np.random.default_rng(seed))


def rescale_units(cohort):
    return replace(
        cohort,
        time=cohort.time * 365.25,
        visit_time=cohort.visit_time * 365.25,
        measurements={"fev1": cohort.measurements["fev1"] * 1000},
        model=replace(cohort.model, centre=70_000),
    )


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32 - 1),
    baseline=st.sampled_from(["exponential", "weibull", "gompertz", "piecewise", "spline"]),
    scenario=st.sampled_from([{}, SPARSE_SCENARIO]),
)
def test_hazard_ratio_is_invariant_to_units(seed, baseline, scenario):
    cohort, joint = simulate_cohort(seed, **scenario), Joint(baseline=baseline)
    default = joint.fit(cohort).hazard_ratio(10)
    rescaled = joint.fit(rescale_units(cohort)).hazard_ratio(10_000)
    assert rescaled.estimate == pytest.approx(default.estimate, rel=5e-7)


def test_fit_converges_on_1000_sparse_cohorts():
    converged_count = boundary_count = 0
    for seed in range(1000):
        try:
            fit = Joint(baseline="weibull").fit(simulate_cohort(seed, **SPARSE_SCENARIO))
        except FitError:
            continue
        converged_count += fit.converged and 0 < fit.se[fit.get_index("assoc.value")] < 0.1
        boundary_count += any("boundary" in note for note in fit.notes)
    assert converged_count >= 995
    assert boundary_count > 0


def test_fit_without_association_matches_separate_submodels():
    cohort = simulate_cohort()
    joint = Joint(baseline="exponential", association=[], hazard="").fit(cohort)
    mixed, event_count = Mixed(reml=False).fit(cohort), np.count_nonzero(cohort.status)
    log_rate = np.log(event_count / cohort.time.sum())
    assert joint.loglik == pytest.approx(mixed.loglik + event_count * (log_rate - 1), abs=1e-5)
    np.testing.assert_allclose(joint.estimate, [*mixed.estimate, log_rate], rtol=1e-4)
    # The mixed model's SEs for variances are computed independently, from its profile likelihood.
    np.testing.assert_allclose(joint.se[5:], [*mixed.se[5:], event_count**-0.5], rtol=2e-3)


def test_sandwich_se_matches_closed_form_without_association():
    cohort = simulate_cohort()
    fit = Joint(baseline="exponential", association=[], hazard="", robust=True).fit(cohort)
    event_count = cohort.status.sum()
    residuals = cohort.status - cohort.time * event_count / cohort.time.sum()
    assert fit.se[-1] == pytest.approx(np.linalg.norm(residuals) / event_count, rel=2e-3)


def test_sandwich_se_increases_with_heavy_tailed_errors():
    cohort = simulate_cohort(patients=2000)
    noise = 8 * np.random.default_rng(1).laplace(size=len(cohort.visit_time))
    noisy = replace(cohort, measurements={"fev1": cohort.measurements["fev1"] + noise})
    for data, low, high in ((cohort, 0.9, 1.1), (noisy, 1.2, 1.6)):
        robust, model_based = (
            Joint(robust=robust).fit(data).summary.se for robust in (True, False)
        )
        assert low < robust["sigma"] / model_based["sigma"] < high


@pytest.mark.parametrize("name", ["assoc.value", "sigma"])
def test_profile_limit_matches_brute_force_critical_value(name):
    cohort = simulate_cohort(3, patients=25, visits={"gap": 1})
    options = {"marker": "fev1 ~ time", "hazard": "", "random": "1", "baseline": "exponential"}
    fit = Joint(**options, profile=[name]).fit(cohort)
    free_indices = [index for index, other in enumerate(fit.parameters) if other != name]
    names = [fit.parameters[index] for index in free_indices]
    limit = fit.summary.loc[name, "lower" if name == "sigma" else "upper"]

    def compute_loglik_decrease(offsets):
        values = dict(
            zip(names, fit.estimate[free_indices] + offsets * fit.se[free_indices], strict=True)
        )
        return fit.loglik - compute_log_likelihood(cohort, values | {name: limit}, 21, centre=70)

    minimum = minimize(
        compute_loglik_decrease, np.zeros(len(free_indices)), method="BFGS", options={"gtol": 1e-2}
    )
    assert 2 * minimum.fun == pytest.approx(3.8415, abs=0.01)


def test_non_integrable_baseline_is_constant_before_first_entry():
    delayed_entry = {"entry": {"distribution": "uniform", "low": 5, "high": 15}, "patients": 2000}
    cohort = simulate_cohort(**delayed_entry, marker={"time": -1}, events=0.3, sd={"time": 0.5})
    # Censoring late events makes the hazard proportional to age**-3.
    is_censored = np.random.default_rng(1).random(len(cohort)) > (5 / cohort.time) ** 3
    fit = Joint(baseline="weibull").fit(
        replace(cohort, status=np.where(is_censored, 0, cohort.status))
    )
    assert fit.converged
    assert fit.summary.estimate["baseline.log_time"] < -1
    assert "held constant before the first entry" in fit.notes[0]
    times = np.array([0.01, 4.0, cohort.entry.min()])
    baseline_only = replace(
        fit.model, theta=np.where(np.array(fit.parameters) == "assoc.value", 0, fit.model.theta)
    )
    assert (
        np.ptp(baseline_only.compute_log_hazard("event", cohort.covariates, np.array(0), times)[0])
        < 1e-12
    )


@pytest.mark.parametrize("replicate", [20, 35, 73])  # each has a baseline that is held flat
def test_steep_baseline_is_integrated_from_first_entry_near_zero(replicate):
    scenario = {"entry": {"distribution": "uniform", "low": 0, "high": 3}}
    cohort = CysticFibrosis.parse(scenario).simulate(np.random.default_rng([7, replicate]))
    fit = Joint().fit(cohort)
    baseline = fit.model.hazards[0].baseline
    assert fit.converged
    assert 0 < baseline.flat_until < 0.01
    baseline_options = {"knots": baseline.knots, "flat_until": baseline.flat_until}
    values = dict(zip(fit.parameters, fit.estimate, strict=True))
    expected = compute_log_likelihood(
        cohort, values, node_count=21, centre=cohort.model.centre, **baseline_options
    )
    assert fit.loglik == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("seed", range(8))
def test_default_quadrature_matches_15_nodes(seed):
    cohort = simulate_cohort(seed, **SPARSE_SCENARIO)
    default, refined = Joint().fit(cohort), Joint(nodes=15).fit(cohort)
    assert refined.converged
    assert default.loglik == pytest.approx(refined.loglik, abs=0.005)
    assert default.estimate[-1] == pytest.approx(refined.estimate[-1], abs=0.01 * refined.se[-1])
    assert default.se[-1] == pytest.approx(refined.se[-1], rel=0.01)


def test_optimizer_restarts_after_spurious_maximum_of_coarsest_rule():
    cohort = simstudy.simulate(
        "cf-registry",
        "association=registry",
        replicate=59,
        entry={"distribution": "uniform", "low": 6, "high": 30},
        marker={"intercept": 105, "time": -1.5, "severe": -5, "time:severe": -0.4},
        sd={"intercept": 14, "time": 0.9},
        corr={"intercept.time": -0.2},
        centre=40,
    )
    default, refined = (
        Joint(baseline="weibull", competing=True, nodes=n).fit(cohort) for n in (3, 7)
    )
    assert default.loglik == pytest.approx(refined.loglik, abs=0.01)
    assert np.abs((default.estimate - refined.estimate) / refined.se).max() < 0.02


def test_weibull_baseline_is_nested_in_default_spline():
    cohort = simulate_cohort()
    spline, weibull = simstudy.fit(cohort), simstudy.fit(cohort, baseline="weibull")
    assert set(spline.parameters) - set(weibull.parameters) == {
        "baseline.spline1",
        "baseline.spline2",
    }
    assert likelihood_ratio_test(spline, weibull).df == 2
    assert Joint(knots=0).fit(cohort).loglik == pytest.approx(weibull.loglik, abs=1e-6)


def test_spline_trajectory_matches_equivalent_polynomial():
    cohort, structures = simulate_cohort(), ["value", "slope", "area"]
    cubic = Joint(marker="fev1 ~ time + I(time**2) + I(time**3)", association=structures).fit(
        cohort
    )
    spline = Joint(marker="fev1 ~ bs(time, 3)", association=structures).fit(cohort)
    assert spline.loglik == pytest.approx(cubic.loglik, abs=1e-3)
    np.testing.assert_allclose(
        (spline.estimate - cubic.estimate)[-3:] / cubic.se[-3:], 0, atol=0.01
    )


@pytest.mark.parametrize(
    ("options", "reason", "message"),
    [
        ({"baseline": "piecewise", "knots": [2, 9]}, "not identifiable", "baseline.piece3"),
        (
            {"marker": "fev1 ~ time", "association": ["slope", "shared"]},
            "not identifiable",
            "slope",
        ),
        ({"hazard": "safe"}, "infinite estimate", "hazard.safe"),
        ({"hazard": "I(1 - safe)"}, "infinite estimate", "1 - safe"),
        ({"strata": "safe"}, "no events", "safe"),
        ({"strata": "severe"}, "not identifiable", "hazard.severe"),
    ],
)
def test_inestimable_parameter_raises_fit_error_with_reason(options, reason, message):
    cohort = simulate_cohort()
    safe = ((cohort.status == 0) & (np.arange(len(cohort)) < 60)).astype(float)
    with pytest.raises(FitError, match=message) as failure:
        Joint(**options).fit(replace(cohort, covariates={**cohort.covariates, "safe": safe}))
    assert failure.value.reason == reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"association": ["vaule"]}, "Did you mean 'value'"),
        ({"association": ["lagged"]}, "needs `lag`"),
        ({"baseline": "weibull", "knots": 3}, "piecewise or spline"),
        ({"baseline": "piecewise", "knots": [2, 1]}, "increasing"),
        ({"dropout": {"asociation": ["value"]}}, "dropout.asociation"),
        ({"dropout": True}, "dropout_time"),
        ({"competing": True}, "cause"),
        ({"association": ["value:time"]}, "only with patients' covariates"),
        ({"random": "bs(time, 12, bounds=[-1, 6])"}, "limit of 12"),
        ({"association": "observed"}, "`dropout` and `visits` only"),
        ({"association": {"fev": "slope"}}, "Did you mean 'fev1'"),
        ({"marker": ["fev1 ~ time", "fev1 ~ 1"]}, "one formula for each marker"),
        ({"profile": ["sd.time"]}, "coefficients and sigma"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        Joint.parse(options).fit(simulate_cohort(patients=100))


def test_log_hazard_matches_definition_after_json_round_trip():
    options = {"knots": [0.5, 2.0, 4.0], "lag": 1.0, "centre": 70, "strata": "severe"}
    cohort = simulate_cohort()
    fit = Joint(**options, hazard="age_c", association=["lagged", "slope:severe"]).fit(cohort)
    model = deserialize_model(json.loads(json.dumps(serialize_model(fit.model), allow_nan=False)))
    times, u = np.array([0.3, 1.7, 6.0]), np.array([4.0, -1.0])
    offset, loadings = model.compute_log_hazard(
        "event", cohort.covariates, np.arange(6)[:, None], times
    )
    for index in range(6):
        expected = PatientModel(
            cohort, index, dict(fit.summary.estimate), options
        ).compute_log_hazard("event", times, u)
        np.testing.assert_allclose(offset[index] + loadings[index] @ u, expected, rtol=1e-10)


def test_build_stated_model_reproduces_fitted_model():
    cohort = build_arbitrary_cohort(0, patient_count=200)
    joint = Joint(marker="y ~ time + x", hazard="group", baseline="weibull", competing=True)
    fit = joint.fit(cohort)
    stated = build_stated_model(joint, dict(fit.summary.estimate), cohort.causes)
    actual, expected = stated.marker.cholesky, fit.model.marker.cholesky
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-12)
    arguments = "death", cohort.covariates, np.arange(5), np.full(5, 2.0)
    np.testing.assert_allclose(
        stated.compute_log_hazard(*arguments)[0], fit.model.compute_log_hazard(*arguments)[0]
    )


def test_scaled_change_point_term_gives_same_break_point_and_likelihood():
    cohort = simulate_cohort()
    scaled, unscaled = (
        Joint(marker=f"fev1 ~ time + {term}", baseline="weibull").fit(cohort)
        for term in ("pmax(2*time - 3, 0)", "pmax(time - 1.5, 0)")
    )
    assert scaled.model.break_points == unscaled.model.break_points == (1.5,)
    assert scaled.loglik == pytest.approx(unscaled.loglik, abs=1e-6)
    assert 2 * scaled.estimate[2] == pytest.approx(unscaled.estimate[2], rel=1e-4)


def test_jump_that_is_not_linear_in_time_raises_input_error():
    cohort = simulate_cohort()
    covariates = {**cohort.covariates, "start": np.linspace(0.5, 3, len(cohort))}
    with pytest.raises(InputError, match="start"):
        Joint(marker="fev1 ~ time + I(sin(time) > start - 1)").fit(
            replace(cohort, covariates=covariates)
        )


def test_individual_jump_equals_time_varying_covariate():
    cohort, start = simulate_cohort(), np.linspace(0.5, 6, 500)
    times = np.column_stack([0 * start, start]).ravel()
    path = StepFunction(np.arange(500).repeat(2), times, np.tile([0.0, 1.0], 500))
    cohort = replace(
        cohort, covariates={**cohort.covariates, "start": start}, covariate_paths={"treated": path}
    )
    by_term, by_path = (
        Joint(marker=f"fev1 ~ time + {term}", hazard=term).fit(cohort)
        for term in ("I(time > start)", "treated")
    )
    np.testing.assert_allclose(by_term.estimate, by_path.estimate, rtol=1e-8)


def test_cluster_se_has_closed_form_without_association():
    cohort, site = simulate_cohort(), np.arange(500.0) % 10
    cohort = replace(cohort, covariates={**cohort.covariates, "site": site})
    fit = Joint(baseline="exponential", association=[], hazard="", cluster="site").fit(cohort)
    event_count = cohort.status.sum()
    residuals = np.bincount(
        site.astype(int), cohort.status - cohort.time * event_count / cohort.time.sum()
    )
    expected = np.linalg.norm(residuals) / event_count * (10 / 9) ** 0.5
    assert fit.se[-1] == pytest.approx(expected, rel=2e-3)
    assert fit.upper[-1] - fit.estimate[-1] == pytest.approx(2.262157 * fit.se[-1])


def test_one_marker_in_two_units_is_rejected():
    cohort = simulate_cohort(patients=100)
    fev1, scale = cohort.measurements["fev1"], np.linspace(0.03, 0.04, 100)[cohort.visit_patient]
    cohort = replace(cohort, measurements={"fev1": fev1, "litres": (scale * fev1).round(2)})
    with pytest.raises(FitError, match="two units"):
        Joint(marker=["fev1 ~ time", "litres ~ time"]).fit(cohort)
