"""The AUC, Brier score and calibration of risks, against their definitions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy import InputError, calibration_table, score_risks
from simstudy.metrics.prediction import (
    CaseControlWeights,
    compute_auc,
    estimate_cumulative_incidence,
)
from simstudy.study.load import build_generator


def simulate_cohort(seed, **values):
    return build_generator("cf", values, Path()).simulate(np.random.default_rng(seed))


def test_score_risks_counts_event_at_horizon_as_case_and_censoring_as_control():
    risk, status = [0.9, 0.2, 0.5, 0.1], [1, 1, 0, 0]
    for boundary_time in (0.3, 0.1 + 0.2, 0.7 - 0.4):
        result = score_risks(risk, [0.1, boundary_time, boundary_time, 1], status, horizon=0.3)
        assert result["auc"] == 0.75
        assert result["brier"] == pytest.approx((0.01 + 0.64 + 0.25 + 0.01) / 4)


def test_score_risks_matches_worked_example_with_competing_event():
    # Censoring at time 2 gives each of the three patients followed longer an IPCW of 4/3.
    result = score_risks([0.6, 0.5, 0.3, 0.4, 0.1], [1, 2, 3, 4, 6], [1, 0, 1, 2, 0], 5, cause=1)
    assert result["auc"] == pytest.approx((1 + 4 / 3 / 2) / (1 + 4 / 3))
    assert result["brier"] == pytest.approx((0.16 + 4 / 3 * (0.49 + 0.16 + 0.01)) / 5)


@given(st.integers(0, 10**6))
def test_ipcw_matches_aalen_johansen_and_auc_matches_pair_count(seed):
    rng = np.random.default_rng(seed)
    time, status, risk = (
        rng.integers(1, 9, 60) * 1.0,
        rng.integers(0, 3, 60),
        rng.integers(0, 9, 60),
    )
    survival, incidence = 1.0, 0.0
    for event_time in range(1, 6):
        incidence += survival * np.mean(((time == event_time) & (status == 1))[time >= event_time])
        survival *= 1 - np.mean(((time == event_time) & (status > 0))[time >= event_time])
    outcomes = CaseControlWeights.from_ipcw(time, status > 0, status == 1, 5)
    assert outcomes.observed_risk == pytest.approx(incidence)
    actual = estimate_cumulative_incidence(time, status > 0, status == 1, np.array([0.5, 5]))
    assert actual == pytest.approx([0, incidence])
    assert (outcomes.case + outcomes.control).mean() == pytest.approx(1)
    for weights in (
        outcomes,
        CaseControlWeights.from_true_risk(time, status > 0, status == 1, 5, rng.random(60)),
    ):
        pairs = np.outer(weights.case, weights.control) * (1 - np.eye(60))
        pair_scores = (1 + np.sign(risk[:, None] - risk)) / 2
        assert compute_auc(risk, weights) == pytest.approx(
            (pairs * pair_scores).sum() / pairs.sum()
        )


def test_calibration_slope_detects_overdispersed_risks():
    rng = np.random.default_rng(0)
    logit = rng.normal(-1, 1, 40_000)
    event = rng.exponential(size=len(logit)) / np.logaddexp(0, logit)
    censoring_time = rng.exponential(2, len(logit))
    outcome = np.minimum(event, censoring_time), event < censoring_time, 1.0
    assert score_risks(1 / (1 + np.exp(-2 * logit)), *outcome)[
        "calibration_slope"
    ] == pytest.approx(0.5, abs=0.025)
    table = calibration_table(1 / (1 + np.exp(-logit)), *outcome, groups=4)
    assert table["patients"].tolist() == [10_000] * 4
    np.testing.assert_allclose(table["observed"], table["predicted"], atol=0.018)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.1], [1, 2], [0, 1], 1), "one number for every patient"),
        (([10, 20], [1, 2], [0, 1], 1), "percentages"),
        (([0.1, 0.2], [1, 2], [0, 1], 3), "within follow-up"),
        (([0.1, 0.2], [1, 2], [0, 1], 1, 2), "No event has status 2"),
        (([0.1, 0.2], [1, 2], [0, 1], 1, "death"), "No event has status 'death'"),
        (([0.1, 0.2], [1, 2], [1, 2], 1), "holds 1, 2.*censored="),
        (([0.1, 0.2], [1, 2], [0, -9], 1), "holds -9, 0.*censored="),
        (([0.1, 0.2], [1, 2], ["dead", None], 1), "`event` is missing in 1 rows"),
        (([0.1, np.nan], [1, 2], [1, 0], 1), "`risk` must hold finite numbers"),
        (([0.1, 0.2], [1, 2], [0, 1], 1), "No event occurs within horizon=1"),
        (([[0.1] * 3] * 2, [1, 2], [1, 0], [1, 2]), "a column for each"),
        (([10, 20], [-1, 2], [1, 0], 3), "(?s)percentages.*precedes.*within follow-up"),
        ((pd.Series([0.1, 0.2], [*"ab"]), pd.Series([1, 2], [*"ba"]), [1, 0], 1), "orders"),
    ],
)
def test_score_risks_rejects_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message):
        score_risks(*arguments)


@pytest.fixture(scope="module")
def risk_table():
    """True risks at time 1 of two competing causes, with a row for each patient and horizon."""
    cohort = simulate_cohort(9, patients=1500, causes=["transplant", "death"])
    rows = cohort.patients.query("time > 1")
    risks = {h: cohort.truth.risk(rows.index.to_numpy(), 1, h, "death") for h in (1, 2)}
    return pd.concat([rows.assign(horizon=h, risk=risk) for h, risk in risks.items()])


@pytest.mark.parametrize("function", [score_risks, calibration_table])
def test_several_horizons_match_separate_calls(risk_table, function):
    parts = dict(iter(risk_table.groupby("horizon")))
    outcome = parts[1]["time"] - 1, parts[1]["event"]
    risks = np.column_stack([part["risk"] for part in parts.values()])
    actual = function(risks, *outcome, horizon=[1, 2])
    for horizon, part in parts.items():
        expected = function(part["risk"], *outcome, horizon=horizon)
        if function is score_risks:
            assert actual.loc[horizon].to_dict() == expected
        else:
            np.testing.assert_array_equal(
                actual[actual["horizon"] == horizon].iloc[:, 1:], expected
            )
    long_columns = risk_table["risk"], risk_table["time"] - 1, risk_table["event"]
    pd.testing.assert_frame_equal(function(*long_columns, horizon=risk_table["horizon"]), actual)
    single = function(parts[2]["risk"], *outcome, horizon=[1, 2])
    pd.testing.assert_frame_equal(single.tail(1), actual.tail(1))
    with pytest.raises(InputError, match="Each patient has 2 rows"):
        function(*long_columns, horizon=[1, 2])


def test_causes_in_text_match_numbered_causes(risk_table):
    rows = risk_table.query("horizon == 2")
    arguments = {"risk": rows["risk"], "time": rows["time"] - 1, "horizon": 2}
    codes = rows["cause"].map({"censored": 0, "transplant": 1, "death": 2})
    expected = score_risks(event=codes, cause=2, **arguments)
    assert score_risks(event=rows["cause"], cause="Death", **arguments) == expected
    assert score_risks(event=codes + 1, cause=3, censored=1, **arguments) == expected
    assert score_risks(event=codes, **arguments) != expected


@pytest.mark.parametrize("function", [score_risks, calibration_table])
@pytest.mark.parametrize("origin", [1, 2, 40, 2020])
def test_times_on_another_origin_are_rejected_without_now(risk_table, function, origin):
    rows = risk_table.query("horizon == 2")
    arguments = {"risk": rows["risk"], "event": rows["event"], "horizon": 2}
    with pytest.raises(InputError, match=r"must count from the prediction.*now="):
        function(time=rows["time"] - 1 + origin, **arguments)
    actual = function(time=rows["time"] - 1 + origin, now=origin, **arguments)
    expected = function(time=rows["time"] - 1, **arguments)
    np.testing.assert_allclose(*(pd.DataFrame(result, index=[0]) for result in (actual, expected)))


def test_calibration_group_censored_before_horizon_has_no_observed_risk():
    table = calibration_table([0.1, 0.2, 0.8, 0.9], [0.5, 1, 1, 3], [1, 0, 1, 0], 2, groups=2)
    np.testing.assert_array_equal(table["observed"], [np.nan, 0.5])
