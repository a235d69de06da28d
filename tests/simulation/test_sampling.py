"""Event times, compared with independently coded hazards and survival curves."""

import numpy as np
import pytest
from recording_rng import RecordingRng
from scipy import integrate, stats

from simstudy import InputError, simulate

NO_CENSORING = {"censoring.rate": 0}
BASELINE_ONLY = NO_CENSORING | {
    "assoc.value": 0,
    "hazard": {"age_c": 0, "severe": 0},
    "visits.gap": 9,
}
KNOTS = np.log([0.3, 1.5, 4.0])


def compute_spline_basis(t):
    """Royston and Parmar's basis, on log time that is scaled to the span of the knots."""
    low, middle, high = np.maximum((np.log(t) - KNOTS) / (KNOTS[2] - KNOTS[0]), 0) ** 3
    proportion = (KNOTS[2] - KNOTS[1]) / (KNOTS[2] - KNOTS[0])
    return middle - proportion * low - (1 - proportion) * high


BASELINES = {
    "exponential": ({}, lambda t: 0.08),
    "weibull": ({"rate": 0.05, "shape": 1.7}, lambda t: 0.05 * 1.7 * t**0.7),
    "weibull below 1": ({"intercept": -2, "log_time": -0.6}, lambda t: np.exp(-2) * t**-0.6),
    "gompertz": ({"rate": 0.05, "time": 0.3}, lambda t: 0.05 * np.exp(0.3 * t)),
    "piecewise": (
        {"knots": [1, 3], "rates": [0.2, 0.02, 0.1]},
        lambda t: 0.2 if t <= 1 else 0.02 if t <= 3 else 0.1,
    ),
    "spline": (
        {"shape": 1.3, "knots": [0.3, 1.5, 4.0], "spline1": 4},
        lambda t: 0.08 * 1.3 * t**0.3 * np.exp(4 * compute_spline_basis(t)),
    ),
}


def compute_hinge(t):
    return max(t - 2, 0)


def compute_latent(p, t):
    line = 82 - 0.6 * p["age"] - 8 * p["severe"] + p["u"][0]
    return line + (-3.2 - 1.1 * p["severe"] + p["u"][1]) * t - 0.2 * t**2 - 2 * compute_hinge(t)


def compute_slope(p, t):
    return -3.2 - 1.1 * p["severe"] + p["u"][1] - 0.4 * t - 2 * (t > 2)


def compute_area(p, t):
    line = (compute_latent(p, 0) - 70) * t + compute_slope(p, 0) * t**2 / 2
    return line - 0.2 * t**3 / 3 - compute_hinge(t) ** 2


CURVED = {"I(time**2)": -0.2, "pmax(time - 2, 0)": -2}
ASSOCIATIONS = {
    "value": (-0.045, lambda p, t: compute_latent(p, t) - 70),
    "slope": (-0.1, compute_slope),
    "area": (-0.01, compute_area),
    "lagged": (-0.045, lambda p, t: compute_latent(p, max(t - 0.7, 0)) - 70),
    "shared_intercept": (-0.03, lambda p, t: p["u"][0]),
    "shared_time": (-0.2, lambda p, t: p["u"][1]),
    "value:severe": (-0.06, lambda p, t: (compute_latent(p, t) - 70) * p["severe"]),
    "value:time": (-0.01, lambda p, t: (compute_latent(p, t) - 70) * t),
}


def get_patient(cohort, index):
    age, severe = (cohort.covariates[name][index] for name in ("age_c", "severe"))
    return {"age": age, "severe": severe, "u": cohort.truth.random_effects[index]}


def integrate_reference(function, start, end, breaks=(0.3, 0.7, 1, 1.5, 2, 2.7, 3, 4)):
    """Over s, where t = s^5, for hazards that are unbounded at 0."""
    inner = [index**0.2 for index in breaks if start < index < end] or None
    integrand = lambda s: function(s**5) * 5 * s**4  # noqa: E731
    return integrate.quad(integrand, start**0.2, end**0.2, points=inner, epsabs=1e-11)[0]


def assert_exact_inversion(values, hazard, patients=12):
    """The cumulative hazard is the patient's threshold at an event, and below it otherwise."""
    rng = RecordingRng(1)
    cohort = simulate(patients=patients, **NO_CENSORING, **values).truth.generator.simulate(rng)
    assert cohort.status.any()
    for index, threshold in enumerate(rng.thresholds[0][0]):
        cumulative = integrate_reference(
            lambda t, index=index: hazard(cohort, index, t), 0, cohort.time[index]
        )
        if cohort.status[index]:
            assert cumulative == pytest.approx(threshold, rel=1e-8, abs=1e-9)
        else:
            assert cohort.time[index] == 5
            assert cumulative < threshold


