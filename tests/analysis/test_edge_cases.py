"""Edge-case inputs, each through `simstudy.fit` with every estimator."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import reference

import simstudy
from simstudy import FitError, InputError

VISITS, PATIENTS = reference.load_tables("cf500")
ESTIMATORS = ["joint", "two_stage", "last_value", "separate"]
parametrize_estimators = pytest.mark.parametrize("estimator", ESTIMATORS)


def fit_tables(visits=VISITS, patients=PATIENTS, estimator="joint", **options):
    options = reference.FORMULAS["cf500"] | options
    return simstudy.fit(visits, patients, estimator=estimator, **options)


@cache
def fit_reference(estimator):
    return fit_tables(estimator=estimator)


def assert_fits_equal(actual, expected):
    assert actual.converged
    assert actual.parameters == expected.parameters
    np.testing.assert_allclose((actual.estimate - expected.estimate) / expected.se, 0, atol=1e-5)
    np.testing.assert_allclose(actual.se, expected.se, rtol=1e-5)


def assert_fit_is_finite(actual):
    assert actual.converged
    assert np.isfinite(actual.summary.to_numpy()).all()
    assert np.isfinite(actual.loglik)


def append_visits(**columns):
    return pd.concat([VISITS, pd.DataFrame(columns)], ignore_index=True)


@parametrize_estimators
def test_fit_is_invariant_to_row_order_and_id_format(estimator, tmp_path):
    for name, table in (("visits", VISITS), ("patients", PATIENTS)):
        # 07 and 007 are two patients
        ids = [f"{'0' * (1 + number % 2)}{number // 2 * 7}" for number in table["id"]]
        table.assign(id=ids).sample(frac=1, random_state=1).to_csv(tmp_path / name, index=False)
    assert_fits_equal(
        fit_tables(tmp_path / "visits", tmp_path / "patients", estimator), fit_reference(estimator)
    )


@parametrize_estimators
def test_hazard_ratio_is_invariant_to_units(estimator):
    visits = VISITS.assign(time=VISITS["time"] * 365.25, fev1=VISITS["fev1"] * 1000)
    fit = fit_tables(visits, PATIENTS.assign(time=PATIENTS["time"] * 365.25), estimator)
    assert fit.converged
    actual, expected = fit.hazard_ratio(10_000), fit_reference(estimator).hazard_ratio(10)
    for part in ("estimate", "lower", "upper"):
        assert getattr(actual, part) == pytest.approx(getattr(expected, part), rel=1e-6)


@pytest.mark.parametrize(
    ("visits", "patients", "message"),
    [
        (
            append_visits(id=[2, 17], time=9.0, fev1=50),
            PATIENTS,
            "after the event.* patients 2, 17",
        ),
        (VISITS, pd.concat([PATIENTS, PATIENTS[40:42]]), "repeats these ids: 41, 42"),
        (append_visits(id=[777], time=0.0, fev1=50), PATIENTS, "lacks these ids.*: 777"),
        (
            VISITS,
            PATIENTS.assign(age_c=PATIENTS["age_c"].mask(PATIENTS["id"] % 250 == 0)),
            "'age_c' is empty for patients 250, 500",
        ),
        (VISITS, PATIENTS.assign(event=PATIENTS["event"] + 1), "'event' holds 1, 2"),
        (
            VISITS,
            PATIENTS.assign(event=PATIENTS["event"] * (1 + PATIENTS["id"] % 2)),
            "'event' holds 0, 1, 2",
        ),
    ],
)
def test_input_error_lists_invalid_ids_or_codes(visits, patients, message):
    with pytest.raises(InputError, match=message):
        fit_tables(visits, patients)


def test_fit_is_invariant_to_event_coding():
    event, expected = PATIENTS["event"], fit_reference("joint")
    assert_fits_equal(
        fit_tables(patients=PATIENTS.assign(event=event.map({0: "No", 1: "Yes"}))), expected
    )
    assert_fits_equal(fit_tables(patients=PATIENTS.assign(event=event + 1), censored=1), expected)
    by_cause = event * (1 + PATIENTS["id"] % 2)
    assert_fits_equal(fit_tables(patients=PATIENTS.assign(event=by_cause), censored=0), expected)


def test_only_last_value_ignores_visit_at_event_time():
    ended = PATIENTS[PATIENTS["event"] == 1]
    visits = append_visits(id=ended["id"], time=ended["time"], fev1=30)
    assert_fits_equal(fit_tables(visits, estimator="last_value"), fit_reference("last_value"))
    for estimator in ("joint", "mixed"):
        actual = fit_tables(visits, estimator=estimator)
        assert actual.counts["visits"] == len(visits)
        assert (
            actual.summary["estimate"]["sigma"]
            > fit_reference(estimator).summary["estimate"]["sigma"] + 1
        )


@parametrize_estimators
def test_fit_is_invariant_to_order_of_tied_measurements(estimator):
    repeats = VISITS[::5].assign(fev1=lambda table: table["fev1"] + 4)
    actual = fit_tables(pd.concat([VISITS, repeats]), estimator=estimator)
    assert_fit_is_finite(actual)
    assert any(f"{len(repeats):,}" in note for note in actual.notes)
    assert_fits_equal(fit_tables(pd.concat([repeats, VISITS]), estimator=estimator), actual)


@parametrize_estimators
def test_zero_length_follow_up_contributes_only_its_measurement(estimator):
    new = pd.DataFrame({"id": [901, 902], "time": 0.0, "event": [0, 1], "age_c": 1.0, "severe": 0})
    visits = append_visits(id=[901, 902], time=0.0, fev1=[70, 80])
    actual = fit_tables(visits, pd.concat([PATIENTS, new]), estimator)
    assert_fit_is_finite(actual)
    assert actual.counts["events"] == PATIENTS["event"].sum()
    assert actual.counts.get("visits", len(visits)) == len(visits)
    assert any("very start of follow-up: 1." in note for note in actual.notes)


@parametrize_estimators
def test_fit_excludes_and_counts_missing_markers(estimator):
    is_empty = VISITS.index % 9 == 4
    actual = fit_tables(VISITS.assign(fev1=VISITS["fev1"].mask(is_empty)), estimator=estimator)
    assert_fits_equal(actual, fit_tables(VISITS[~is_empty], estimator=estimator))
    assert f"Visits left out because the marker is empty: {is_empty.sum()}." in actual.notes


def test_patient_without_visits_contributes_to_survival_submodel():
    visits = VISITS[VISITS["id"] > 100]
    actual, without = fit_tables(visits), fit_tables(visits, PATIENTS[PATIENTS["id"] > 100])
    assert_fit_is_finite(actual)
    assert (actual.counts["patients"], actual.counts["events"]) == (500, 232)
    assert actual.summary["se"]["hazard.severe"] < 0.95 * without.summary["se"]["hazard.severe"]


@parametrize_estimators
def test_fit_handles_single_and_late_visits(estimator):
    visit_index = VISITS.groupby("id").cumcount()
    kept = np.where(VISITS["id"] % 3 == 0, visit_index == 0, visit_index >= VISITS["id"] % 3)
    actual = fit_tables(VISITS[kept], estimator=estimator)
    assert_fit_is_finite(actual)
    expected = fit_reference(estimator).summary.loc["assoc.value"]
    assert (
        abs(actual.summary["estimate"]["assoc.value"] - expected["estimate"]) < 3 * expected["se"]
    )


@pytest.mark.parametrize("estimator", ["joint", "two_stage", "mixed"])
@pytest.mark.parametrize("slope_per_level", [0, 0.1])
def test_fit_converges_on_covariance_boundary(estimator, slope_per_level):
    rng = np.random.default_rng(1)
    level = rng.normal(0, 15, 501)[VISITS["id"]]
    noise = pd.Series(rng.normal(0, 6, len(VISITS)))
    # Noise without any trend in a patient puts the maximum on the boundary for certain.
    time = VISITS["time"] - VISITS.groupby("id")["time"].transform("mean")
    trend = (noise * time).groupby(VISITS["id"]).transform("sum")
    noise -= (time * trend / (time**2).groupby(VISITS["id"]).transform("sum")).fillna(0)
    fev1 = 80 - 3 * VISITS["time"] + level * (1 + slope_per_level * VISITS["time"]) + noise
    actual = fit_tables(VISITS.assign(fev1=fev1), estimator=estimator)
    assert actual.converged
    assert any("boundary" in note for note in actual.notes)
    interior = actual.summary.drop(["sd.time", "corr.intercept.time"])
    assert (interior["se"] > 0).all()
    assert abs(interior["estimate"]["marker.time"] + 3) < 4 * interior["se"]["marker.time"] < 1


@parametrize_estimators
@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"event": 0, "x": PATIENTS["id"] % 2}, "no events"),
        ({"x": 1.0}, "constant covariate"),
        ({"x": "all alike"}, "constant covariate"),
        ({"x": 2 * PATIENTS["age_c"] + PATIENTS["severe"]}, "collinear covariates"),
        ({"x": PATIENTS["event"] | PATIENTS["id"] % 2}, "separation|infinite"),
    ],
)
def test_unidentified_model_raises_fit_error(estimator, columns, reason):
    with pytest.raises(FitError, match=f"^({reason})"):
        fit_tables(
            patients=PATIENTS.assign(**columns), estimator=estimator, hazard="age_c + severe + x"
        )


def add_screening_visits(time):
    screening = VISITS.groupby("id").head(1).assign(time=time, fev1=lambda table: table["fev1"] + 3)
    return pd.concat([screening, VISITS[VISITS["time"] > 0]], ignore_index=True)


@pytest.mark.parametrize("estimator", [*ESTIMATORS, "mixed"])
def test_screening_visits_are_used_and_trim_loses_no_event(estimator):
    visits = add_screening_visits(-14 / 365.25)
    actual = fit_tables(visits, estimator=estimator, trim=True)
    assert_fit_is_finite(actual)
    assert actual.counts.get("visits", len(visits)) == len(visits)
    assert actual.counts.get("events", 232) == 232
    # The fit is continuous in the time of the visit, across 0.
    just_before = fit_tables(add_screening_visits(-1e-9), estimator=estimator)
    assert_fits_equal(just_before, fit_tables(add_screening_visits(0.0), estimator=estimator))


@pytest.mark.parametrize("estimator", ["last_value", "separate"])
def test_screening_value_is_carried_forward_from_time_zero(estimator):
    actual = fit_tables(add_screening_visits(-0.5), estimator=estimator).summary.loc["assoc.value"]
    expected = fit_tables(add_screening_visits(0.0), estimator=estimator).summary.loc["assoc.value"]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@parametrize_estimators
def test_visits_before_entry_are_used(estimator):
    patients = PATIENTS.assign(entry=np.minimum(PATIENTS["time"] / 2, 1.0))
    actual = fit_tables(patients=patients, estimator=estimator)
    assert_fit_is_finite(actual)
    assert actual.counts.get("visits", len(VISITS)) == len(VISITS)
    assert actual.counts["events"] == 232


@pytest.mark.parametrize("end_shift", [0, 3])
def test_centring_time_changes_only_mixed_model_intercept(end_shift):
    visits = VISITS.assign(time=VISITS["time"] - 3)
    fit = fit_tables(visits, PATIENTS.assign(time=PATIENTS["time"] - end_shift), "mixed")
    actual, expected = fit.summary["estimate"], fit_reference("mixed").summary["estimate"]
    for name in ("marker.time", "sigma", "sd.time"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)
    intercept = expected["marker.intercept"] + 3 * expected["marker.time"]
    assert actual["marker.intercept"] == pytest.approx(intercept, rel=1e-5)


@pytest.mark.parametrize("estimator", ["joint", "last_value"])
def test_declared_codes_give_the_fit_without_those_visits(estimator):
    visits = VISITS.copy()
    visits.loc[[5, 700], "fev1"] = 9999, -99
    actual = fit_tables(visits, estimator=estimator, missing={"fev1": [9999, -99]})
    assert_fits_equal(actual, fit_tables(VISITS.drop([5, 700]), estimator=estimator))


@pytest.mark.parametrize("is_long", [False, True])
def test_level_order_and_logical_type_reach_the_design(is_long):
    genotype = pd.Categorical.from_codes(PATIENTS["severe"], ["other", "homozygous"])
    patients = PATIENTS.assign(genotype=genotype, g=PATIENTS["severe"] == 1)
    long = VISITS.merge(patients.rename(columns={"time": "event_time"}))
    tables = (long, None) if is_long else (VISITS, patients)
    actual = fit_tables(*tables, "separate", marker="fev1 ~ time:g", hazard="age_c + genotype")
    estimates = actual.summary["estimate"]
    assert estimates["hazard.genotype[homozygous]"] == pytest.approx(
        fit_reference("separate").summary["estimate"]["hazard.severe"]
    )
    assert (estimates.filter(like="marker.time:g") < -1).tolist() == [True, True]
    frame = actual.cohort.patients
    assert frame["genotype"].cat.categories.tolist() == ["other", "homozygous"]
    assert frame["g"].dtype == bool


def test_tied_event_times_match_efron_reference():
    patients = PATIENTS.assign(time=np.ceil(PATIENTS["time"] * 2) / 2)
    actual = fit_tables(patients=patients, estimator="separate")
    # From R: coxph(Surv(ceiling(2 * time) / 2, event) ~ age_c + severe + first_fev1)
    expected = {
        "hazard.age_c": (0.0376863, 0.0101281),
        "hazard.severe": (0.7732656, 0.1347147),
        "assoc.value": (-0.0407491, 0.0043009),
    }
    for name, (estimate, se) in expected.items():
        reference.assert_estimate_matches(actual, name, {"estimate": estimate, "se": se})
    assert_fit_is_finite(fit_tables(patients=patients))
