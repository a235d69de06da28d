"""Several markers, time-varying covariates and clusters, compared with independent formulas."""

import math

import numpy as np
import pytest
from recording_rng import RecordingRng
from scipy import integrate, stats

from simstudy import InputError, simulate
from simstudy.core.fitted_parameters import FittedParameters
from simstudy.core.model import Model
from simstudy.estimators.joint import Joint

TWO_MARKERS = {
    "response": ["fev1", "bmi"],
    "marker.bmi": {"intercept": 21, "time": -0.2, "severe": -1},
    "sd.bmi": {"intercept": 2.5, "time": 0.3},
    "corr.fev1.intercept.bmi.intercept": 0.5,
    "corr.bmi.time.fev1.time": 0.4,
    "sigma": {"fev1": 6, "bmi": 0.8},
    "centre": {"fev1": 70, "bmi": 20},
    "assoc.bmi.value": -0.15,
}
MODULATOR = {
    "time_varying.modulator.start": {"distribution": "uniform", "low": -1, "high": 4},
    "time_varying.modulator.probability": 0.7,
    "marker.modulator": 5,
    "hazard.modulator": -0.5,
}
START = {"covariates.start": {"distribution": "uniform", "low": -1, "high": 4}}
KNOWN_SWITCH = START | {
    "time_varying.modulator.start": "start",
    "time_varying.modulator.duration": 1.5,
}
ENTRY = {"entry": {"distribution": "uniform", "low": 0, "high": 2}}
NO_EVENTS = {"baseline.rate": 0, "censoring.rate": 0}


class ReferencePatient:
    """One patient under `TWO_MARKERS`, with a term that is 1 for 1.5 years from `start`."""

    def __init__(self, cohort, index):
        self.age, self.severe = (cohort.covariates[name][index] for name in ("age_c", "severe"))
        self.start = cohort.covariates["start"][index] + cohort.entry_times[index]
        self.u = cohort.truth.random_effects[index]

    def is_treated(self, t):
        return self.start <= t < self.start + 1.5

    def compute_fev1(self, t):
        level = 82 - 0.6 * self.age - 8 * self.severe + self.u[0] + 5 * self.is_treated(t)
        return level + (-3.2 - 1.1 * self.severe + self.u[1]) * t

    def compute_bmi(self, t):
        return 21 - self.severe + self.u[2] + (self.u[3] - 0.2) * t + self.is_treated(t)

    def compute_bmi_area(self, t):
        treated_time = np.clip(self.start + 1.5, 0, t) - np.clip(self.start, 0, t)
        return (1 - self.severe + self.u[2]) * t + (self.u[3] - 0.2) * t**2 / 2 + treated_time

    def compute_hazard(self, t):
        covariates = 0.035 * self.age + (0.55 - 0.2 * t) * self.severe - 0.5 * self.is_treated(t)
        fev1 = -0.045 * (self.compute_fev1(t) - 70) - 0.02 * (self.compute_fev1(max(t - 1, 0)) - 70)
        bmi = -0.15 * (self.compute_bmi(t) - 20) - 0.03 * self.compute_bmi_area(t)
        effects = -0.5 * (self.u[3] - 0.2) + 0.1 * self.u[2]
        return 0.15 * 1.3 * t**0.3 * math.exp(covariates + fev1 + bmi + effects)

    def integrate(self, function, start, end):
        breaks = [t for t in (1, *(self.start + np.array([0, 1, 1.5, 2.5]))) if start < t < end]
        return integrate.quad(function, start, end, points=breaks or None, epsabs=1e-11)[0]


def build_reference_keys(term):
    return TWO_MARKERS | {
        f"marker.{term}": 5,
        f"marker.bmi.{term}": 1,
        f"hazard.{term}": -0.5,
        "hazard.severe:time": -0.2,
        "assoc.fev1.lagged": -0.02,
        "assoc.bmi.area": -0.03,
        "assoc.bmi.slope": -0.5,
        "assoc.bmi.shared_intercept": 0.1,
        "baseline.rate": 0.15,
        "baseline.shape": 1.3,
        "censoring.rate": 0,
    }


