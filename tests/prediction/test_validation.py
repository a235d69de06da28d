"""Choosing by AIC, predicting from a fit, and the measures of validation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
lazy from lifelines.utils import concordance_index
lazy from statsmodels.formula.api import mixedlm

import simstudy
from simstudy import InputError, load_study
from simstudy.copd import predict_copd
from simstudy.estimators.mixed import Mixed
from simstudy.metrics.prediction import compute_concordance
from simstudy.plugins import run_estimator
from simstudy.prediction.mixed import predict_mixed
from simstudy.prediction.validation import select_model, validate
from simstudy.simulation.lhs import LungHealthStudy

FORECAST_COLUMNS = ["mean", "lower", "upper", "latent_lower", "latent_upper"]


@pytest.fixture(scope="module")
def cohort():
    return LungHealthStudy(patients=300).simulate(np.random.default_rng(1))


@pytest.fixture(scope="module")
def published_model(cohort):
    """The full equation as a `MixedModel`."""
    fit = Mixed().fit(cohort)
    *beta, sigma, sd_intercept, sd_slope, correlation = (
        LungHealthStudy().truth(fit.parameters).values()
    )
    cholesky = np.array(
        [[sd_intercept, 0], [sd_slope * correlation, sd_slope * np.sqrt(1 - correlation**2)]]
    )
    return replace(fit.model, beta=np.array(beta), cholesky=cholesky, sigma=sigma)


def test_predict_mixed_matches_published_equation(cohort, published_model):
    visits = cohort.visits.assign(fev1=cohort.visits["fev1"].clip(lower=0.2))  # a normal's tail
    actual = predict_mixed(published_model, visits, cohort.patients, times=[2.5, 9])
    expected = predict_copd(cohort.patients, measurements=visits, years=[2.5, 9]).years
    np.testing.assert_allclose(
        actual[FORECAST_COLUMNS].clip(lower=0), expected[FORECAST_COLUMNS], atol=1e-10
    )


@pytest.mark.parametrize("known", [1, 3])
def test_validate_conditions_only_on_known_visits(cohort, published_model, known):
    first_visits = cohort.visits.groupby("id").head(known)
    expected = predict_mixed(published_model, first_visits, cohort.patients, times=range(12))
    for model in ("full", published_model):
        actual = validate(model, cohort, known=known).predictions
        assert len(actual) == len(cohort.visits) - len(first_visits)
        matched = actual[["id", "time"]].merge(expected)
        np.testing.assert_allclose(actual[FORECAST_COLUMNS], matched[FORECAST_COLUMNS], atol=1e-10)


def test_validation_measures_match_definitions(cohort):
    validation = validate("no_oconnor", cohort)
    rows = validation.predictions.merge(cohort.patients.drop(columns="time"))
    age, cm = rows["age"] + rows["time"], 100 * rows["height"]
    reference = np.where(
        rows["male"],
        0.5536 - 0.01303 * age - 0.000172 * age**2 + 0.00014098 * cm**2,
        0.4333 - 0.00361 * age - 0.000194 * age**2 + 0.00011496 * cm**2,
    )
    rows["score"], proportion = rows["mean"] / reference, rows["observed"] / reference
    rows["grade"] = 1.0 * (proportion >= 0.5) + (proportion >= 0.8)
    for period, subset in (("all", rows), ("11", rows[rows["time"] == 11])):
        error = subset["observed"] - subset["mean"]
        assert validation.measures.loc[period].to_dict() == pytest.approx(
            {
                "patients": subset["id"].nunique(),
                "visits": len(subset),
                "rmse": np.sqrt((error**2).mean()),
                "mean_error": error.mean(),
                "interval_coverage": subset["observed"]
                .between(subset["lower"], subset["upper"])
                .mean(),
                "variance_explained": 1 - (error**2).mean() / subset["observed"].var(ddof=0),
                "calibration_slope": np.polyfit(subset["mean"], subset["observed"], 1)[0],
                "c_statistic": concordance_index(subset["grade"], subset["score"]),
            }
        )
    assert len(validation.plot().axes[0].lines[0].get_xdata()) == len(rows)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2)), max_size=25))
def test_concordance_counts_pairs(pairs):
    pair_scores = [(a > b) + (a == b) / 2 for a, high in pairs for b, low in pairs if high > low]
    score, grade = np.array(pairs).reshape(-1, 2).T
    assert compute_concordance(score, grade) == pytest.approx(
        np.mean(pair_scores or np.nan), nan_ok=True
    )


def test_validate_reads_custom_column_names(cohort, tmp_path):
    patients = cohort.patients.drop(columns=["time", "event", "dropout", "dropout_time"])
    patients["Gender"] = patients.pop("male").map({0: "F", 1: "M"})
    long_table = cohort.visits.merge(patients).rename(columns={"id": "Subject", "time": "Year"})
    long_table.sample(frac=1, random_state=1).to_csv(
        tmp_path / "a.csv", sep=";", decimal=",", index=False
    )
    actual = validate("full", tmp_path / "a.csv", id="Subject", time="Year")
    pd.testing.assert_frame_equal(actual.measures, validate("full", cohort).measures)


def test_validate_rejects_missing_columns_and_other_units(cohort):
    visits, patients = cohort.visits, cohort.patients
    with pytest.raises(InputError, match=r"needs one value per patient of: weight, oconnor"):
        validate("full", visits, patients.drop(columns=["oconnor", "weight"]))
    with pytest.raises(InputError, match="height must be in metres"):
        validate("full", visits, patients.assign(height=100 * patients["height"]))
    with pytest.raises(InputError, match="fev1 must be in litres"):
        validate("full", visits.assign(fev1=1000 * visits["fev1"]), patients)
    with pytest.raises(InputError, match="time must be in years"):
        validate("full", visits.assign(time=12 * visits["time"]), patients[["id"]])
    with pytest.raises(InputError, match="No patient has a visit after"):
        validate("full", cohort, known=7)


@pytest.fixture(scope="module")
def mixed_fit(cohort):
    return simstudy.fit(cohort, estimator="mixed", marker="fev1 ~ time + age + height")


@pytest.mark.parametrize(
    ("column", "factor", "offset"),
    [("fev1", 1000, 0), ("fev1", 0.01, 0), ("time", 12, 0), ("height", 100, 0), ("age", 1, 1900)],
)
def test_validate_rejects_values_far_outside_fitted_data(cohort, mixed_fit, column, factor, offset):
    table = cohort.visits.merge(cohort.patients[["id", "age", "height"]])
    table[column] = factor * table[column] + offset
    with pytest.raises(InputError, match=f"'{column}'.*--allow-extreme {column}"):
        validate(mixed_fit, table, grades=False)
    validation = validate(mixed_fit, table, grades=False, allow_extreme=[column, "fev1"])
    assert len(validation.predictions) == len(table) - len(cohort)


@pytest.mark.parametrize("code", [-99, 0, 999])
def test_validate_rejects_missing_value_code_at_predicted_visit(cohort, mixed_fit, code):
    visits = cohort.visits.copy()
    visits.loc[visits.query("time == 2").index[0], "fev1"] = code
    with pytest.raises(InputError, match=f"'fev1'.*{code}"):
        validate(mixed_fit, visits, cohort.patients)


def test_validate_applies_read_options_of_fit(cohort, tmp_path):
    table = cohort.visits.merge(cohort.patients[["id", "age", "height", "male"]])
    table["seen"] = pd.Timestamp("2010-01-01") + pd.to_timedelta(table.pop("time") * 365.25, "D")
    path = tmp_path / "visits.csv"
    table.rename(columns={"id": "kod"}).assign(ośrodek=1).to_csv(
        path, sep=";", decimal=",", index=False, encoding="cp1250"
    )
    options = {"id": "kod", "time": "seen", "origin": "first_visit", "encoding": "cp1250"}
    fit = select_model(
        path, candidates=["fev1 ~ time + age + height"], unit="months", **options
    ).fit
    expected = validate(Mixed(marker="fev1 ~ time + age + height", reml=False).fit(cohort), cohort)
    actual = validate(fit, path, grades=False).overall
    assert actual == pytest.approx({name: expected.overall[name] for name in actual}, abs=1e-3)
    with pytest.raises(InputError, match="the fit's times are in months"):
        validate(fit, path, unit="years")


def test_another_marker_is_validated_without_grades(cohort):
    visits = cohort.visits.assign(ml=1000 * cohort.visits["fev1"])
    in_ml = select_model(visits, cohort.patients, candidates=["ml ~ time + age"]).fit
    with pytest.raises(InputError, match="grades=False"):
        validate(in_ml, visits, cohort.patients)
    in_litres = validate(Mixed(marker="fev1 ~ time + age", reml=False).fit(cohort), cohort)
    actual = validate(in_ml, visits, cohort.patients, grades=False).overall
    assert actual["rmse"] == pytest.approx(1000 * in_litres.overall["rmse"], rel=1e-4)
    assert "c_statistic" not in actual


def test_select_model_aic_matches_statsmodels(cohort):
    candidates = {
        "time": "fev1 ~ time",
        "flat": {"marker": "fev1 ~ time + age + male + height", "random": "1"},
        "rich": "fev1 ~ time + age + male + height + C(smoking)",
        "twice": "fev1 ~ time + age + I(2 * age)",
    }
    selection = select_model(cohort.visits, cohort.patients, candidates=candidates)
    long_table = cohort.visits.merge(cohort.patients.drop(columns="time"))
    statsmodels_fit = mixedlm(candidates["rich"], long_table, groups="id", re_formula="time").fit(
        reml=False
    )
    assert selection.best == "rich" and selection.fit is selection.fits["rich"]
    assert selection.table.loc["rich", "aic"] == pytest.approx(statsmodels_fit.aic, abs=0.01)
    assert selection.table["weight"].sum() == pytest.approx(1)
    assert selection.table.index[-1] == "twice"
    assert "collinear" in selection.table.loc["twice", "failure"]
    with pytest.raises(InputError, match="one response"):
        select_model(cohort, candidates=["fev1 ~ time", "log(fev1) ~ time"])


@pytest.mark.parametrize("name", ["copd-recovery", "copd-validation", "copd-trial"])
def test_shipped_copd_studies_estimate_their_parameters(name):
    study = load_study(name)
    for scenario in study.scenarios:
        for estimator in study.estimators.values():
            fit = run_estimator(
                estimator, study.simulate_cohort(scenario), np.random.default_rng(1)
            )
            assert fit.summary.loc[list(study.settings.parameters), "estimate"].notna().all()
