"""Which parameters have a true value under each type of misspecification."""

import math
import re

import numpy as np
import pytest
from variants import VARIANTS, build_variant_study

import simstudy
from simstudy import load_study, simulate
from simstudy.core.fitted_parameters import FittedParameters
from simstudy.estimators.joint import Joint

MARKER = {
    "marker.intercept": 82,
    "marker.time": -3.2,
    "marker.age_c": -0.6,
    "marker.severe": -8,
    "marker.time:severe": -1.1,
}
VARIANCES = {"sigma": 6, "sd.intercept": 15, "sd.time": 2, "corr.intercept.time": 0.2}
BASELINE = {"baseline.intercept": math.log(0.08), "baseline.log_time": 0}
EVENT = BASELINE | {"hazard.age_c": 0.035, "hazard.severe": 0.55, "assoc.value": -0.045}
REFERENCE = MARKER | VARIANCES | EVENT
HIDDEN = {"covariates.x": {"distribution": "normal", "hidden": True}}
SITE = {"covariates.site": {"distribution": "categorical", "levels": ["a", "b"]}}
CAUSES = {"causes": ["transplant", "death"]}


def get_truths(keys, names=REFERENCE, estimator=None):
    return simulate(patients=1, **keys).truth.generator.truth(FittedParameters(names, estimator))


@pytest.mark.parametrize(
    ("keys", "omitted"),
    [
        ({}, []),
        ({"random_effects.distribution": "skewed", "errors.serial": 0.5, "dropout": True}, []),
        ({"marker.I(time**2)": 0}, []),
        ({"marker.I(time**2)": -0.5}, ["marker.intercept", "marker.time"]),
        ({"marker.severe:pmax(time - 2.5, 0)": -1}, set(MARKER) - {"marker.age_c"}),
        ({"sd.I(time**2)": 0.3}, ["sd.intercept", "sd.time", "corr.intercept.time"]),
        ({"errors.level": 0.02}, ["sigma"]),
        (HIDDEN | {"hazard.x": 1}, BASELINE),
        (HIDDEN | {"marker.x": 5}, ["marker.intercept", "sd.intercept", "corr.intercept.time"]),
        (HIDDEN | {"marker.time:x": 1}, ["marker.time", "sd.time", "corr.intercept.time"]),
        ({"hazard.severe:time": -0.2}, [*BASELINE, "hazard.severe"]),
        ({"assoc.value:time": 0.01}, EVENT),
        ({"assoc.value:severe": 0.01}, EVENT),
        ({"assoc.slope": -0.1}, EVENT),
        ({"baseline.time": 0.1}, BASELINE),
        ({"baseline": {"knots": [2], "rates": [0.1, 0.2]}}, BASELINE),
        ({"strata": "severe", "baseline.shape[1]": 2}, BASELINE),
        (CAUSES, []),
        (CAUSES | {"assoc.death.value": -0.02}, EVENT),
        (CAUSES | {"hazard.death.severe": 0}, [*BASELINE, "hazard.severe"]),
        (CAUSES | {"baseline.death.shape": 2}, BASELINE),
        ({"extra_hazard": lambda time, latent, covariates: 0 * time}, EVENT),
        ({"extra_curve": lambda time, covariates: 0 * time}, [*MARKER, *list(VARIANCES)[1:]]),
        ({"truths.sigma": False}, ["sigma"]),
    ],
)
def test_truth_omits_only_changed_estimands(keys, omitted):
    assert get_truths(keys) == pytest.approx(
        {k: v for k, v in REFERENCE.items() if k not in omitted}
    )


def test_truth_is_zero_for_absent_terms():
    extra = ["marker.I(time**2)", "assoc.slope", "assoc.value:severe", "baseline.spline1"]
    assert get_truths({}, [*REFERENCE, *extra]) == pytest.approx(
        REFERENCE | dict.fromkeys(extra, 0)
    )
    assert get_truths({"sd.time": 0}, VARIANCES) == {"sigma": 6, "sd.intercept": 15, "sd.time": 0}
    assert get_truths({"assoc.value": 0}, ["assoc.area"]) == {"assoc.area": 0}


def test_truth_omits_unknown_names():
    assert get_truths(
        {}, [*EVENT, "rmse", "assoc.mine", "hazard.first", "baseline.x"]
    ).keys() == set(EVENT)


def test_truth_ignores_factor_order_and_spacing():
    names = [*list(MARKER)[:-1], "marker.severe:time", "marker.pmax(time-2,0)"]
    actual = get_truths({"marker.pmax(time - 2, 0)": -2, "marker.severe:time": -1.5}, names)
    assert [actual[name] for name in names[-2:]] == [-1.5, -2]


def test_truth_omits_margins_of_omitted_term():
    assert get_truths({}, list(MARKER)[:-1]) == {
        "marker.intercept": 82,
        "marker.age_c": -0.6,
        "marker.severe": -8,
    }
    assert get_truths({}, ["hazard.age_c", "hazard.severe"]) == {}  # no longer adjusted for FEV1