def assert_thresholds_reached(cumulatives, thresholds, has_event):
    assert 0 < has_event.sum() < len(has_event)
    assert cumulatives[has_event] == pytest.approx(thresholds[has_event], rel=1e-7, abs=1e-9)
    assert (cumulatives[~has_event] < thresholds[~has_event]).all()


def simulate_recording(**keys):
    rng = RecordingRng(1)
    return simulate(**keys).truth.generator.simulate(rng), rng.thresholds


def get_truths(keys, names, estimator=None):
    return simulate(patients=1, **keys).truth.generator.truth(FittedParameters(names, estimator))


@pytest.mark.parametrize(
    ("keys", "term"),
    [(KNOWN_SWITCH, "modulator"), (START, "I(time > start & time < start + 1.5)")],
)
def test_event_times_invert_cumulative_hazard(keys, term):
    cohort, thresholds = simulate_recording(patients=30, **keys, **build_reference_keys(term))
    patients = [ReferencePatient(cohort, index) for index in range(30)]
    cumulatives = [
        p.integrate(p.compute_hazard, 0, t) for p, t in zip(patients, cohort.time, strict=True)
    ]
    assert_thresholds_reached(np.array(cumulatives), thresholds[0][0], cohort.status > 0)


@pytest.mark.parametrize("conditional_on_entry", [False, True])
def test_latent_values_paths_and_risks_match_reference_with_delayed_entry(conditional_on_entry):
    keys = KNOWN_SWITCH | ENTRY | build_reference_keys("modulator")
    cohort = simulate(patients=12, conditional_on_entry=conditional_on_entry, **keys)
    for index in range(12):
        patient, times = ReferencePatient(cohort, index), np.linspace(0, cohort.time[index], 9)
        truth, path = cohort.truth, cohort.covariate_paths["modulator"]
        assert truth.latent(index, times) == pytest.approx([*map(patient.compute_fev1, times)])
        assert truth.latent(index, times, "bmi") == pytest.approx(
            [*map(patient.compute_bmi, times)]
        )
        assert path.evaluate(index, times).tolist() == [*map(patient.is_treated, times)]
        expected = -math.expm1(-patient.integrate(patient.compute_hazard, 1, 4))
        assert truth.risk(index, 1, 3) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("keys", "term"),
    [
        (
            KNOWN_SWITCH | {"time_varying.modulator.duration": 1e-3},
            "modulator",
        ),
        (START, "I(time > start & time < start + 0.001)"),
    ],
)
def test_narrow_interval_between_quadrature_nodes_is_integrated(keys, term):
    hazard = {"age_c": 0, "severe": 0, f"death.{term}": math.log(1001)}
    causes = ["transplant", "death"]
    cohort = simulate(patients=20, causes=causes, hazard=hazard, assoc={"value": 0}, **keys)
    start = cohort.covariates["start"]
    assert ((start > 0) | (start < -1e-3)).all()
    expected = -np.expm1(-0.08 * 5 - 0.04 * (start > 0))
    risks = [cohort.truth.risk(np.arange(20), 0, 5, cause) for cause in (None, *causes)]
    assert risks[0] == pytest.approx(expected, rel=1e-8)
    assert risks[1] + risks[2] == pytest.approx(expected, rel=1e-7)


