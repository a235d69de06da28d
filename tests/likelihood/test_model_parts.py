"""Recurrent events, families, variability and serial errors against their definitions."""

from dataclasses import replace
from functools import cache
from itertools import combinations, product

import numpy as np
import pytest
from finite_differences import assert_derivatives_match
from joint_by_definition import build_arbitrary_cohort
from scipy import special, stats

from simstudy.core.cohort import Recurrences
from simstudy.estimators.joint import Joint
from simstudy.estimators.joint.specification import build_joint_data
from simstudy.likelihood.data import JointData
from simstudy.likelihood.joint import JointLikelihood
from simstudy.likelihood.rules import RULES
from simstudy.likelihood.sufficient_statistics import SufficientStatistics

COUNT = {"marker": "count ~ time + offset(log(exposure))"}
VARIANTS = {
    "binomial": {"marker": "positive ~ time", "family": "binomial", "random": "time"},
    "poisson": COUNT | {"family": "poisson"},
    "negative binomial": COUNT | {"family": "negative_binomial", "random": "time"},
    "student t": {"family": "student_t"},
    "censored": {"censored": True, "random": "time"},
    "variability": {"variability": True},
    "variability, student t": {"variability": True, "family": "student_t"},
    "variability, censored": {"variability": True, "censored": True},
    "serial": {"serial": "exponential", "random": "time"},
    "serial, variability": {"serial": "exponential", "variability": True},
    "recurrent": {"recurrent": True},
    "no frailty": {"recurrent": {"frailty": False}, "duration": 0.2, "random": "time"},
    "episodes, delayed": {"recurrent": True, "duration": 0.2, "delayed": True, "competing": True},
    "gap time": {"recurrent": {"time_scale": "gap"}, "duration": 0.2, "delayed": True},
    "gap time, gompertz": {"recurrent": {"time_scale": "gap", "baseline": "gompertz"}},
    "gap time, piecewise": {
        "recurrent": {"time_scale": "gap", "baseline": "piecewise", "knots": [0.5]},
        "duration": 0.1,
    },
    "normal and binomial": {
        "marker": ["y ~ time", "positive ~ time"],
        "family": {"positive": "binomial"},
        "serial": "exponential",
        "delayed": True,
    },
    "serial, variability, recurrent": {
        "serial": "exponential",
        "variability": True,
        "recurrent": True,
    },
}


def build_cohort(delayed, censored, duration):
    cohort, rng = build_arbitrary_cohort(4, 10, delayed), np.random.default_rng(4)
    y = cohort.measurements["y"]
    measurements = {
        "y": y.clip(0.0, 1.5) if censored else y,
        "positive": 1.0 * (y > 0.5),
        "count": rng.poisson(np.exp(y / 2)).astype(float),
        "exposure": rng.uniform(0.5, 2, len(y)),
    }
    events = []
    for patient, (time, end) in enumerate(zip(cohort.entry_times, cohort.time, strict=True)):
        while (time := time + rng.exponential(0.8)) < end:
            events.append((patient, time, time := time + duration * (len(events) % 3 > 0)))
    patient_index, time, end = map(np.array, zip(*events, strict=True))
    return replace(
        cohort,
        measurements=measurements,
        censoring={"y": (y > 1.5).astype(np.int8) - (y < 0)} if censored else {},
        recurrences=Recurrences(patient_index, time, end),
    )


@cache
def build_case(name):
    """Return the data, an arbitrary theta, and the options."""
    options = {"marker": "y ~ time", "hazard": "x", "baseline": "weibull", "random": "1"}
    options |= {"recurrent": False} | VARIANTS[name]
    design = (options.pop(key, 0) for key in ("delayed", "censored", "duration"))
    cohort = build_cohort(*design)
    data = build_joint_data(Joint(**options), cohort)
    specification, markers = data.specification, data.specification.markers
    theta = np.random.default_rng(5).uniform(-0.25, 0.25, len(specification.keys))
    rows, columns = markers.random_effects.entry_indices
    theta[markers.cholesky_slice] += rows == columns
    theta[markers.cholesky_slice] *= 0.7 * 0.45**rows
    theta[markers.sigma_slice.stop : markers.cholesky_slice.start] += 0.9
    theta[specification.frailty_indices] += 0.5
    theta[
        specification.names.index("baseline.intercept") if not options.get("competing") else []
    ] -= 1
    return data, theta, options


