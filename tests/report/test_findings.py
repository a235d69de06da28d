from simstudy.report.findings import list_findings
from simstudy.report.results import read_results


def test_list_findings_reports_only_significant_bias(simulate_estimates):
    biases = ("good", 0.0), ("shrunk", -0.1)
    results = read_results(simulate_estimates({"size": range(50)}, replicates=200, biases=biases))
    good, shrunk, best = list_findings(results, "estimate")
    assert good.text.startswith("No bias beyond") and "consistent with 95%" in good.text
    assert shrunk.text.startswith("Biased towards 0 in all 50 scenarios")
    assert "too low in" in shrunk.text
    assert best.text.startswith("good in all 50 scenarios")


def test_list_findings_skips_tests_below_min_replicates(simulate_estimates):
    findings = list_findings(read_results(simulate_estimates(replicates=5)), "estimate")
    assert [f.text.startswith("Too few") for f in findings] == [True, True]


def test_list_findings_names_common_levels_of_biased_scenarios(simulate_estimates):
    table = simulate_estimates({"size": [1, 2], "kind": ["a", "b"]}, biases=[("only", 0)])
    table["estimate"] += 0.2 * (table["kind"] == "b")
    (findings,) = list_findings(read_results(table), "estimate")
    assert findings.text.startswith(
        "Biased away from 0 in 2 of 4 scenarios (all with kind = b), by"
    )


def test_list_findings_reports_median_bias_when_outlier_masks_mean_bias(simulate_estimates):
    table = simulate_estimates(biases=[("only", 0.1)])
    table.loc[0, "estimate"] = 1000
    (finding,) = list_findings(read_results(table), "estimate")
    median_bias = table["estimate"].median() - 0.5
    assert f"the median bias is {median_bias:.3f}, beyond Monte Carlo error" in finding.text
