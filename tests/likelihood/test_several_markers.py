"""Several markers and time-varying covariates, against a full-dimensional integral.

The definition below shares no code with the package, and makes no use of low rank.
"""

from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise, product

import numpy as np
import pytest
from finite_differences import assert_derivatives_match
from joint_by_definition import build_arbitrary_cohort
from scipy.special import logsumexp

from simstudy.core.step_function import StepFunction
from simstudy.estimators.joint import Joint
from simstudy.estimators.joint.specification import build_joint_data
from simstudy.estimators.reporting import build_fit
from simstudy.likelihood.joint import JointLikelihood
from simstudy.likelihood.rules import RULES

CENTRES, LAG = {"a": 0.7, "b": -0.4}, 0.6
BASE_OPTIONS = {
    "marker": ["a ~ time + dose", "b ~ time + x"],
    "hazard": "x",
    "baseline": "weibull",
    "centre": CENTRES,
}
VARIANTS = {
    "two markers": {},
    "independent blocks": {"correlated": False},
    "one hazard dimension": {"association": "slope"},
    "by marker": {"association": {"a": "value*group", "b": "shared"}, "random": {"b": "1"}},
    "covariate in the hazard": {"hazard": "dose + group + group:time"},
    "individual jump": {"marker": ["a ~ time + I(time > start)", "b ~ time"], "hazard": "dose"},
    "area and lag": {"association": {"a": "area, lagged"}, "lag": LAG},
    "random effect of a covariate": {"random": {"a": "dose", "b": "time"}},
    "competing causes": {"competing": True},
    "delayed entry": {"delayed": True, "hazard": "dose"},
    "observed dropout": {"dropout": {"association": "observed, value"}},
    "many changes in one patient": {"change_count": 30, "hazard": "dose"},
}


def build_cohort(delayed, change_count):
    cohort, rng = build_arbitrary_cohort(5, 9, delayed), np.random.default_rng(5)
    a, b = cohort.measurements["y"].copy(), rng.normal(size=len(cohort.visit_time))
    a[1::5], b[(cohort.visit_patient == 3) | (np.arange(len(b)) % 5 == 2)] = np.nan, np.nan
    counts = np.append(np.arange(len(cohort) - 1) % 3, change_count) + 1
    patient_index = np.repeat(np.arange(len(cohort)), counts)
    time = np.concatenate([[0, *np.sort(rng.uniform(0, 4, count - 1))] for count in counts])
    time[2] = cohort.time[1]  # a change at the instant of an event
    return replace(
        cohort,
        measurements={"a": a, "b": b},
        covariates={**cohort.covariates, "start": rng.uniform(0, 4, len(cohort))},
        covariate_paths={"dose": StepFunction(patient_index, time, rng.normal(size=len(time)))},
    )


@cache
def build_likelihood(name):
    options = BASE_OPTIONS | VARIANTS[name]
    cohort = build_cohort(options.pop("delayed", False), options.pop("change_count", 2))
    data = build_joint_data(Joint(**options), cohort)
    markers, keys = data.specification.markers, data.specification.keys
    theta = np.random.default_rng(1).uniform(-0.25, 0.25, len(keys))
    theta[markers.cholesky_slice] += 0.5 * np.equal(*markers.random_effects.entry_indices)
    theta -= [1.5 * (key.block == "baseline" and key.term == "intercept") for key in keys]
    theta *= [0.3 if key.term == "area" else 1 for key in keys]
    fit = build_fit(markers, theta, np.eye(len(theta)), keys=keys)
    values = dict(zip(fit.parameters, fit.estimate, strict=True))
    return JointLikelihood(data, RULES[3], theta), theta, cohort, values


class Patient:
    """Linear functions of x = (1, u), as arrays with x on the last axis."""

    def __init__(self, cohort, index, values):
        self.values, self.effects = values, [n[3:] for n in values if n.startswith("sd.")]
        self.covariates = {name: column[index] for name, column in cohort.covariates.items()}
        path, rows = cohort.covariate_paths["dose"], cohort.visit_patient == index
        self.changes = path.time[path.patient_index == index]
        self.doses = path.values[path.patient_index == index]
        self.visits = {}
        for marker, column in cohort.measurements.items():
            is_measured = rows & ~np.isnan(column)
            self.visits[marker] = cohort.visit_time[is_measured], column[is_measured]
        points = [*self.changes, self.covariates["start"]]
        self.break_points = {*points, *np.add(points, LAG), *cohort.visit_time[rows]}

    def select_values(self, prefix):
        pairs = (
            (n.removeprefix(prefix), v) for n, v in self.values.items() if n.startswith(prefix)
        )
        return list(pairs)

    def evaluate_column(self, name, t):
        dose = self.doses[np.maximum(np.searchsorted(self.changes, t) - 1, 0)]
        columns = {"intercept": 1, "time": t, "log_time": np.log(np.abs(t) + 1e-300), "dose": dose}
        columns |= {"I(time > start)": t > self.covariates["start"], **self.covariates}
        return np.ones_like(t) * np.prod([columns[x] * np.ones_like(t) for x in name.split(":")], 0)

    def evaluate_marker(self, marker, t):
        result = np.zeros((len(t), 1 + len(self.effects)))
        for name, value in self.select_values(f"marker.{marker}."):
            result[:, 0] += value * self.evaluate_column(name, t)
        for index, effect in enumerate(self.effects, 1):
            if effect.startswith(f"{marker}."):
                result[:, index] = self.evaluate_column(effect[2:], t)
        return result

    def evaluate_association(self, marker, structure, t):
        unit = np.eye(1 + len(self.effects))
        if structure.startswith("shared_"):
            return unit[1 + self.effects.index(f"{marker}.{structure[7:]}")]
        if structure == "observed":
            times, values = self.visits[marker]
            return np.outer(
                np.append(0, values - CENTRES[marker])[np.searchsorted(times, t)], unit[0]
            )
        if structure == "slope":
            return (self.evaluate_marker(marker, t) - self.evaluate_marker(marker, t - 1e-7)) / 1e-7
        if structure == "area":
            rules = (self.build_time_rule(0, end) for end in t)
            return np.array([w @ self.evaluate_association(marker, "value", s) for s, w in rules])
        t = np.maximum(t - LAG, 0) if structure == "lagged" else t
        return self.evaluate_marker(marker, t) - CENTRES[marker] * unit[0]

    def evaluate_log_hazard(self, infix, t):
        result = np.zeros((len(t), 1 + len(self.effects)))
        for name, value in self.select_values(f"baseline.{infix}") + self.select_values(
            f"hazard.{infix}"
        ):
            if "." not in name:
                result[:, 0] += value * self.evaluate_column(name, t)
        for marker in self.visits:
            for name, value in self.select_values(f"assoc.{infix}{marker}."):
                structure, _, modifier = name.partition(":")
                association = self.evaluate_association(marker, structure, t)
                result += value * self.covariates.get(modifier, 1) * association
        return result

    def build_time_rule(self, start, end):
        nodes, weights = np.polynomial.legendre.leggauss(10)
        edges = sorted({start, end, *(x for x in self.break_points if start < x < end)})
        low, high = np.transpose(list(pairwise(np.power(edges, 1 / 4))))[..., None]
        roots = low + (high - low) * (nodes + 1) / 2
        return (roots**4).ravel(), (2 * (high - low) * weights * roots**3).ravel()

    def compute_log_process(self, infix, start, end, has_event, x):
        times, weights = self.build_time_rule(start, end)
        at_end = self.evaluate_log_hazard(infix, np.array([end]))[0] @ x
        return has_event * at_end - weights @ np.exp(self.evaluate_log_hazard(infix, times) @ x)