def test_dropout_depends_on_last_observed_and_latent_values():
    dropout = {"observed": -0.03, "value": -0.02, "bmi.observed": -0.2}
    keys = TWO_MARKERS | NO_EVENTS | KNOWN_SWITCH | {"marker.modulator": 5}
    keys |= {"assoc.dropout": dropout, "measurement.bmi": {"missing": 0.5, "absent": 0.3}}
    cohort, thresholds = simulate_recording(patients=25, visits={"gap": 1}, **keys)
    cumulatives = np.zeros(25)
    for index in range(25):
        patient, visits = ReferencePatient(cohort, index), cohort.visits.query(f"id == {index + 1}")
        ends = [*visits.time[1:], cohort.dropout_time[index]]
        for start, end, fev1, bmi in zip(
            visits.time, ends, visits.fev1, visits.bmi.ffill().fillna(20), strict=True
        ):
            rate = 0.1 * math.exp(-0.03 * (fev1 - 70) - 0.2 * (bmi - 20))
            cumulatives[index] += rate * patient.integrate(
                lambda t, p=patient: math.exp(-0.02 * (p.compute_fev1(t) - 70)), start, end
            )
    assert_thresholds_reached(cumulatives, thresholds[1], cohort.dropout)
    expected = {
        "assoc.dropout.fev1.observed": -0.03,
        "assoc.dropout.fev1.value": -0.02,
        "assoc.dropout.bmi.observed": -0.2,
        "assoc.dropout.bmi.value": 0,
    }
    assert get_truths(keys, expected) == expected


def test_random_effects_errors_and_missingness_have_stated_distributions():
    measurement = {"bmi": {"missing": 0.3, "absent": 0.2}}
    keys = TWO_MARKERS | NO_EVENTS | {"measurement": measurement, "visits.gap": 0.5}
    cohort = simulate(patients=20_000, **keys)
    u = cohort.truth.random_effects
    assert u.std(axis=0) == pytest.approx([15, 2, 2.5, 0.3], rel=0.02)
    correlations = np.corrcoef(u.T)[np.triu_indices(4, 1)]
    assert correlations == pytest.approx([0.2, 0.5, 0, 0, 0.4, 0], abs=0.03)
    for name, sigma in TWO_MARKERS["sigma"].items():
        latent = cohort.truth.latent(cohort.visit_patient, cohort.visit_time, name)
        assert np.nanstd(cohort.measurements[name] - latent) == pytest.approx(sigma, rel=0.01)
    counts = cohort.visits.groupby("id").bmi.count()
    assert (counts == 0).mean() == pytest.approx(0.2, abs=0.012)
    assert counts[counts > 0].mean() == pytest.approx(7, abs=0.05)


def test_marker_schedules_are_merged_without_empty_visits():
    measurement = {"fev1.absent": 0.5, "bmi.schedule.times": [1, 2.5]}
    keys = TWO_MARKERS | NO_EVENTS | {"measurement": measurement, "visits.times": [1, 2]}
    patterns = {
        tuple(zip(visits.time, visits.fev1.notna(), visits.bmi.notna(), strict=True))
        for _, visits in simulate(patients=30, **keys).visits.groupby("id")
    }
    assert patterns == {
        ((0, True, True), (1, True, True), (2, True, False), (2.5, False, True)),
        ((0, False, True), (1, False, True), (2.5, False, True)),
    }


def test_missed_visits_ignore_unobserved_values():
    missed = {"depends_on": "observed", "strength": -5, "probability": 0.3}
    keys = TWO_MARKERS | NO_EVENTS | {"measurement.fev1.absent": 0.5, "missed": missed}
    counts = simulate(patients=2000, **keys).visits.groupby("id").count()
    assert counts.bmi[counts.fev1 == 0].mean() == pytest.approx(1 + 19 * 0.7, abs=0.25)


def test_switch_times_have_stated_distribution():
    path = simulate(patients=5000, **MODULATOR, **NO_EVENTS).covariate_paths["modulator"]
    proportions = path.evaluate(np.arange(5000)[:, None], np.array([0, 5])).mean(axis=0)
    assert proportions == pytest.approx([0.7 / 5, 0.7], abs=0.025)
    assert stats.kstest(path.list_changes()[1], stats.uniform(0, 4).cdf).pvalue > 1e-3