def compute_measurement_density(cohort, rows, marker, family, values, latent, log_sigma):
    """Return the log density of a patient's measurements. `latent` is (visits, points)."""
    y, time = cohort.measurements[marker][rows, None], cohort.visit_time[rows]
    if family == "binomial":
        return stats.bernoulli.logpmf(y, special.expit(latent)).sum(axis=0)
    if marker == "count":
        mean = np.exp(latent) * cohort.measurements["exposure"][rows, None]
        if family == "poisson":
            return stats.poisson.logpmf(y, mean).sum(axis=0)
        size = values("errors", "size")
        return stats.nbinom.logpmf(y, size, size / (size + mean)).sum(axis=0)
    sigma = values("sigma") * np.exp(log_sigma)
    if family == "student_t":
        return stats.t.logpdf(y, values("errors", "df"), latent, sigma).sum(axis=0)
    if serial := values("errors", "serial"):
        correlation = np.exp(-np.abs(time - time[:, None]) / values("errors", "range"))
        errors = stats.multivariate_normal(
            None, serial * correlation + (1 - serial) * np.eye(len(y))
        )
        return errors.logpdf(((y - latent) / sigma).T) - len(y) * np.log(sigma)
    signs = cohort.censoring["y"][rows, None] if cohort.censoring else 0
    tails = stats.norm.logcdf(signs * (latent - y) / sigma)
    return np.where(signs != 0, tails, stats.norm.logpdf(y, latent, sigma)).sum(axis=0)


def compute_log_likelihood(cohort, reported, options):
    """Integrate over the prior of the random effects by the trapezoid rule."""
    names = [name[3:] for name in reported if name.startswith("sd.")]
    correlation = np.eye(len(names))
    for (i, first), (j, second) in combinations(enumerate(names), 2):
        correlation[i, j] = correlation[j, i] = reported.get(f"corr.{first}.{second}", 0)
    axis = np.linspace(-6.5, 6.5, {1: 201, 2: 71, 3: 29}[len(names)])
    grid = np.array(list(product(axis, repeat=len(names)))).T
    grid = grid[:, np.linalg.norm(grid, axis=0) < 6.6]
    log_weights = (stats.norm.logpdf(grid) + np.log(axis[1] - axis[0])).sum(axis=0)
    standard = zip(names, np.linalg.cholesky(correlation) @ grid, strict=True)
    u = {name: reported[f"sd.{name}"] * effect for name, effect in standard}
    markers = [formula.split()[0] for formula in np.atleast_1d(options["marker"])]
    labels = {marker: marker if len(markers) > 1 else "" for marker in markers}
    form = options["recurrent"] if isinstance(options["recurrent"], dict) else {}
    nodes, weights = np.polynomial.legendre.leggauss(14)
    nodes = (nodes[:, None] + 1) / 2

    def get_value(*parts):
        return reported.get(".".join(filter(None, parts)), 0.0)

    def get_effect(*parts):
        return u.get(".".join(filter(None, parts)), 0.0)

    def compute_latent(label, t):
        level = get_value("marker", label, "intercept") + get_effect(label, "intercept")
        return level + (get_value("marker", label, "time") + get_effect(label, "time")) * t

    def compute_log_hazard(patient, process, t, origin=0.0):
        s = t - origin
        total = (
            get_value("baseline", process, "intercept") + get_value("baseline", process, "time") * s
        )
        total += get_value("baseline", process, "log_time") * np.log(s)
        total += np.where(s > 0.5, *(get_value("baseline", process, f"piece{k}") for k in (2, 1)))
        total += get_value("hazard", process, "x") * cohort.covariates["x"][patient]
        for label in labels.values():
            total = total + get_value("assoc", process, label, "value") * compute_latent(label, t)
        total += get_value("assoc", process, "log_sigma") * get_effect("log_sigma")
        loading = 1 if process == "recurrent" else get_value("assoc", process, "frailty")
        return total + loading * get_effect("frailty")

    def integrate_hazard(patient, process, start, end, origin=0.0):
        total, middle = 0.0, np.clip(origin + 0.5, start, max(start, end))
        for low, high in ((start, middle), (middle, end)):
            if high > low:
                hazard = np.exp(
                    compute_log_hazard(patient, process, low + (high - low) * nodes**4, origin)
                )
                total += (high - low) * 2 * nodes[:, 0] ** 3 * weights @ hazard
        return total

    causes, total = cohort.causes if options.get("competing") else [""], 0.0
    for patient, (entry, end) in enumerate(zip(cohort.entry_times, cohort.time, strict=True)):
        log_density = log_weights - sum(integrate_hazard(patient, x, 0, end) for x in causes)
        if status := cohort.status[patient]:
            log_density += compute_log_hazard(patient, causes[min(status, len(causes)) - 1], end)
        rows = cohort.visit_patient == patient
        for marker, label in labels.items() if rows.any() else ():
            family = options.get("family")
            log_density += compute_measurement_density(
                cohort,
                rows,
                marker,
                family.get(marker) if isinstance(family, dict) else family,
                lambda block, name="", label=label: get_value(block, label, name),
                compute_latent(label, cohort.visit_time[rows, None]),
                get_effect("log_sigma"),
            )
        if options["recurrent"]:
            events, start = cohort.recurrences, entry
            is_own, is_gap_time = events.patient_index == patient, form.get("time_scale") == "gap"
            for time, episode_end in zip(events.time[is_own], events.end[is_own], strict=True):
                log_density += compute_log_hazard(patient, "recurrent", time, start * is_gap_time)
                log_density -= integrate_hazard(
                    patient, "recurrent", start, time, start * is_gap_time
                )
                start = episode_end
            log_density -= integrate_hazard(patient, "recurrent", start, end, start * is_gap_time)
        entry_hazard = sum(integrate_hazard(patient, cause, 0, entry) for cause in causes)
        total += special.logsumexp(log_density) - special.logsumexp(log_weights - entry_hazard)
    return total


