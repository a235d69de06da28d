import itertools
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from simstudy import FitError
from simstudy.benchmark import assert_contract, check_contract
from simstudy.benchmark.contract import CLAUSES, check_contract_in_worker
from simstudy.benchmark.suite import load_suite
from simstudy.plugins import load_estimator

TEST_DIRECTORY = Path(__file__).parent


def compute_marker_difference(cohort):
    """A stub association: mean FEV1 of patients with an event minus that of the others."""
    if not cohort.status.any():
        raise FitError("no events")
    fev1, has_event = cohort.measurements["fev1"], cohort.status[cohort.visit_patient] > 0
    return fev1[has_event].mean() - fev1[~has_event].mean()


def fit_valid_stub(cohort, rng):
    return {
        "assoc.value": (compute_marker_difference(cohort), 1),
        "extra.clock": time.perf_counter(),
    }


def fit_with_bootstrap(cohort, rng):
    draws = rng.choice(cohort.time, (20, len(cohort))).mean(axis=1)
    return {"assoc.value": (compute_marker_difference(cohort) + draws.mean(), draws.std())}


def fail_at_random(cohort, rng):
    if rng.random() < 0.7:
        raise ZeroDivisionError
    return fit_valid_stub(cohort, rng)


@pytest.mark.parametrize(
    "estimator",
    [fit_valid_stub, fit_with_bootstrap, fail_at_random, "mixed", *load_suite().study.estimators],
)
def test_check_contract_passes_valid_estimators(estimator):
    assert [(f.check, f.problem) for f in check_contract(estimator)] == [(c, "") for c in CLAUSES]


def add_column(cohort, rng):
    cohort.visits["centred"] = cohort.visits["fev1"] - 70
    return fit_valid_stub(cohort, rng)


def sort_in_place(cohort, rng):
    cohort.patients.sort_values("time", inplace=True)
    return fit_valid_stub(cohort, rng)


def write_to_array(cohort, rng):
    cohort.measurements["fev1"] -= 70
    return fit_valid_stub(cohort, rng)


def use_unseeded_rng(cohort, rng):
    return {
        "assoc.value": (compute_marker_difference(cohort), 1 + np.random.default_rng().random())
    }


class StatefulEstimator:
    def __init__(self):
        self.calls = itertools.count()

    def fit(self, cohort, rng):
        return {"assoc.value": (compute_marker_difference(cohort) + 1e-6 * next(self.calls), 1)}


def join_by_position(cohort, rng):
    compute_marker_difference(cohort)
    means = cohort.visits.groupby("id")["fev1"].mean().to_numpy()
    return {"assoc.value": (np.corrcoef(means, cohort.status)[0, 1], 0.05)}


def join_by_position_with_random_se(cohort, rng):
    return {"assoc.value": (join_by_position(cohort, rng)["assoc.value"][0], 1 + rng.random())}


def exit_without_events(cohort, rng):
    return fit_valid_stub(cohort, rng) if cohort.status.any() else sys.exit()


@pytest.mark.parametrize(
    ("estimator", "clause", "message"),
    [
        (lambda c: None, "gives estimates", "returned nothing"),
        (lambda c: c.visits["FEV1"], "gives estimates", "KeyError: 'FEV1' (test_contract.py, line"),
        (
            lambda c: {"assoc.value": (compute_marker_difference(c), -1)},
            "valid SEs",
            "no SE or interval",
        ),
        (
            lambda c: {"alpha": (compute_marker_difference(c), 1)},
            "valid names",
            "'alpha' is not a valid parameter name",
        ),
        (
            lambda c: {"assoc.valeu": (compute_marker_difference(c), 1)},
            "valid names",
            "Did you mean 'assoc.value'",
        ),
        (
            lambda c: {"hazard.severe": (compute_marker_difference(c), 1)},
            "valid names",
            "the suite needs",
        ),
        (lambda c: {"assoc.value": compute_marker_difference(c)}, "valid SEs", "no SE or interval"),
        (
            lambda c: {"assoc.value": (compute_marker_difference(c), 0)},
            "valid SEs",
            "no SE or interval",
        ),
        (
            lambda c: {"assoc.value": (compute_marker_difference(c), 1, 5, 6)},
            "valid SEs",
            "its interval is 5 to 6",
        ),
        (use_unseeded_rng, "repeatable", "assoc.value's se changed from"),
        (StatefulEstimator, "repeatable", "keep no state between fits"),
        (join_by_position, "ignores row order", "Join tables on id"),
        (join_by_position_with_random_se, "ignores row order", "estimate changed from"),
        (lambda c: {"assoc.value": (c.status.mean(), 1)}, "fails cleanly", "assoc.value = 0"),
        (exit_without_events, "fails cleanly", "exit the process"),
        (add_column, "leaves its input alone", "cohort.visits"),
        (sort_in_place, "leaves its input alone", "cohort.patients"),
        (write_to_array, "leaves its input alone", "cohort.measurements['fev1']"),
    ],
)
def test_check_contract_attributes_fault_to_one_clause(estimator, clause, message):
    (violation,) = (result for result in check_contract(estimator) if not result.passed)
    assert violation.check == clause
    assert message in violation.problem


def test_assert_contract_raises_only_on_violation():
    assert_contract("joint", {"baseline": "weibull"})
    with pytest.raises(AssertionError, match="leaves its input alone: It modified"):
        assert_contract(add_column)


@pytest.mark.parametrize(
    ("name", "clause", "message"),
    [
        ("hang_without_events", "fails cleanly", "time limit"),
        ("crash_process", "gives estimates", "crash"),
    ],
)
def test_check_contract_in_worker_reports_timeout_and_crash(name, clause, message):
    *earlier_results, last = check_contract_in_worker(
        load_estimator(f"stub_estimators.py:{name}", {}, TEST_DIRECTORY), load_suite(), time_limit=3
    )
    assert all(result.passed for result in earlier_results)
    assert (last.check, message in last.problem) == (clause, True)
