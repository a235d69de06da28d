"""The false-positive rate of the diagnostic checks, the guards and the boundary tests."""

import numpy as np
import pytest
from scipy import stats
from variants import PART_VARIANTS

import simstudy
from simstudy.analysis.diagnostics.checks import check_events, check_residuals
from simstudy.simulation.cf import CysticFibrosis

COHORT_COUNT = 100
SCENARIOS = {
    "reference": {},
    "sparse and noisy": {"sigma": 12, "visits": {"gap": 1}},
    "delayed entry": {"entry": {"distribution": "uniform", "low": 0, "high": 3}},
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_checks_have_low_false_positive_rate(name):
    generator, flags = CysticFibrosis.parse(SCENARIOS[name]), []
    for replicate in range(COHORT_COUNT):
        fit = simstudy.fit(generator.simulate(np.random.default_rng([7, replicate])))
        flags.append(simstudy.diagnose(fit).checks.query("result != 'ok'")["check"].tolist())
    print(f"{name}: {sum(map(bool, flags))} of {COHORT_COUNT} flagged:", list(filter(None, flags)))
    assert sum(map(bool, flags)) <= 0.05 * COHORT_COUNT


def iterate_cohorts(scenario, count):
    study = simstudy.load_study({"scenario": scenario, "estimators": {"joint": {}}})
    for replicate in range(count):
        yield study.scenarios[0].generator.simulate(np.random.default_rng([7, replicate]))


@pytest.mark.parametrize("name", PART_VARIANTS)
def test_simulated_tables_pass_validation(name):
    for cohort in iterate_cohorts(PART_VARIANTS[name][0], 200):
        tables = cohort.visits, cohort.patients
        read = simstudy.read_cohort(
            *tables, model=cohort.model, recurrent_events=cohort.recurrent_events
        )
        assert len(read.recurrences or ()) == len(cohort.recurrences or ())


@pytest.mark.parametrize("name", PART_VARIANTS)
def test_residual_checks_of_each_part_have_low_false_positive_rate(name):
    scenario, options = PART_VARIANTS[name]
    flags = []
    for cohort in iterate_cohorts(scenario, COHORT_COUNT):
        fit = simstudy.fit(cohort, baseline="weibull", **options)
        diagnostics = simstudy.diagnose(fit)
        tables = [rows for _, rows in diagnostics.marker_residuals.groupby("marker", sort=False)]
        findings = [
            *check_residuals(fit.model.markers, tables),
            check_events(diagnostics.event_counts),
        ]
        flags.append([finding.check for finding in findings if finding.is_flagged])
    print(f"{name}: {sum(map(bool, flags))} of {COHORT_COUNT} flagged:", list(filter(None, flags)))
    assert sum(map(bool, flags)) <= 0.05 * COHORT_COUNT


NO_FRAILTY = PART_VARIANTS["recurrent, calendar time"][0] | {"sd.frailty": 0, "assoc.frailty": 0}
BOUNDARY_TESTS = {
    "serial": ({}, {}, {"serial": "exponential"}),
    "Student-t": ({}, {}, {"family": "student_t"}),
    "negative binomial": (
        PART_VARIANTS["Poisson with offset"][0],
        {},
        {"family": "negative_binomial"},
    ),
    "variability": ({}, {}, {"variability": True}),
    "frailty": (NO_FRAILTY, {"recurrent": {"frailty": False}}, {"recurrent": True}),
}


@pytest.mark.parametrize("name", BOUNDARY_TESTS)
def test_boundary_test_keeps_its_level(name):
    scenario, *model_options = BOUNDARY_TESTS[name]
    p_values, failure_count = [], 0
    for cohort in iterate_cohorts(scenario | {"patients": 300}, 400):
        try:
            fits = [
                simstudy.fit(cohort, baseline="weibull", **options) for options in model_options
            ]
            p_values.append(simstudy.likelihood_ratio_test(*fits).p_value)
        except simstudy.SimstudyError as error:
            failure_count += 1
            print(error)
    rejection_count = np.count_nonzero(np.array(p_values) < 0.05)
    print(f"{name}: {rejection_count} of {len(p_values)} rejected, {failure_count} failed")
    assert rejection_count <= stats.binom.isf(0.002, len(p_values), 0.05)
    assert failure_count <= 0.02 * len(p_values)
