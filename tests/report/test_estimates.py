import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_1samp

from simstudy import InputError, summarize
from simstudy.cli.app import app
from simstudy.report.export import export_estimates
from simstudy.report.results import read_results

GRID = {"n": [50, 250], "shape": ["flat", "rising"]}


def assert_summaries_equal(actual, expected):
    columns = ["estimator", "measure", "value", "mcse", "n"]
    pd.testing.assert_frame_equal(summarize(actual)[columns], summarize(expected)[columns])


def test_read_results_groups_by_factors_and_ignores_output_columns(simulate_estimates):
    table = simulate_estimates(GRID)
    rng = np.random.default_rng(1)
    noisy = table.assign(
        p=rng.random(len(table)),
        seed=np.arange(len(table)),
        iterations=rng.integers(4, 6, len(table)),
        long_name=table.estimator.str.upper(),
    )
    results = read_results(noisy)
    assert results.factors.values.tolist() == [[n, s] for n in GRID["n"] for s in GRID["shape"]]
    assert "Not used: p, seed, iterations, long_name." in results.notes
    assert_summaries_equal(noisy, table)


def test_summarize_prefixes_factor_named_n(simulate_estimates):
    summary = summarize(simulate_estimates(GRID))
    assert set(summary["scenario.n"]) == {50, 250}
    assert set(summary["n"]) == {60}


def test_summarize_does_not_pool_globally_numbered_replicates(simulate_estimates):
    table = simulate_estimates(GRID)
    global_index = table.groupby(["n", "shape", "replicate"]).ngroup()
    assert_summaries_equal(table.assign(replicate=global_index), table)


@pytest.mark.parametrize("has_global_index", [False, True])
def test_summarize_groups_by_truth_of_several_parameters(simulate_estimates, has_global_index):
    first = simulate_estimates({"truth": [0, 1]}).assign(parameter="x")
    if has_global_index:
        first["replicate"] += 60 * first["truth"]
    table = pd.concat([first, first.assign(parameter="y", truth=first.truth + 5)])
    truths = summarize(table, only=["truth"]).query("estimator == 'good'")
    assert sorted(truths.value) == [0, 1, 5, 6]
    assert set(truths.n) == {60}


def test_summarize_rejects_ambiguous_factor_column(simulate_estimates):
    table = simulate_estimates()
    table["size"] = np.where(table.replicate <= 25, 100, 200)
    with pytest.raises(InputError, match=r"unclear whether 'size'.*--by 'size'.*--by ''"):
        summarize(table)
    assert set(summarize(table, by="size").n) == {25, 35}
    assert set(summarize(table, by=[]).n) == {60}


def test_summarize_accepts_incomplete_grid_and_missing_level(simulate_estimates):
    table = simulate_estimates({"kind": ["none", "latent"], "strength": [1.0, 2.0]})
    table = table[(table.kind == "latent") | (table.strength == 1)].copy()
    table.loc[table.kind == "none", "strength"] = np.nan
    assert summarize(table).scenario.unique().tolist() == [
        "kind=none, strength=",
        "kind=latent, strength=1",
        "kind=latent, strength=2",
    ]


def test_summarize_reads_spreadsheet_csv(simulate_estimates, tmp_path):
    table = simulate_estimates(GRID).round(6)
    text = table.rename(columns=lambda name: f" {name.upper()}").to_csv(
        sep=";", decimal=",", index=False
    )
    (tmp_path / "saved.csv").write_text(f"My study\n\n{text}\n", encoding="utf-8-sig")
    assert_summaries_equal(tmp_path / "saved.csv", table)


def test_read_results_keeps_text_replicate_names(simulate_estimates):
    table = simulate_estimates()
    table["replicate"] = "run " + table["replicate"].astype(str)
    table.loc[4, "estimate"] = np.nan
    assert read_results(table).failures.replicate.tolist() == ["run 5"]