def compute_log_likelihood(cohort, values):
    effects = [name[3:] for name in values if name.startswith("sd.")]
    sd, correlation = np.array([values[f"sd.{name}"] for name in effects]), np.eye(len(effects))
    for (i, first), (j, second) in combinations(enumerate(effects), 2):
        correlation[i, j] = correlation[j, i] = values.get(f"corr.{first}.{second}", 0)
    prior_precision = np.linalg.inv(correlation * np.outer(sd, sd))
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    z = np.array(list(product(nodes, repeat=len(effects)))).T
    log_weights = np.log(list(product(weights / weights.sum(), repeat=len(effects)))).sum(axis=1)
    causes = [f"{x}." for x in cohort.causes] if "baseline.death.intercept" in values else [""]

    def transform_nodes(mean, precision):
        u = mean[:, None] + np.linalg.cholesky(np.linalg.inv(precision)) @ z
        return np.vstack([np.ones(z.shape[1]), u])

    total = 0.0
    for index in range(len(cohort)):
        patient, entry = Patient(cohort, index, values), cohort.entry_times[index]
        rows = np.vstack([patient.evaluate_marker(m, t) for m, (t, _) in patient.visits.items()])
        residuals = np.concatenate([y for _, y in patient.visits.values()]) - rows[:, 0]
        variances = np.array(
            [values[f"sigma.{m}"] ** 2 for m, (t, _) in patient.visits.items() for _ in t]
        )
        design = rows[:, 1:]
        covariance = design @ np.linalg.solve(prior_precision, design.T) + np.diag(variances)
        total -= (
            residuals @ np.linalg.solve(covariance, residuals)
            + np.linalg.slogdet(2 * np.pi * covariance)[1]
        ) / 2
        precision = prior_precision + design.T / variances @ design
        x = transform_nodes(
            np.linalg.solve(precision, design.T @ (residuals / variances)), precision
        )
        log_density, status = log_weights.copy(), min(cohort.status[index], len(causes))
        for code, infix in enumerate(causes, 1):
            log_density += patient.compute_log_process(
                infix, 0, cohort.time[index], status == code, x
            )
        if "baseline.dropout.intercept" in values:
            end, has_event = cohort.dropout_time[index], cohort.dropout[index]
            log_density += patient.compute_log_process("dropout.", entry, end, has_event, x)
        total += logsumexp(log_density)
        if entry:
            x = transform_nodes(0 * sd, prior_precision)
            total -= logsumexp(log_weights + patient.compute_log_process("", 0, entry, False, x))
    return total


@pytest.mark.parametrize("name", VARIANTS)
def test_evaluate_matches_full_dimensional_integral(name):
    likelihood, theta, cohort, values = build_likelihood(name)
    expected = compute_log_likelihood(cohort, values)
    assert likelihood.evaluate(theta).value == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("name", VARIANTS)
def test_derivatives_match_finite_differences(name):
    likelihood, theta, *_ = build_likelihood(name)
    assert_derivatives_match(likelihood, theta)


def test_scores_of_grouped_patients_are_their_own_gradients():
    likelihood, theta, cohort, values = build_likelihood("many changes in one patient")
    assert len(likelihood.data.groups) > 1
    scores = likelihood.compute_scores(theta)
    np.testing.assert_allclose(scores.sum(axis=0), likelihood.evaluate(theta).gradient, atol=1e-9)
    for index, name in product((3, 8), ("hazard.dose", "marker.a.dose", "marker.b.time")):
        patient = cohort.select_patients(np.array([index]))
        upper, lower = (
            compute_log_likelihood(patient, values | {name: values[name] + x})
            for x in (1e-5, -1e-5)
        )
        actual = scores[index, list(values).index(name)]
        assert actual == pytest.approx((upper - lower) / 2e-5, abs=1e-5)