def test_truth_omits_recoded_columns():
    rest = ["marker.intercept", "marker.time", "marker.age_c", "marker.severe"]
    assert "marker.I(time * severe)" not in get_truths({}, [*rest, "marker.I(time * severe)"])
    assert "marker.site[a]" not in get_truths(
        SITE | {"marker.site[b]": 3}, [*MARKER, "marker.site[a]"]
    )
    by_site = ["marker.intercept", "marker.time:site[a]", "marker.time:site[b]"]
    assert get_truths(SITE, by_site) == {}
    age = {"covariates.age": {"distribution": "formula", "value": "age_c + 15"}}
    assert "hazard.age" not in get_truths(age, ["assoc.value", "hazard.age", "hazard.severe"])


def test_truth_infers_unreported_terms_from_formulas():
    subset = ["marker.time", "sd.time", "assoc.value"]
    assert get_truths({}, subset) == {name: REFERENCE[name] for name in subset}
    linear = {"marker.I(time**2)": -1, "analysis.marker": "fev1 ~ time*severe + age_c"}
    assert "marker.time" not in get_truths(linear, subset)


def test_truth_uses_estimator_options():
    assert get_truths({}, estimator=Joint(marker="log(fev1) ~ time*severe + age_c")) == {}
    assert get_truths({}, estimator=Joint(centre=0)).keys() == REFERENCE.keys() - BASELINE.keys()
    lagged, names = {"assoc": {"value": False, "lagged": -0.04}, "lag": 2}, ["assoc.lagged"]
    assert get_truths(lagged, names, Joint(association="lagged", lag=2)) == {"assoc.lagged": -0.04}
    assert get_truths(lagged, names, Joint(association="lagged", lag=1)) == {}
    piecewise = {"baseline": {"knots": [2], "piece1": -3, "piece2": -2}}
    names = [*list(EVENT)[2:], "baseline.piece1", "baseline.piece2"]
    assert (
        get_truths(piecewise, names, Joint(baseline="piecewise", knots=[2.0]))["baseline.piece2"]
        == -2
    )
    assert "baseline.piece2" not in get_truths(
        piecewise, names, Joint(baseline="piecewise", knots=1)
    )


def test_truth_of_dropout_and_visits_requires_matching_model():
    names = ["baseline.dropout.intercept", "assoc.dropout.value"]
    assert list(get_truths({"dropout.strength": -0.1}, names).values()) == [math.log(0.1), -0.1]
    assert list(get_truths({"dropout": True}, names).values()) == [math.log(0.1), 0]
    assert get_truths({"dropout.depends_on": "observed"}, names) == {}
    names, informative = (
        ["baseline.visits.intercept", "assoc.visits.value"],
        {"visits.strength": -0.02},
    )
    thinned = get_truths(informative | {"missed.probability": 0.25}, names)
    assert list(thinned.values()) == pytest.approx([math.log(3), -0.02])
    assert get_truths(informative | {"missed.depends_on": "latent"}, names) == {}
    assert get_truths(informative | {"visits.timing": "both"}, names) == {}


@pytest.mark.parametrize("variant", [x for x in VARIANTS if not re.search("four|cluster", x)])
def test_joint_fit_recovers_truths_of_each_variant(variant):
    study = load_study(build_variant_study(variant))
    joint, generator = study.estimators["joint"], study.scenarios[0].generator
    fit = joint.fit(simulate(generator, patients=2000).remove_truth())
    expected = generator.truth(FittedParameters(fit.parameters, joint))
    assert list(expected) == list(fit.parameters)
    distance = (fit.summary["estimate"] - list(expected.values())) / fit.summary["se"]
    assert distance.abs().max() < 4.2, distance  # 1 chance in 100, over all 350 comparisons


@pytest.mark.parametrize(
    "keys",
    [
        {"marker.I(time > 0):I(age_c > 5)": 3},
        {"marker.I(time > 1)": -2, "marker.I(time > 1):severe": 1},
        {"marker.I(age_c > 5):I(time**2)": 1, "marker.I(age_c > 5)[FALSE]:I(time**2)": 2},
        {"marker.poly(log1p(time), 2, raw=TRUE)": [1, 2], "marker.scale(exp(age_c), 1, 1e6)": 1},
    ],
)
def test_default_formula_has_exactly_the_true_columns(keys):
    cohort = simstudy.simulate(patients=100, **keys)
    fit = simstudy.fit(cohort, estimator="mixed")
    names = [name for name in fit.parameters if name.startswith("marker.")]
    truths = cohort.truth.generator.truth(names)
    expected = [82, -3.2, -0.6, -8, -1.1, *np.hstack(list(keys.values()))]
    assert sorted(truths[name] for name in names) == sorted(expected)


def test_truth_omits_causes_that_the_scenario_lacks():
    names = [*EVENT, "baseline.death.intercept", "hazard.death.age_c", "assoc.death.value"]
    assert get_truths({}, names) == pytest.approx(EVENT)