def test_export_estimates_uses_stata_names_and_round_trips(simulate_estimates, tmp_path):
    table = simulate_estimates({"assoc.value": [0, 1], "2 Arms": ["=1+1", "b"]})
    table = table.assign(converged=table.replicate > 3)
    export_estimates(table, tmp_path / "e.csv")
    saved = pd.read_csv(tmp_path / "e.csv")
    assert list(saved)[:4] == ["scenario", "assoc_value", "x2_arms", "replicate"]
    assert set(saved.converged) == {0, 1}
    assert set(saved.x2_arms) == {"'=1+1", "b"}
    assert_summaries_equal(tmp_path / "e.csv", table)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.drop(columns="truth"), "no column 'truth'"),
        (lambda table: table.iloc[:0], "no rows"),
        (
            lambda table: pd.concat([table, table.iloc[[2]]]),
            "Replicate 3 of 'good' occurs in data rows 3, 121",
        ),
        (lambda table: pd.concat([table, table]).reset_index(), "Replicate 1 of 'good'"),
        (lambda table: pd.concat([table, table]).assign(row=range(240)), "Replicate 1 of 'good'"),
        (lambda table: table.assign(se=-table.se), "'se' is negative in data row 1"),
        (lambda table: table.assign(estimate="high"), "must hold numbers"),
        (lambda table: table.assign(lower=0), "only one of"),
        (lambda table: table.assign(lower=1, upper=0), "'lower' is above"),
        (lambda table: table.assign(lower=np.nan, upper=9), "One of 'lower' and 'upper' is empty"),
        (lambda table: table.assign(lower=np.exp(table.estimate), upper=9), "estimate is outside"),
        (lambda table: table.assign(converged=None), "'converged' is empty in data row 1"),
        (lambda table: table.assign(converged="maybe"), "'converged' holds maybe"),
        (
            lambda table: table.assign(estimator=table.estimator.where(table.index != 7)),
            "empty in data row 8",
        ),
    ],
)
def test_summarize_rejects_invalid_table(simulate_estimates, corrupt, message):
    with pytest.raises(InputError, match=message):
        summarize(corrupt(simulate_estimates()))


@pytest.mark.parametrize(
    "names",
    [
        {"replicate": "dataset", "estimator": "method", "estimate": "b"},
        {"replicate": "dataset", "estimator": "model", "estimate": "theta"},
        {"se": "std.error", "lower": "conf.low", "upper": "conf.high", "parameter": "term"},
        {"se": "stderr", "lower": "min95", "upper": "max95", "parameter": "parm"},
        {"replicate": "rep", "estimate": "b", "lower": "ll", "upper": "ul"},
    ],
)
def test_summarize_recognizes_column_aliases(simulate_estimates, names):
    table = simulate_estimates(GRID).eval("lower = estimate - se").eval("upper = estimate + 3 * se")
    table = table.assign(parameter="x")
    pd.testing.assert_frame_equal(summarize(table.rename(columns=names)), summarize(table))


def test_summarize_applies_columns_and_truth_options(simulate_estimates, tmp_path):
    table = simulate_estimates(biases=[("Łódź", 0), ("b", 0.1)])
    names = {"replicate": "run", "estimator": "arm", "estimate": "log_hr", "se": "sd"}
    renamed = table.drop(columns="truth").rename(columns=names)
    expected = summarize(table)
    pd.testing.assert_frame_equal(summarize(renamed, columns=names, truth=0.5), expected)

    path, out = tmp_path / "table.csv", tmp_path / "summary.csv"
    renamed.assign(log_hr=renamed["log_hr"] - 1).to_csv(path, index=False, encoding="cp1250")
    flags = [f"--column={role}={name}" for role, name in names.items()]
    flags += ["--truth", "-0.5", "--encoding", "cp1250"]
    app(["summarize", str(path), "--out", str(out), *flags], result_action="return_value")
    actual, expected = (table.query("measure == 'bias'") for table in (pd.read_csv(out), expected))
    assert actual["estimator"].tolist() == ["Łódź", "b"]
    np.testing.assert_allclose(actual["value"], expected["value"])
    flags += ["--export", str(tmp_path), "--formats", "md"]
    app(["report", str(path), *flags], result_action="return_value")
    assert "(truth -0.5)" in (tmp_path / "estimate.md").read_text()


