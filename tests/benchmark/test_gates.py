import pytest
from benchmark.synthetic_estimates import simulate_summaries, simulate_verdicts
from scipy.stats import binom

from simstudy.benchmark import suite
from simstudy.benchmark.gates import SIGNIFICANCE_LEVEL, evaluate_gates


def test_gates_pass_unbiased_estimator():
    assert {verdict.status for verdict in simulate_verdicts(50)} == {"pass"}


@pytest.mark.parametrize("se", [0.9, 1.1])
def test_gates_control_type_1_error_at_tolerances(se):
    faults = {"bias": 0.05, "se": se, "width": 1.05 / se, "failure_rate": 0.02}
    failure_count = sum(not verdict for verdict in simulate_verdicts(100, **faults))
    assert failure_count <= binom.ppf(0.99, 100, SIGNIFICANCE_LEVEL)


@pytest.mark.parametrize(
    ("fault", "check", "message"),
    [
        ({"bias": 0.15}, "bias", "too strong"),
        ({"bias": -0.15}, "bias", "too weak"),
        ({"se": 0.7}, "SE", "too small"),
        ({"se": 2.0}, "SE", "too large"),
        ({"width": 0.6}, "coverage", "intervals for assoc.value cover"),
        ({"failure_rate": 0.2}, "failures", "of fits fail"),
    ],
)
def test_gates_detect_and_name_each_fault(fault, check, message):
    for verdict in simulate_verdicts(20, **fault):
        reasons = [reason for reason in verdict.reasons if reason.check == check]
        assert verdict.status == "fail"
        assert reasons and all(message in reason.message for reason in reasons)
        assert {reason.check for reason in verdict.reasons} <= {check, "coverage"}


def test_gates_report_missing_ses_only_as_failures():
    (verdict,) = simulate_verdicts(1, se=float("nan"))
    assert {reason.check for reason in verdict.reasons} == {"failures"}


def test_thorough_mode_detects_smaller_se_error():
    def count_detections(replicates):
        return sum(not v for v in simulate_verdicts(10, replicates=replicates, se=1.2))

    assert (
        count_detections(suite.QUICK_REPLICATE_COUNT)
        < count_detections(suite.THOROUGH_REPLICATE_COUNT)
        == 10
    )


def test_too_few_replicates_give_inconclusive_verdict():
    assert {verdict.status for verdict in simulate_verdicts(30, replicates=20)} == {"inconclusive"}


def test_gate_limits_equal_exact_binomial_quantiles():
    actual = {
        gate.check: gate
        for gate in evaluate_gates(simulate_summaries(1)[0], suite.load_suite())
        if gate.case == "easy"
    }
    alpha = SIGNIFICANCE_LEVEL / (2 * 16)
    assert actual["coverage"].lowest == binom.ppf(alpha, 200, 0.925) / 200
    assert actual["failures"].highest == binom.isf(alpha, 200, 0.02) / 200