def test_paths_and_fixed_columns_end_with_follow_up():
    columns = {"time_varying.modulator.fixed_columns": ["at_entry", "ever"], "dropout": True}
    cohort = simulate(patients=300, **KNOWN_SWITCH, **ENTRY, **columns)
    start, path = cohort.covariates["start"] + cohort.entry, cohort.covariate_paths["modulator"]
    assert (start > cohort.time).any()
    assert (path.time <= cohort.time[path.patient_index]).all()
    assert (cohort.covariates["modulator_ever"] == (start <= cohort.time)).all()
    assert (cohort.covariates["modulator_at_entry"] == (start <= cohort.entry)).all()


def test_cluster_effect_is_shared_and_calibration_averages_over_it():
    covariates = {
        "site": {"distribution": "discrete", "values": [1, 2, 3]},
        "effect": {"distribution": "normal", "by": "site", "hidden": True},
    }
    keys = {"hazard.effect": 1, "visits.gap": 9}
    cohort = simulate(patients=50, covariates=covariates, **keys)
    pairs = set(zip(cohort.covariates["site"], cohort.truth.covariates["effect"], strict=True))
    assert len(pairs) == len({effect for _, effect in pairs}) == 3
    independent = covariates | {"effect": {"distribution": "normal"}}
    expected = simulate(patients=1, covariates=independent, **keys).truth.generator
    proportion = cohort.truth.generator.compute_proportions()["events"]
    assert proportion == pytest.approx(expected.compute_proportions()["events"], abs=0.01)


def test_default_model_is_true_model_and_every_parameter_has_its_key_as_truth():
    keys = TWO_MARKERS | MODULATOR | {"hazard.severe:time": 0.1, "marker.fev1.time": -2}
    cohort = simulate(patients=150, **keys)
    assert cohort.model == Model(
        ("fev1 ~ time + age_c + severe + time:severe + modulator", "bmi ~ time + severe"),
        "age_c + severe + modulator + severe:time",
        {"fev1": "time", "bmi": "time"},
        {"fev1": 70, "bmi": 20},
    )
    names = Joint(baseline="exponential").fit(cohort, None).parameters
    truths = get_truths(keys, names)
    assert list(truths) == list(names)
    expected = {
        "marker.fev1.time": -2,
        "marker.fev1.modulator": 5,
        "marker.bmi.time": -0.2,
        "sigma.bmi": 0.8,
        "sd.bmi.time": 0.3,
        "corr.fev1.intercept.fev1.time": 0.2,
        "corr.fev1.intercept.bmi.intercept": 0.5,
        "corr.fev1.time.bmi.time": 0.4,
        "corr.fev1.time.bmi.intercept": 0,
        "baseline.intercept": math.log(0.08),
        "hazard.modulator": -0.5,
        "hazard.severe:time": 0.1,
        "assoc.fev1.value": -0.045,
        "assoc.bmi.value": -0.15,
    }
    assert {name: truths[name] for name in expected} == pytest.approx(expected)


BMI_TRUTHS = {
    "marker.intercept": 21,
    "marker.time": -0.2,
    "marker.severe": -1,
    "sigma": 0.8,
    "sd.intercept": 2.5,
    "sd.time": 0.3,
    "corr.intercept.time": 0,
    "hazard.age_c": 0.035,
    "hazard.severe": 0.55,
    "assoc.value": -0.15,
}


def test_one_marker_fit_is_scored_against_that_marker():
    names, estimator = [*BMI_TRUTHS, "baseline.intercept"], Joint(marker="bmi ~ time + severe")
    assert get_truths(TWO_MARKERS, names, estimator) == BMI_TRUTHS
    assert "baseline.intercept" in get_truths(TWO_MARKERS | {"assoc.value": 0}, names, estimator)


@pytest.mark.parametrize("estimator", [None, Joint(marker="log(bmi) ~ time + severe")])
def test_unidentified_or_transformed_marker_has_no_truths(estimator):
    assert get_truths(TWO_MARKERS, BMI_TRUTHS, estimator) == {}