def test_summarize_assigns_truth_by_parameter(simulate_estimates):
    table = pd.concat([simulate_estimates().assign(parameter=name, truth=np.nan) for name in "xyz"])
    truths = summarize(table, truth={"x": 1, "y": 2}, only=["truth"]).query("estimator == 'good'")
    assert truths[["parameter", "value"]].values.tolist() == [["x", 1], ["y", 2]]
    with pytest.raises(InputError, match="truth is one value, but the parameters are x, y, z"):
        summarize(table, truth=1)
    with pytest.raises(InputError, match="no parameter 'w'"):
        summarize(table, truth={"w": 1})
    with pytest.raises(InputError, match=r"truth is 1, but data row 1 of the table has 0\.5"):
        summarize(simulate_estimates(), truth=1)


def test_summarize_uses_t_intervals_with_df_column():
    samples = np.random.default_rng(1).normal(size=(500, 4))
    test = ttest_1samp(samples, 0, axis=1)
    columns = {"estimate": samples.mean(axis=1), "se": samples.std(axis=1, ddof=1) / 2, "df": 3}
    table = pd.DataFrame({"replicate": range(500), **columns})
    actual = summarize(table, truth=0).set_index("measure")["value"]
    assert actual["coverage"] == np.mean(test.pvalue > 0.05)
    assert actual["interval_width"] == pytest.approx(np.ptp(test.confidence_interval(), 0).mean())
    normal = summarize(table, truth=0, by="df").set_index("measure")["value"]
    assert normal["coverage"] == np.mean(np.abs(test.statistic) < 1.959964)


@pytest.mark.parametrize(
    "labels",
    [
        {"replicate": "Mean", "estimator": "good"},
        {"replicate": "Total"},
        {"estimator": "Mean"},
        {"estimator": "Total", "replicate": 3660},
    ],
)
def test_summarize_rejects_summary_row(simulate_estimates, labels):
    row = pd.DataFrame([{"estimate": 0.55, "se": 0.1, "truth": 0.5, **labels}])
    with pytest.raises(InputError, match=r"summary row.*data row 121"):
        summarize(pd.concat([simulate_estimates(), row]))


def test_summarize_lists_all_cell_defects(simulate_estimates):
    table = simulate_estimates(biases=[("mean", 0), ("MEAN", 0)]).assign(converged=1.0, df=5)
    table.loc[2, "converged"], table.loc[4, "se"], table.loc[6, "df"] = np.nan, -1, 0
    table.loc[8, ["converged", "estimate"]] = np.nan
    with pytest.raises(InputError) as error:
        summarize(table)
    assert [line.partition(". ")[0] for line in str(error.value).splitlines()] == [
        "'converged' is empty in data row 3",
        "The column 'estimator' holds 'mean' and 'MEAN'",
        "'se' is negative in data row 5",
        "'df' is not positive in data row 7",
    ]


def test_summarize_lists_all_header_defects(simulate_estimates):
    table = simulate_estimates().rename(
        columns={"estimator": "method", "estimate": "x", "truth": "theta"}
    )
    with pytest.raises(InputError, match=r"(?s)'method', 'model' may.*'estimate'.*--truth"):
        summarize(table.assign(model="cox"))


@pytest.mark.parametrize("name", ["scenario", "parameter", "shape"])
def test_summarize_rejects_case_variants_unless_replicate_has_both(simulate_estimates, name):
    table = simulate_estimates({name: ["Aa", "AA"]})
    assert set(summarize(table, only=["bias"])["n"]) == {60}
    table = table[(table[name] == "Aa") == (table["replicate"] > 30)]
    with pytest.raises(InputError, match=f"'{name}' holds 'Aa' and 'AA'"):
        summarize(table)


@pytest.mark.parametrize(
    "variant",
    ["Two_Stage", "two_stage.", "two-stage", "\N{FULLWIDTH LATIN SMALL LETTER T}wo_stage"],
)
def test_summarize_rejects_estimator_spelling_variant(simulate_estimates, variant):
    table = simulate_estimates(biases=[("two_stage", 0)])
    table.loc[5, "estimator"] = variant
    with pytest.raises(InputError, match=f"holds 'two_stage' and '{variant}'"):
        summarize(table)
