"""Estimands in study files, runs and stored results, and the shared mixed fit."""

import time
from dataclasses import dataclass

import numpy as np
import pytest
from runner.studies import STUBS, read_estimates, run

import simstudy
from simstudy import FitError, InputError, RiskDifference, UnsupportedEstimandError
from simstudy.core.shared_results import SharedResults, share_within_replicate
from simstudy.estimators.mixed import Mixed
from simstudy.plugins import run_estimator, serialize_for_workers
from simstudy.runner.batch import BatchFitter, FitBatch, WorkerConfig

SLOPE = {"type": "contrast", "weights": {"marker.time": 1, "marker.time:treated": 1}}
TRIAL = {
    "replicates": 4,
    "scenario": {
        "patients": 80,
        "covariates.treated": {"distribution": "bernoulli", "p": 0.5},
        "marker.time:treated": 1.5,
    },
    "estimands": {
        "fev1": {"type": "mean_difference", "time": 2},
        "risk": {"type": "risk_difference", "time": 2},
        "slope": SLOPE,
    },
    "estimators": {"mixed": {}},
}


class CrudeRisk:
    def fit(self, cohort):
        return {"extra.patients": len(cohort)}

    def estimate_estimand(self, estimand, fit, cohort):
        if not isinstance(estimand, RiskDifference):
            raise UnsupportedEstimandError("Only risks.")
        if cohort.covariates["treated"][0]:
            raise FitError("first patient is treated")
        return estimand.time / 10, 0.5


def return_estimand_row(cohort):
    return {"estimand.fev1": (2.0, 1.0)}


def test_run_scores_each_estimator_on_the_estimands_that_it_targets(tmp_path, capsys):
    study = TRIAL | {"estimators": {"mixed": {}, "crude": CrudeRisk, "row": return_estimand_row}}
    result = run(study, tmp_path, replicates=8)
    rows = read_estimates(result).query("parameter.str.startswith('estimand.')")
    truths = rows.groupby(["estimator", "parameter"])["truth"].mean().to_dict()
    risk = result.manifest["scenarios"][0]["estimands"]["risk"]
    assert truths == pytest.approx(
        {
            ("mixed", "estimand.fev1"): 3,
            ("mixed", "estimand.slope"): -1.7,
            ("crude", "estimand.risk"): risk["value"],
            ("row", "estimand.fev1"): 3,
        }
    )
    assert 0 < risk["mcse"] < -risk["value"] / 20
    messages = capsys.readouterr().err
    assert "mixed is not scored on risk." in messages
    assert max(map(len, messages.splitlines())) <= 100

    cohorts = [simstudy.load_study(study).simulate_cohort(replicate=x) for x in range(1, 9)]
    expected_count = sum(cohort.covariates["treated"][0] for cohort in cohorts)
    failures = result.failures[["estimator", "parameter", "failed"]].to_numpy().tolist()
    assert failures == [["crude", "estimand.risk", expected_count]]
    assert set(rows.query("estimator == 'crude'")["estimate"].dropna()) == {0.2}

    replayed = simstudy.replay(study, replicate=2).fit("mixed").summary.loc["estimand.fev1"]
    stored = rows.query("estimator == 'mixed' and replicate == 2 and parameter == 'estimand.fev1'")
    assert stored[replayed.index].to_numpy()[0] == pytest.approx(replayed.to_numpy())


def test_run_resumes_only_under_the_same_estimands(tmp_path):
    def run_at(time):
        estimands = {"fev1": {"type": "mean_difference", "time": time}}
        return run(TRIAL | {"estimands": estimands}, tmp_path)

    first = read_estimates(run_at(1)).query("parameter == 'estimand.fev1'")
    assert run_at(1).computed == 0
    second = read_estimates(run_at(2)).query("parameter == 'estimand.fev1'")
    columns = ["truth", "estimate", "se"]
    np.testing.assert_allclose(second[columns], 2 * first[columns])


@pytest.mark.parametrize(
    ("estimands", "message"),
    [
        ({"type": "mean_difference", "time": 2}, r"estimands: .*give a table"),
        ({"a": {"type": "mean_difference"}}, r"a\.time: this key is required"),
        ({"a": {"type": "rmst_difference", "time": 2, "strategy": "while_alive"}}, "strategy"),
        ({"a": {"type": "mean_difference", "time": 2, "treatment": "arm"}}, r"estimands\.a.*arm"),
    ],
)
def test_run_rejects_invalid_estimand_before_any_fit(tmp_path, estimands, message):
    with pytest.raises(InputError, match=message):
        run(TRIAL | {"estimands": estimands}, tmp_path)
    assert not list(tmp_path.iterdir())


def test_generator_without_estimand_method_gives_truth_by_name():
    class Generator(simstudy.plugins.load_object(f"{STUBS}:Normal", ".")):
        def truth(self, parameters):
            return {"estimand.fev1": 7.0}

    study = simstudy.load_study(TRIAL | {"generator": Generator, "scenario": {}})
    truths = study.get_estimand_truths(study.scenarios[0])
    assert {name: truth.value for name, truth in truths.items()} == {"fev1": 7.0}


def test_estimators_share_one_mixed_fit_and_are_each_charged_its_time(monkeypatch):
    estimators = {"mixed": {}, "two_stage": {}, "ml": {"use": "mixed", "reml": False}}
    study = simstudy.load_study({"scenario": {"patients": 60}, "estimators": estimators})
    expected = [run_estimator(x, study.simulate_cohort(), None) for x in study.estimators.values()]
    fitter = BatchFitter(WorkerConfig.from_study(study))
    packed = serialize_for_workers(study.scenarios[0], "")
    batch = FitBatch("base", packed, False, range(3), [(1, 0), (1, 1), (1, 2)])
    list(fitter(batch, lambda step: None))  # loads the estimators, with a fit each

    calls, fit_marker = [], Mixed._fit_marker
    monkeypatch.setattr(Mixed, "_fit_marker", lambda *args: calls.append(1) or fit_marker(*args))
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(calls)))
    (result,) = fitter(batch, lambda step: None)
    assert len(calls) == 2
    assert [record.seconds for record in result.records] == [1, 1, 1]
    for record, fit in zip(result.records, expected, strict=True):
        np.testing.assert_array_equal(np.frombuffer(record.numbers)[::4], fit.estimate)


def test_results_are_not_shared_with_another_cohort():
    @dataclass
    class Counter:
        @share_within_replicate
        def count_visits(self, cohort):
            return len(cohort.visit_time)

    cohort = simstudy.load_study(TRIAL).simulate_cohort()
    with SharedResults(cohort).activate():
        assert Counter().count_visits(cohort) == len(cohort.visit_time)
        assert Counter().count_visits(cohort.select_visits(cohort.visit_time == 0)) == 80