def test_cause_specific_keys_override_common_keys_by_marker():
    keys = TWO_MARKERS | {"causes": ["transplant", "death"], "assoc.fev1.value": -0.01}
    keys |= {"assoc.death.value": -0.02, "assoc.transplant.bmi.value": -0.3}
    expected = {
        "assoc.transplant.fev1.value": -0.01,
        "assoc.transplant.bmi.value": -0.3,
        "assoc.death.fev1.value": -0.02,
        "assoc.death.bmi.value": -0.15,
    }
    assert get_truths(keys, expected) == expected


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (["modulator_at_entry"], {"modulator_at_entry": -0.5}),
        (["modulator_ever"], {"modulator_ever": -0.5}),
        (["modulator", "modulator_ever"], {"modulator": -0.5}),
        (["modulator_at_entry", "modulator_ever"], {}),
    ],
)
def test_fixed_column_is_scored_only_where_it_replaces_the_covariate(terms, expected):
    keys = MODULATOR | {"time_varying.modulator.fixed_columns": ["at_entry", "ever"]}
    truths = get_truths(keys, ["assoc.value", *(f"hazard.{term}" for term in terms)])
    assert truths == {"assoc.value": -0.045} | {f"hazard.{k}": v for k, v in expected.items()}


def test_slope_has_no_truth_without_the_time_varying_covariate():
    names = [
        "marker.intercept",
        "marker.time",
        "marker.age_c",
        "marker.severe",
        "marker.time:severe",
    ]
    assert list(get_truths(MODULATOR, names)) == names[2:]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"response": ["fev1", "fev1"]}, "different markers"),
        ({"response": ["fev1", "time"]}, "response: 'time' cannot be a name"),
        (
            {"response": ["fev1", "bmi"]},
            "sigma: give a value for each marker: sigma.fev1, sigma.bmi",
        ),
        (TWO_MARKERS | {"centre": 70}, "centre: give a value for each marker"),
        (TWO_MARKERS | {"sigma": {"fev1": 6, "bmi": -1}}, "sigma: .* greater than or equal to 0"),
        (TWO_MARKERS | {"sd.bmi": {}}, "sd.bmi"),
        (TWO_MARKERS | {"marker.bim.time": 1}, "no marker, cause or process 'bim'.*bmi"),
        (TWO_MARKERS | {"corr.fev1.time.bmi.severe": 0.1}, "not a pair"),
        (TWO_MARKERS | {"measurement.bim.missing": 0.1}, "measurement.bim: .*bmi"),
        (TWO_MARKERS | {"measurement.fev1.schedule.gap": 1}, "in `visits`"),
        (TWO_MARKERS | {"analysis.random.bim": "1"}, "analysis: .*'bim'"),
        (TWO_MARKERS | {"assoc.bim.value": 1}, "assoc.bim.value: .*'bmi'"),
        ({"marker.time": 0, "marker.fev1.time": -1}, "marker.time is the same parameter"),
        (TWO_MARKERS | {"corr.fev1.time.bmi.time": 0}, "is the same parameter"),
        (TWO_MARKERS | {"hazard.bmi": 1}, "no covariate 'bmi'"),
        ({"time_varying.severe.start.distribution": "normal"}, "'severe' is in use"),
        ({"time_varying.modulator.probability": 0.5}, "start: this key is required"),
        (MODULATOR | {"time_varying.modulator.probability": 2}, "from 0 to 1"),
        (MODULATOR | {"time_varying.modulator.probability": "sever"}, "no covariate 'sever'"),
        (MODULATOR | {"time_varying.modulator.duration.distribution": "normal"}, "non-negative"),
        (MODULATOR | {"strata": "modulator"}, "discrete covariate"),
        ({"covariates.x": {"distribution": "normal", "by": "age_c"}}, "discrete covariate"),
        (ENTRY | {"covariates.x": {"distribution": "normal", "by": "severe"}}, "conditional_on"),
    ],
)
def test_invalid_keys_are_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        simulate(**keys)