@pytest.mark.parametrize("association", ASSOCIATIONS)
@pytest.mark.parametrize("baseline", BASELINES)
def test_event_times_invert_each_baseline_and_association(baseline, association):
    (keys, h0), (alpha, feature) = BASELINES[baseline], ASSOCIATIONS[association]

    def compute_hazard(cohort, index, t):
        p = get_patient(cohort, index)
        return h0(t) * np.exp(0.035 * p["age"] + 0.55 * p["severe"] + alpha * feature(p, t))

    assoc = {"value": False} | {association: alpha}
    assert_exact_inversion(
        {"baseline": keys, "assoc": assoc, "marker": CURVED, "lag": 0.7}, compute_hazard
    )


def test_event_times_invert_stratified_non_proportional_hazards():
    def compute_hazard(cohort, index, t):
        severe = cohort.covariates["severe"][index]
        h0 = 0.3 * 0.6 * t**-0.4 if severe else 0.08 * 1.5 * t**0.5
        return h0 * np.exp(0.035 * cohort.covariates["age_c"][index] + severe * (0.55 - 0.2 * t))

    baseline = {"shape": 1.5, "shape[1]": 0.6, "rate[1]": 0.3}
    values = {"strata": "severe", "baseline": baseline, "hazard.severe:time": -0.2}
    assert_exact_inversion(values | {"assoc.value": 0}, compute_hazard)


def test_event_times_invert_log_time_effect():
    def compute_hazard(cohort, index, t):
        return 0.08 * (np.exp(0.55) * t**-0.4) ** cohort.covariates["severe"][index]

    assert_exact_inversion(
        {"hazard": {"age_c": 0, "severe:log(time)": -0.4}, "assoc.value": 0}, compute_hazard, 30
    )


def test_event_times_invert_root_of_time_with_strong_association():
    def compute_hazard(cohort, index, t):
        p = get_patient(cohort, index)
        value = compute_latent(p, 0) + compute_slope(p, 0) * t - 6 * np.sqrt(t) - 70
        return 0.08 * np.exp(0.035 * p["age"] + 0.55 * p["severe"] - 0.3 * value)

    assert_exact_inversion(
        {"marker.sqrt(time)": -6, "assoc.value": -0.3}, compute_hazard, patients=40
    )


@pytest.mark.parametrize(
    ("baseline", "cumulative"),
    [
        ({"rate": 0.3, "shape": 0.2}, lambda t: 0.3 * t**0.2),
        ({"rate": 0.3, "shape": 0.05}, lambda t: 0.3 * t**0.05),
        ({"rate": 0.001, "shape": 5}, lambda t: 0.001 * t**5),
        (
            {"knots": [2, 2.0001], "rates": [0.02, 5000, 0.02]},
            lambda t: 0.02 * t + 4999.98 * np.clip(t - 2, 0, 0.0001),
        ),
        ({"rate": 1, "time": -2}, lambda t: (1 - np.exp(-2 * t)) / 2),
    ],
    ids=["shape 0.2", "shape 0.05", "shape 5", "narrow spike", "decaying"],
)
def test_event_times_match_survival_curves_of_extreme_baselines(baseline, cumulative):
    cohort = simulate(patients=20_000, baseline=baseline, **BASELINE_ONLY)
    assert (cohort.time > 0).all()
    assert (cohort.time[cohort.status == 0] == 5).all()
    risk = -np.expm1(-cumulative(5))
    assert stats.binomtest(int(cohort.status.sum()), len(cohort), risk).pvalue > 0.001
    uniform = -np.expm1(-cumulative(cohort.time[cohort.status == 1])) / risk
    assert stats.kstest(uniform, "uniform").pvalue > 0.001


@pytest.mark.parametrize("shape", [0.5, 1 / 3, 0.1, 0.9])
@pytest.mark.parametrize("source", ["extra_hazard", "term"])
def test_integrable_singularity_at_zero_matches_weibull(shape, source):
    def compute_log_hazard(time, latent, covariates):
        return np.log(shape) + (shape - 1) * np.log(time)

    keys = {"baseline.rate": 0.3, "extra_hazard": compute_log_hazard}
    if source == "term":
        keys = {"baseline.rate": 0.3 * shape, "hazard.log(time)": shape - 1}
    cohort = simulate(patients=4000, **BASELINE_ONLY, **keys)
    for time in (0.01, 1, 5):
        expected = -np.expm1(-0.3 * time**shape)  # 25.9% by time 1
        assert cohort.truth.risk(0, 0, time) == pytest.approx(expected, rel=1e-7)
        event_count = np.count_nonzero((cohort.status == 1) & (cohort.time <= time))
        assert stats.binomtest(event_count, len(cohort), expected).pvalue > 0.001


def test_risk_integrates_narrow_spike():
    spike = {"hazard.exp(-((time - 2.5) / 0.001)**2)": 9}
    cohort = simulate(patients=2, **BASELINE_ONLY, **spike)
    spike_integral = integrate.quad(lambda t: np.exp(9 * np.exp(-((t / 0.001) ** 2))), -0.01, 0.01)[
        0
    ]
    assert cohort.truth.risk(0, 0, 5) == pytest.approx(
        -np.expm1(-0.08 * (4.98 + spike_integral)), rel=1e-8
    )


