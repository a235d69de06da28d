from simstudy.report.headline import list_headline_sentences
from simstudy.report.results import read_results


def test_headline_names_valid_estimators_and_location_of_bias(simulate_estimates):
    biases = ("good", 0), ("twin", 0), ("fragile", 0)
    table = simulate_estimates({"size": [1, 2], "kind": ["a", "b"]}, 200, biases)
    table["estimate"] += 0.2 * table.eval("estimator == 'fragile' and kind == 'b'")
    valid, fragile, rmse = list_headline_sentences(read_results(table))
    assert valid.startswith("good and twin are unbiased with at least 95% coverage in all 4")
    assert fragile.startswith("fragile is biased by up to 4")
    assert "where kind is b, and undercovers there" in fragile
    assert "within Monte Carlo error for twin; higher in 2 of 4 scenarios for fragile" in rmse


def test_headline_makes_no_claim_from_few_replicates(simulate_estimates):
    (sentence,) = list_headline_sentences(read_results(simulate_estimates(replicates=5)))
    assert "not tested" in sentence


def test_headline_counts_scenarios_that_no_levels_select(simulate_estimates):
    table = simulate_estimates({"a": [1, 2], "b": [1, 2]}, biases=[("only", 0)])
    table["estimate"] += 0.2 * table["a"] * (table["a"] == table["b"])
    _, defects = list_headline_sentences(read_results(table))
    assert "in 2 of 4 scenarios, most where a is 2 and b is 2" in defects
