"""Predictions with recurrent events, families, variability and serial errors, by brute force."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import simstudy
from simstudy import InputError
from simstudy.cli.predict import execute_command
from simstudy.prediction.estimator import PredictionEstimator
from simstudy.prediction.sampling import compute_weighted_quantiles

NOW, HORIZONS = 2.0, np.array([0.5, 3.0])
TIMES = np.array([0.0, 0.7, 1.5, 2.0])
FEV1 = np.array([66.0, 52.0, 61.0, 49.0])
VISITS = pd.DataFrame({"time": TIMES, "y": FEV1})
LEVEL = {"marker.intercept": 75, "marker.time": -3, "sd.intercept": 12, "sigma": 6}
HAZARD = {"baseline.intercept": -2, "assoc.value": -0.05}
RECURRENT = LEVEL | HAZARD | {"sd.frailty": 0.7, "assoc.frailty": 0.6}
RECURRENT |= {"baseline.recurrent.intercept": 0.2, "assoc.recurrent.value": -0.02}
# Two independent standard normal effects: the level, and a frailty or log sigma.
FIRST, SECOND = np.reshape(np.meshgrid(np.linspace(-6, 6, 241), np.linspace(-6, 6, 61)), (2, -1, 1))


def build_fit(values, marker="y ~ time", centre=70, **options):
    return simstudy.stated_model(values, marker=marker, random="1", centre=centre, **options)


def normalize(log_likelihood):
    return special.softmax(log_likelihood - (FIRST**2 + SECOND**2)[:, 0] / 2)


def integrate_death_hazard(log_hazard_at_zero, slope, start, end):
    return np.exp(log_hazard_at_zero) * (np.exp(slope * end) - np.exp(slope * start)) / slope


def simulate_recurrences(shape, is_gap_time, events, duration):
    """Return the counts by (path, horizon), by inverting cumulative hazards on a fine grid."""
    rng, path_count = np.random.default_rng(1), 400_000
    log_death = -2 - 0.05 * (5 + 12 * FIRST) + 0.42 * SECOND
    log_rate = (0.2 - 0.02 * (5 + 12 * FIRST) + 0.7 * SECOND)[:, 0]
    renewals = np.append(0.0, events["end"])

    def integrate_baseline(renewal, end):
        """Integrate t^(shape - 1) exp(0.06 t), or its version in gap time, by a Taylor series."""
        origin = renewal if is_gap_time else 0.0
        terms = (
            0.06**k
            / special.factorial(k)
            / (shape + k)
            * ((end - origin) ** (shape + k) - (renewal - origin) ** (shape + k))
            for k in range(5)
        )
        return np.exp(0.06 * origin) * sum(terms)

    ends = np.maximum(np.append(events["time"], NOW), renewals)
    log_likelihood = stats.norm.logpdf(FEV1, 75 + 12 * FIRST - 3 * TIMES, 6).sum(axis=1)
    log_likelihood -= integrate_death_hazard(log_death, 0.15, 0, NOW)[:, 0]
    log_likelihood += (
        len(events) * log_rate - np.exp(log_rate) * integrate_baseline(renewals, ends).sum()
    )
    drawn = rng.choice(len(log_rate), path_count, p=normalize(log_likelihood))
    threshold = rng.exponential(size=path_count) * 0.15 / np.exp(log_death[drawn, 0])
    death = np.log(np.exp(0.15 * NOW) + threshold) / 0.15
    counts, paths = np.zeros((path_count, len(HORIZONS))), np.arange(path_count)
    renewal = np.full(path_count, renewals[-1])
    elapsed = integrate_baseline(renewals[-1], ends[-1])
    grid = np.linspace(0, 1, 2000) ** 3 * 8
    cumulative = integrate_baseline(0.0, grid)
    while len(paths):
        target = elapsed + rng.exponential(size=len(paths)) / np.exp(log_rate[drawn[paths]])
        if is_gap_time:
            time = renewal + np.interp(target * np.exp(-0.06 * renewal), cumulative, grid)
        else:
            time = np.interp(target + np.interp(renewal, grid, cumulative), cumulative, grid)
        is_counted = (time < death[paths]) & (time <= NOW + HORIZONS[-1])
        paths, time = paths[is_counted], time[is_counted]
        counts[paths] += time[:, None] <= NOW + HORIZONS
        renewal, elapsed = time + duration, 0.0
    return counts, death


@pytest.mark.parametrize(
    ("time_scale", "shape", "last_event", "duration"),
    [
        ("calendar", 1.2, 1.6, 0.0),
        ("calendar", 0.8, 1.95, 0.2),
        ("gap", 0.7, 2.0, 0.0),
        ("gap", 1.6, 1.6, 0.05),
    ],
)
def test_recurrent_events_match_simulation(time_scale, shape, last_event, duration):
    events = pd.DataFrame({"time": [0.4, last_event]}).eval(f"end = time + {duration}")
    values = RECURRENT | {"baseline.recurrent.log_time": shape - 1}
    fit = build_fit(values, recurrent={"time_scale": time_scale})
    options = {"recurrent_events": events, "horizons": HORIZONS, "draws": 0}
    actual = simstudy.predict_recurrent_events(fit, VISITS, episode_duration=duration, **options)
    risk = simstudy.predict_risk(fit, VISITS, **options)["risk"]
    counts, death = simulate_recurrences(shape, time_scale == "gap", events, duration)
    pairs = [
        (actual["expected_count"], counts),
        (actual["probability"], counts > 0),
        (risk, death[:, None] <= NOW + HORIZONS),
    ]
    for predicted, simulated in pairs:
        standard_error = simulated.std(axis=0) / len(simulated) ** 0.5
        np.testing.assert_array_less(abs(predicted - simulated.mean(axis=0)), 4 * standard_error)


def test_recurrent_limits_are_posterior_quantiles():
    values = RECURRENT | {"baseline.intercept": -30, "assoc.recurrent.value": 0}
    values["baseline.recurrent.log_time"] = 0
    frailty = np.linspace(-6, 6, 4001)
    rate = np.exp(0.2 + 0.7 * frailty)
    cumulative = special.softmax(np.log(rate) - NOW * rate - frailty**2 / 2).cumsum()
    expected = 3 * np.interp([0.025, 0.975], cumulative, rate)
    for time_scale in ("calendar", "gap"):
        row = simstudy.predict_recurrent_events(
            build_fit(values, recurrent={"time_scale": time_scale}),
            VISITS,
            recurrent_events=pd.DataFrame({"time": [1.0]}),
            horizons=3,
            draws=4096,
        ).iloc[0]
        assert [row["count_lower"], row["count_upper"]] == pytest.approx(expected, rel=0.02)
        assert row["probability_lower"] == pytest.approx(-np.expm1(-expected[0]), rel=0.02)


@pytest.mark.parametrize("rate", [0.5, 8])
def test_refractory_gap_and_episode_give_the_erlang_count(rate):
    """After each event, both have no risk for 0.2, and then a constant one."""
    values = LEVEL | {"baseline.intercept": -30, "assoc.value": 0, "assoc.recurrent.value": 0}
    by_gap = build_fit(
        values | {"baseline.recurrent.piece1": -30, "baseline.recurrent.piece2": np.log(rate)},
        recurrent={"time_scale": "gap", "baseline": "piecewise", "knots": [0.2], "frailty": False},
    )
    by_episode = build_fit(
        values | {"baseline.recurrent.intercept": np.log(rate)},
        recurrent={"baseline": "exponential", "frailty": False},
    )
    horizons, order = np.array([0, 0.05, 0.5, 3]), np.arange(1, 20)[:, None]
    expected = stats.gamma.cdf(rate * (horizons + 0.1 - 0.2 * order), order).sum(axis=0)
    for fit, duration in ((by_gap, 0), (by_episode, 0.2)):
        events = pd.DataFrame({"time": [1.9], "end": [1.9 + duration]})
        actual = simstudy.predict_recurrent_events(
            fit, VISITS, recurrent_events=events, horizons=horizons, episode_duration=duration
        )
        np.testing.assert_allclose(actual["expected_count"], expected, rtol=5e-3, atol=1e-9)


def test_recurrent_history_is_required_and_sets_the_landmark():
    fit = build_fit(RECURRENT | {"baseline.recurrent.log_time": 0}, recurrent=True)
    with pytest.raises(InputError, match="or 'none' if there have been none"):
        simstudy.predict_risk(fit, VISITS)
    events = pd.DataFrame({"time": [2.5], "end": [2.6]})
    assert set(simstudy.predict_risk(fit, VISITS, recurrent_events=events)["now"]) == {2.5}
    pd.testing.assert_frame_equal(
        simstudy.predict_risk(fit, VISITS, recurrent_events=events, now=2),
        simstudy.predict_risk(fit, VISITS, recurrent_events="none"),
    )
    with pytest.raises(InputError, match="episode_duration"):
        simstudy.predict_recurrent_events(fit, VISITS, recurrent_events=events)
    with pytest.raises(InputError, match="does not model recurrent events"):
        simstudy.predict_risk(build_fit(LEVEL | HAZARD), VISITS, recurrent_events=events)


def test_saved_fit_keeps_the_episode_duration_for_the_command(tmp_path):
    recurrent = {"rate": 1, "duration": 0.1}
    cohort = simstudy.simulate(patients=80, recurrent=recurrent)
    fit = simstudy.fit(cohort, baseline="exponential", random="1")
    simstudy.save_fit(fit, tmp_path / "fit.json")
    visits = VISITS.rename(columns={"y": "fev1"}).assign(age_c=0, severe=1)
    visits.to_csv(tmp_path / "visits.csv", index=False)
    paths = tmp_path / "fit.json", tmp_path / "visits.csv"
    execute_command(*paths, recurrent_events=Path("none"), draws=0, out=tmp_path / "out.csv")
    expected = simstudy.predict_recurrent_events(
        fit, visits, recurrent_events="none", episode_duration=0.1, draws=0
    )
    actual = pd.read_csv(tmp_path / "out.csv")["recurrent_expected_count"]
    np.testing.assert_allclose(actual, expected["expected_count"], rtol=1e-9)


def test_outlier_within_heavy_tails_is_accepted():
    fit = build_fit(LEVEL | HAZARD | {"errors.df": 3}, family="student_t")
    risks = [
        simstudy.predict_risk(fit, VISITS.assign(y=[66, outlier, 61, 59]), draws=0)["risk"]
        for outlier in (316, np.nan)
    ]
    np.testing.assert_allclose(*risks, rtol=0.1)
    with pytest.raises(InputError, match="'y' is 6600"):
        simstudy.predict_risk(fit, VISITS.assign(y=100 * FEV1))


def assert_matches_mixture(fit, visits, weights, latent_mean, measurement, risks):
    """Compare the prediction at the first horizon with a mixture over the grid."""
    options = {"horizons": HORIZONS[0], "now": NOW}
    risk = simstudy.predict_risk(fit, visits, draws=4096, **options).iloc[0]
    assert risk["risk"] == pytest.approx(weights @ risks, abs=2e-4)
    row = simstudy.predict_marker(fit, visits, draws=0, **options).iloc[0]
    for values, lower, upper in (
        (risks, risk["lower"], risk["upper"]),
        (latent_mean, row["latent_lower"], row["latent_upper"]),
    ):
        order = values.argsort()
        midpoints = weights[order].cumsum() - weights[order] / 2
        expected = np.interp([0.025, 0.975], midpoints, values[order])
        # The grid's spacing is up to 4% of the interval's width.
        assert [lower, upper] == pytest.approx(expected, abs=0.04 * np.ptp(expected))
    assert row["mean"] == pytest.approx(weights @ measurement.mean(), rel=2e-3)
    for name, probability in (("lower", 0.025), ("upper", 0.975)):
        if isinstance(measurement.dist, stats.rv_discrete):
            below, through = (weights @ measurement.cdf(row[name] + x) for x in (-1, 0))
            assert below - 2e-3 < probability < through + 2e-3
        else:
            assert weights @ measurement.cdf(row[name]) == pytest.approx(probability, abs=2e-3)


@pytest.mark.parametrize(
    ("family", "observed", "build_distribution"),
    [
        ("binomial", [0, 1, 1, 1], lambda x: stats.bernoulli(special.expit(x))),
        ("poisson", [0, 4, 3, 9], lambda x: stats.poisson(np.exp(x))),
        ("negative_binomial", [0, 4, 3, 9], lambda x: stats.nbinom(2, 2 / (2 + np.exp(x)))),
    ],
)
def test_discrete_marker_matches_brute_force(family, observed, build_distribution):
    values = {"marker.intercept": 0.3, "marker.time": 0.2, "sd.intercept": 0.8}
    values |= {"baseline.intercept": -2, "assoc.value": 0.5}
    values |= {"errors.size": 2} if family == "negative_binomial" else {}
    fit = build_fit(values, "y ~ time + offset(log(exposure))", 0, family=family)
    visits = pd.DataFrame({"time": TIMES, "y": observed, "exposure": [1, 2, 0.5, 3]})
    level = 0.3 + 0.8 * FIRST
    predictors = level + 0.2 * TIMES + np.log(visits["exposure"].to_numpy())
    log_hazard = -2 + 0.5 * level[:, 0]
    log_likelihood = build_distribution(predictors).logpmf(observed).sum(axis=1)
    weights = normalize(log_likelihood - integrate_death_hazard(log_hazard, 0.1, 0, NOW))
    future = build_distribution(level[:, 0] + 0.2 * 2.5)
    risks = -np.expm1(-integrate_death_hazard(log_hazard, 0.1, NOW, 2.5))
    assert_matches_mixture(fit, visits, weights, future.mean(), future, risks)
    with pytest.raises(InputError, match="'y'"):
        simstudy.predict_risk(fit, visits.assign(y=[0, 1, 0.5, 1]))


@pytest.mark.parametrize(
    "parts", ["student_t", "censored", "variability", "serial", "serial variability"]
)
def test_continuous_marker_matches_brute_force(parts):
    values, options, visits = LEVEL | HAZARD, {}, VISITS
    level, log_sigma, serial = 75 + 12 * FIRST[:, 0], 0 * SECOND[:, 0], 0.0
    if "variability" in parts:
        values |= {"sd.log_sigma": 0.5, "corr.intercept.log_sigma": -0.6, "assoc.log_sigma": 0.8}
        options["variability"] = True
        log_sigma = 0.5 * (0.8 * SECOND - 0.6 * FIRST)[:, 0]
    if "serial" in parts:
        serial = 0.8
        values |= {"errors.serial": serial, "errors.range": 1.5}
        options["serial"] = "exponential"
    sigma = 6 * np.exp(log_sigma)
    residuals = FEV1 - (level[:, None] - 3 * TIMES)
    latent = level - 3 * 2.5
    times = np.append(TIMES, 2.5)
    correlation = serial * np.exp(-abs(times[:, None] - times) / 1.5) + (1 - serial) * np.eye(5)
    precision = np.linalg.inv(correlation[:4, :4])
    gain = precision @ correlation[4, :4]
    log_likelihood = -np.vecdot(residuals @ precision, residuals) / sigma**2 / 2 - 4 * log_sigma
    future = stats.norm(latent + residuals @ gain, sigma * np.sqrt(1 - gain @ correlation[4, :4]))
    if parts == "student_t":
        values |= {"errors.df": 3}
        options["family"] = "student_t"
        log_likelihood = stats.t.logpdf(residuals / 6, 3).sum(axis=1)
        future = stats.t(3, latent, 6)
    if parts == "censored":
        visits = VISITS.assign(y=[">66", "<52", "<61", "<49"])
        log_likelihood = stats.norm.logcdf(residuals * [-1, 1, 1, 1] / 6).sum(axis=1)
    log_hazard = -2 - 0.05 * (level - 70) + 0.8 * log_sigma
    weights = normalize(log_likelihood - integrate_death_hazard(log_hazard, 0.15, 0, NOW))
    risks = -np.expm1(-integrate_death_hazard(log_hazard, 0.15, NOW, 2.5))
    assert_matches_mixture(build_fit(values, **options), visits, weights, latent, future, risks)


def test_mixed_forecast_uses_serial_errors_between_and_after_visits():
    values = LEVEL | HAZARD | {"errors.serial": 0.8, "errors.range": 1.5}
    marker = build_fit(values, serial="exponential").model.marker
    actual = simstudy.predict_mixed(marker, VISITS, times=[1, 2.5])
    times = np.append(TIMES, [1, 2.5])
    covariance = 144 + 36 * (0.8 * np.exp(-abs(times[:, None] - times) / 1.5) + 0.2 * np.eye(6))
    gain = np.linalg.solve(covariance[:4, :4], covariance[:4, 4:]).T
    mean = 75 - 3 * times[4:] + gain @ (FEV1 - 75 + 3 * TIMES)
    sd = np.sqrt((covariance[4:, 4:] - gain @ covariance[:4, 4:]).diagonal())
    np.testing.assert_allclose(actual["mean"], mean, rtol=1e-9)
    np.testing.assert_allclose(actual["upper"], stats.norm.ppf(0.975, mean, sd), rtol=1e-7)


def test_saved_posterior_draws_replace_normal_draws(tmp_path):
    fit = build_fit(LEVEL | HAZARD | {"sd.intercept": 0, "assoc.value": 0})
    draws = np.tile(fit.model.theta, (10, 1))
    draws[:, fit.parameters.index("baseline.intercept")] = [-3, *[-2] * 8, -1.5]
    simstudy.save_fit(replace(fit, model=replace(fit.model, posterior_draws=draws)), tmp_path / "f")
    row = simstudy.predict_risk(tmp_path / "f", VISITS, horizons=1).iloc[0]
    assert [row["lower"], row["upper"]] == pytest.approx(-np.expm1(-np.exp([-3, -1.5])))


def test_equal_weights_give_hazen_quantiles():
    values = np.random.default_rng(0).normal(size=(3, 2, 50))
    probabilities = np.array([0.001, 0.025, 0.5, 0.975, 0.999])
    actual = compute_weighted_quantiles(values, np.full((3, 50), 0.02), probabilities)
    expected = np.quantile(values, probabilities, axis=-1, method="hazen")
    np.testing.assert_allclose(actual, np.moveaxis(expected, 0, -1))


def test_prediction_estimator_gains_from_the_recurrent_history():
    scenario = {"recurrent.rate": 1.5, "sd.frailty": 1, "assoc.frailty": 1, "sd.time": False}
    cohort = simstudy.simulate(patients=300, **scenario)
    errors = []
    for recurrent in (True, False):
        estimator = PredictionEstimator.parse(
            {"baseline": "exponential", "recurrent": recurrent, "patients": 300, "horizons": [2]}
        )
        scores = estimator.fit(cohort, np.random.default_rng(1))
        errors.append(scores.estimate[scores.parameters.index("risk_error.2y")])
    assert errors[0] < 0.8 * errors[1]