def test_risk_handles_patient_specific_change_points():
    change_point = {"distribution": "uniform", "low": 1, "high": 4, "hidden": True}
    keys = {"covariates.turn": change_point, "marker.pmax(time - turn, 0)": -5, "assoc.slope": -0.2}
    cohort = simulate(patients=300, **keys)
    assert "turn" not in cohort.covariates
    for index in range(5):
        p, change_point = get_patient(cohort, index), cohort.truth.covariates["turn"][index]

        def compute_hazard(t, p=p, change_point=change_point):
            value = (
                compute_latent(p, 0) + compute_slope(p, 0) * t - 5 * max(t - change_point, 0) - 70
            )
            association_terms = -0.045 * value - 0.2 * (
                compute_slope(p, 0) - 5 * (t > change_point)
            )
            return 0.08 * np.exp(0.035 * p["age"] + 0.55 * p["severe"] + association_terms)

        risk = cohort.truth.risk(np.arange(300), 0, 5)[index]
        assert risk == pytest.approx(
            -np.expm1(-integrate_reference(compute_hazard, 0, 5, [change_point])), rel=1e-8
        )


def test_competing_events_and_risks_match_cumulative_incidence():
    baseline = {"transplant": {"rate": 0.02, "shape": 2}, "death": {"rate": 0.1}}
    cohort = simulate(
        patients=20_000, causes=["transplant", "death"], baseline=baseline, **BASELINE_ONLY
    )

    def compute_survival(t):
        return np.exp(-0.02 * t**2 - 0.1 * t)

    hazards = {"transplant": lambda t: 0.04 * t, "death": lambda t: 0.1}
    for status, (cause, hazard) in enumerate(hazards.items(), 1):
        for end in (1, 3, 5):
            risk = integrate_reference(
                lambda t, hazard=hazard: hazard(t) * compute_survival(t), 0, end
            )
            count = np.count_nonzero((cohort.status == status) & (cohort.time <= end))
            assert stats.binomtest(count, len(cohort), risk).pvalue > 0.001
        starts = np.linspace(0.5, 4, 30)  # the last windows reach past follow-up
        density = lambda t, hazard=hazard: hazard(t) * compute_survival(t)  # noqa: E731
        expected = [
            integrate_reference(density, start, start + 3) / compute_survival(start)
            for start in starts
        ]
        assert cohort.truth.risk(7, starts, 3, cause) == pytest.approx(expected, rel=1e-7)
    assert cohort.truth.risk(0, 1, 2) == pytest.approx(
        1 - compute_survival(3) / compute_survival(1)
    )


def test_hazard_is_divided_equally_among_causes():
    cohort = simulate(causes=["transplant", "death"], patients=5)
    p = get_patient(cohort, 3)
    value = compute_latent(p, 0) + 2 * compute_slope(p, 0) - 70
    total = 0.08 * np.exp(0.035 * p["age"] + 0.55 * p["severe"] - 0.045 * value)
    assert cohort.truth.hazard(3, 2) == pytest.approx(total)
    assert cohort.truth.hazard(3, 2, "death") == pytest.approx(total / 2)


def test_latent_state_matches_hand_calculation():
    def simulate_patient(age_c, u, **values):
        covariates = {"age_c": lambda *_: [age_c], "severe": lambda *_: [1]}
        keys = {"covariates": covariates, "random_effects": lambda *_: [u]}
        return simulate(patients=1, **keys, **values).truth

    assert simulate_patient(2, [-3, -0.5]).latent(0, 2) == pytest.approx(60.2)
    constant_at_55 = simulate_patient(5, [-16, 4.3])
    assert constant_at_55.hazard(0, 0.5) == pytest.approx(0.324, abs=5e-4)
    assert constant_at_55.risk(0, 0, 1) == pytest.approx(0.277, abs=5e-4)


def test_delayed_entry_selects_event_free_patients():
    entry = {"distribution": "uniform", "low": 0, "high": 10}
    keys = BASELINE_ONLY | {"hazard": {"age_c": 0, "severe": 1}, "baseline.shape": 1.2}
    cohort = simulate(patients=20_000, entry=entry, **keys)
    assert len(cohort) == 20_000
    assert (cohort.time > cohort.entry).all()
    assert (cohort.visit_time == cohort.entry).all()
    rate = 0.08 * np.exp(cohort.covariates["severe"])
    mild, severe = (
        integrate_reference(lambda t, r=r: np.exp(-r * t**1.2), 0, 10) for r in (0.08, 0.08 * np.e)
    )
    proportion = 0.35 * severe / (0.35 * severe + 0.65 * mild)
    assert (
        stats.binomtest(int(cohort.covariates["severe"].sum()), 20_000, proportion).pvalue > 0.001
    )
    expected = (rate * (cohort.time**1.2 - cohort.entry**1.2)).sum()
    assert cohort.status.sum() == pytest.approx(expected, abs=3.3 * np.sqrt(expected))


def test_simulate_rejects_entry_proportion_below_minimum():
    with pytest.raises(InputError, match="event-free at entry"):
        simulate(entry={"distribution": "uniform", "low": 90, "high": 99}, baseline={"rate": 5})
