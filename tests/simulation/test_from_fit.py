"""A scenario built from a fit reproduces the fit's hazards and resembles its cohort."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference
from scipy import stats
from variants import (
    CORRELATED_MARKERS,
    MODULATOR,
    PART_VARIANTS,
    RECURRENT,
    VARIABILITY,
    build_variant_study,
)

import simstudy
from simstudy import InputError, load_study, simulate
from simstudy.core.fitted_parameters import FittedParameters
from simstudy.formula.expression import Expression
from simstudy.study.from_fit import scenario_from_fit, study_from_fit


def assert_same_hazards(fit, cohort, old_names=None):
    """The generator and the estimator compute the hazard with independent code."""
    covariates = {
        (old_names or {}).get(n, n): v for n, v in cohort.get_covariates(left_limits=True).items()
    }
    patient, time = np.arange(20)[:, None], np.array([0.2, 1.7, 3.3, 6.0])
    if cohort.covariate_paths:  # they are recorded only until the end of follow-up
        time = np.minimum(time, cohort.time[patient])
    u = cohort.truth.random_effects[:20]
    for cause in fit.model.causes:
        c, a = fit.model.compute_log_hazard(cause, covariates, patient, time)
        fitted = np.exp(c + np.einsum("itq,iq->it", a, u))
        assert cohort.truth.hazard(patient, time, cause) == pytest.approx(fitted, rel=1e-7)


@pytest.mark.parametrize(
    "variant",
    [
        *("spline", "piecewise", "area", "lagged", "shared", "strata", "competing causes"),
        *("two markers, causes and entry", "modulator", "own break points", "time-varying effect"),
    ],
)
def test_scenario_from_fit_has_fitted_hazards(variant):
    study = load_study(build_variant_study(variant))
    fit = simstudy.fit(study.simulate_cohort(), estimator=study.estimators["joint"])
    cohort = simulate(**scenario_from_fit(fit))
    assert_same_hazards(fit, cohort)


@pytest.mark.parametrize(
    "variant",
    [
        "dropout from spirometry",
        "visits by sickness",
        "MAR dropout, both terms",
        "independent blocks",
    ],
)
def test_study_from_fit_refits_observation_processes(variant):
    study = load_study(build_variant_study(variant))
    fit = simstudy.fit(study.simulate_cohort(), estimator=study.estimators["joint"])
    simulated = load_study(study_from_fit(fit))
    refit = simulated.estimators["joint"].fit(simulated.simulate_cohort())
    expected = simulated.scenarios[0].generator.truth(refit.parameters)
    assert expected == pytest.approx(fit.summary["estimate"].to_dict())


def test_study_file_preserves_special_names_splines_and_categories(tmp_path):
    visits, patients = reference.load_tables("cf500")
    patients = patients.rename(columns={"age_c": "Age (years)"}).assign(
        site=np.resize(["St. Mary's", 'a: "b"', "Åby"], 500), ward=np.resize([1, 2], 500)
    )
    fit = simstudy.fit(
        visits.rename(columns={"fev1": "FEV1 %"}),
        patients,
        marker="`FEV1 %` ~ ns(time, 2) * severe + site + C(ward)",
        hazard="ns(`Age (years)`, 2) + I(`Age (years)` > 0)",
        association="value, value:site",
        strata="ward",
        centre=70,
    )
    study_from_fit(fit, tmp_path / "ours.toml")
    cohort = simulate(tmp_path / "ours.toml")
    assert_same_hazards(fit, cohort, {"Age_years": "Age (years)"})
    joint = load_study(tmp_path / "ours.toml").estimators["joint"]
    names = joint.fit(cohort).parameters
    truths = cohort.truth.generator.truth(FittedParameters(names, joint))
    assert all(name in truths for name in names if not name.startswith("baseline."))
    with pytest.raises(InputError, match="already exists"):
        study_from_fit(fit, tmp_path / "ours.toml")


@pytest.mark.parametrize("name", reference.FORMULAS)
def test_simulated_cohort_resembles_fitted_cohort(name):
    fit = simstudy.fit(*reference.load_tables(name), **reference.FORMULAS[name])
    original, simulated = fit.cohort, simulate(**scenario_from_fit(fit) | {"patients": 5000})
    assert simulated.status.mean() == pytest.approx(original.status.mean(), abs=0.06)
    assert simulated.time.mean() == pytest.approx(original.time.mean(), rel=0.1)
    assert len(simulated.visit_time) / 5000 == pytest.approx(
        len(original.visit_time) / len(original), rel=0.1
    )


DELAYED_ENTRY = {
    "entry": {"distribution": "uniform", "low": 0, "high": 10},
    "baseline.rate": 0.03,
    "follow_up": 3,
    "visits.gap": 1,
}


def test_delayed_entry_matches_entry_times_covariates_and_events():
    fit = simstudy.fit(simulate(patients=3000, **DELAYED_ENTRY), baseline="weibull")
    expected, actual = fit.cohort, simulate(**scenario_from_fit(fit) | {"patients": 20_000})
    assert actual.entry.mean() == pytest.approx(expected.entry.mean(), abs=0.08)
    severe = [cohort.covariates["severe"].mean() for cohort in (actual, expected)]
    assert severe[0] == pytest.approx(severe[1], abs=0.01)
    assert actual.status.mean() == pytest.approx(expected.status.mean(), abs=0.015)


def test_conditional_on_entry_equals_selection_when_entry_and_covariates_are_fixed():
    keys = DELAYED_ENTRY | {
        "entry": {"distribution": "uniform", "low": 10, "high": 10},
        "covariates": {"age_c": False, "severe": False},
        "patients": 5000,
    }
    actual, expected = simulate(**keys, conditional_on_entry=True), simulate(**keys)
    slopes = [cohort.truth.random_effects[:, 1] for cohort in (actual, expected)]
    assert slopes[0].mean() > 0.3
    assert stats.ks_2samp(*slopes).pvalue > 0.001
    assert stats.ks_2samp(actual.time, expected.time).pvalue > 0.001


def test_event_proportion_is_calibrated_conditional_on_entry():
    cohort = simulate(patients=20_000, conditional_on_entry=True, events=0.35, **DELAYED_ENTRY)
    assert cohort.status.mean() == pytest.approx(0.35, abs=0.012)


def test_scenario_from_fit_preserves_data_dependent_codings():
    visits, patients = reference.load_tables("cf500")
    patients = patients.assign(
        site=pd.Categorical(np.resize(["a", "b", "c"], 500), ["c", "a", "b"]),
        severe=patients["severe"] == 1,
    )
    fit = simstudy.fit(
        visits,
        patients,
        marker="fev1 ~ poly(time, 2):severe + site + cut(age_c, c(-Inf, 0.5, Inf)) + scale(age_c)",
        hazard="scale(age_c) + site + severe",
        baseline="weibull",
    )
    study = load_study(study_from_fit(fit))
    assert_same_hazards(fit, study.simulate_cohort())
    parameters = study.estimators["joint"].fit(study.simulate_cohort()).parameters
    truths = study.scenarios[0].generator.truth(parameters)
    assert sorted(truths.values()) == pytest.approx(sorted(fit.estimate))


def test_study_from_fit_preserves_contrast():
    fit = simstudy.fit(simulate(patients=200))
    assert load_study(study_from_fit(fit, contrast=0.1)).settings.contrast == 0.1
    assert load_study(study_from_fit(fit)).settings.contrast == 10


def test_study_file_reproduces_several_markers(tmp_path):
    keys = CORRELATED_MARKERS | {"measurement.bmi": {"missing": 0.3, "absent": 0.2}}
    fit = simstudy.fit(
        simulate(**keys),
        marker=["fev1 ~ time", "log(bmi) ~ time + severe"],
        random={"log(bmi)": "1"},
        centre={"fev1": 70, "log(bmi)": 3},
        association={"fev1": "slope"},
        baseline="weibull",
    )
    study_from_fit(fit, tmp_path / "markers.toml", contrast={"log(bmi)": 0.2})
    study = load_study(tmp_path / "markers.toml")
    assert study.settings.contrast == {"fev1": 10, "log_bmi": 0.2}
    cohort = simulate(study, patients=3000)
    assert_same_hazards(fit, cohort)
    actual, expected = cohort.measurements["log_bmi"], fit.cohort.measurements["bmi"]
    assert np.isnan(actual).mean() == pytest.approx(np.isnan(expected).mean(), abs=0.03)
    parameters = study.estimators["joint"].fit(study.simulate_cohort()).parameters
    truths = study.scenarios[0].generator.truth(parameters)
    assert sorted(truths.values()) == pytest.approx(sorted(fit.estimate))


def test_scenario_from_fit_recovers_start_and_duration_despite_censoring():
    duration = {"distribution": "uniform", "low": 1, "high": 3}
    start = {"distribution": "uniform", "low": 0, "high": 4}
    episode = {"start": start, "duration": duration, "probability": 0.7}
    cohort = simulate(patients=2000, **MODULATOR | {"time_varying.modulator": episode})
    actual = scenario_from_fit(simstudy.fit(cohort, baseline="weibull"))["time_varying.modulator"]
    assert actual["probability"] == pytest.approx(0.7, abs=0.04)
    for table in (actual["start"], actual["duration"]):
        assert np.average(table["values"], weights=table["weights"]) == pytest.approx(2, abs=0.12)


@pytest.mark.parametrize(
    ("term", "has_delayed_entry"),
    [
        ("I(time > start)", False),
        ("I(time > start)", True),
        ("pmax(time - start_days / 365.25, 0)", False),
        ("I(age + time > start_age)", False),
        ("I(time > start & time <= stop)", True),
        ("I(time > start & time <= start + duration)", False),
    ],
)
def test_scenario_from_fit_restores_onsets_that_follow_up_hid(term, has_delayed_entry):
    keys = DELAYED_ENTRY | {"follow_up": 5} if has_delayed_entry else {"visits.gap": 1}
    cohort = simulate(patients=2000, **keys | {"censoring.rate": 0.2})
    rng = np.random.default_rng(1)
    start = cohort.entry_times + np.where(rng.random(2000) < 0.65, rng.uniform(-1, 4, 2000), 99)
    stop = start + rng.uniform(1, 2, 2000)
    start, stop = (np.where(time < cohort.time, time, 99.0) for time in (start, stop))
    age = rng.uniform(6, 30, 2000)
    columns = {"start": start, "stop": stop, "duration": np.where(stop < 99, stop - start, 99.0)}
    columns |= {"start_days": 365.25 * start, "age": age, "start_age": age + start}
    cohort = replace(cohort, covariates=columns, model=None, truth=None)
    fit = simstudy.fit(cohort, marker="fev1 ~ time", hazard=term, baseline="weibull")
    simulated = simulate(**scenario_from_fit(fit) | {"patients": 10_000})
    time = simulated.entry_times + 3
    is_on = Expression.parse(term).evaluate({**simulated.covariates, "time": time}) > 0
    # Three years after entry, 4/5 of the episodes have begun, and 3/10 are in progress.
    expected = 0.65 * (0.3 if "<=" in term else 0.8)
    assert is_on.mean() == pytest.approx(expected, abs=0.04)


def test_scenario_from_fit_keeps_onset_column_that_is_known_at_baseline():
    cohort = simulate(patients=300, covariates={"turn": {"distribution": "normal", "mean": 4}})
    fit = simstudy.fit(cohort, marker="fev1 ~ time + abs(time - turn)", baseline="weibull")
    assert scenario_from_fit(fit)["covariates.turn"]["distribution"] == "quantiles"


@pytest.mark.parametrize("variant", PART_VARIANTS)
def test_study_file_reproduces_each_part(variant, tmp_path):
    study = load_study(build_variant_study(variant))
    fit = simstudy.fit(simulate(study, patients=150), estimator=study.estimators["joint"])
    study_from_fit(fit, tmp_path / "ours.toml")
    simulated = load_study(tmp_path / "ours.toml")
    cohort, joint = simulated.simulate_cohort(), simulated.estimators["joint"]
    parameters = FittedParameters(joint.fit(cohort).parameters, joint)
    expected = fit.summary["estimate"].to_dict()
    assert simulated.scenarios[0].generator.truth(parameters) == pytest.approx(expected)
    assert cohort.censoring.keys() == fit.cohort.censoring.keys()
    assert cohort.measurements.keys() == fit.cohort.measurements.keys()
    if events := cohort.recurrences:
        expected_duration = (fit.cohort.recurrences.end - fit.cohort.recurrences.time).mean()
        assert (events.end - events.time).mean() == pytest.approx(expected_duration)


def test_scenario_from_fit_has_hazards_with_log_sigma_and_frailty():
    keys = RECURRENT | VARIABILITY | {"assoc.recurrent.log_sigma": 0.3, "visits.gap": 0.5}
    options = {"hazard": "age_c", "recurrent": {"hazard": "severe"}, "variability": True}
    fit = simstudy.fit(simulate(patients=100, **keys), baseline="weibull", **options)
    study = load_study(study_from_fit(fit))
    cohort = study.simulate_cohort()
    assert cohort.model.hazard == "age_c"
    expected = fit.summary["estimate"]
    assert cohort.truth.generator.truth(fit.parameters) == pytest.approx(expected.to_dict())
    patient, time = np.arange(20)[:, None], np.array([0.2, 3.3])
    offset, loadings = fit.model.compute_log_hazard("event", cohort.covariates, patient, time)
    effects = cohort.truth.random_effects[:20] / [1, 1, 1, expected["sd.frailty"]]
    fitted = np.exp(offset + np.einsum("itq,iq->it", loadings, effects))
    assert cohort.truth.hazard(patient, time) == pytest.approx(fitted, rel=1e-7)


def test_time_varying_covariate_can_have_name_of_reference_covariate():
    cohort = simulate(patients=200, **MODULATOR)
    paths = {"severe": cohort.covariate_paths["modulator"]}
    cohort = replace(cohort, covariates={}, covariate_paths=paths, model=None, truth=None)
    fit = simstudy.fit(cohort, marker="fev1 ~ time + severe", hazard="severe", baseline="weibull")
    assert_same_hazards(fit, simulate(**scenario_from_fit(fit)), {"severe_": "severe"})


def test_scenario_from_fit_rejects_time_varying_covariate_that_is_no_indicator():
    cohort = simulate(**MODULATOR)
    path = cohort.covariate_paths["modulator"]
    cohort = replace(cohort, covariate_paths={"modulator": replace(path, values=2 * path.values)})
    with pytest.raises(InputError, match="'modulator': it must be 0 or 1"):
        scenario_from_fit(simstudy.fit(cohort, baseline="weibull"))


def test_scenario_from_fit_rejects_unsupported_fits():
    cohort = simulate()
    with pytest.raises(InputError, match="only from a joint fit"):
        scenario_from_fit(simstudy.fit(cohort, estimator="mixed"))
    with pytest.raises(InputError, match="Give its cohort"):
        scenario_from_fit(replace(simstudy.fit(cohort), cohort=None))