@pytest.mark.parametrize("name", VARIANTS)
def test_evaluate_matches_brute_force_integral(name):
    data, theta, options = build_case(name)
    values, _ = data.specification.to_reported(theta)
    reported = dict(zip(data.specification.names, values, strict=True))
    expected = compute_log_likelihood(data.cohort, reported, options)
    actual = JointLikelihood(data, RULES[5], theta).evaluate(theta).value
    assert actual == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("name", VARIANTS)
def test_derivatives_match_finite_differences(name):
    data, theta, _ = build_case(name)
    assert_derivatives_match(JointLikelihood(data, RULES[4], theta), theta)


@pytest.mark.parametrize("name", VARIANTS)
def test_compute_scores_matches_gradient_of_each_patient(name):
    data, theta, _ = build_case(name)
    scores = JointLikelihood(data, RULES[3], theta).compute_scores(theta)
    for patient in (3, 9):
        cohort = data.cohort.select_patients(np.array([patient]))
        models = data.specification.markers.build_marginal_models(theta)
        statistics = tuple(SufficientStatistics.from_model(model, cohort) for model in models)
        own = JointData(data.specification, cohort, statistics)
        expected = JointLikelihood(own, RULES[3], theta).evaluate(theta).gradient
        np.testing.assert_allclose(scores[patient], expected, atol=1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_to_reported_matches_its_inverse_and_finite_differences(name):
    data, theta, _ = build_case(name)
    to_reported = data.specification.to_reported
    values, jacobian = to_reported(theta)
    np.testing.assert_allclose(to_reported(data.specification.from_reported(values))[0], values)
    steps = 1e-6 * np.eye(len(theta))
    expected = [(to_reported(theta + x)[0] - to_reported(theta - x)[0]) / 2e-6 for x in steps]
    np.testing.assert_allclose(jacobian.T, expected, atol=1e-7)
