"""Each variant of the joint model, with a scenario in which it is correctly specified."""

SPLINE = "ns(time, knots=[1.5, 3], bounds=[0, 5])"
HINGE = "pmax(time - 2, 0)"
KNOTS = [0.2, 1.5, 3.0, 4.8]
INFORMATIVE = {"visits.gap": 1, "dropout.share": 0.4, "dropout.strength": -0.15}
BOTH_TERMS = {"dropout": {"association": "observed, value"}}
TWO_MARKERS = {
    "response": ["fev1", "bmi"],
    "marker.bmi": {"intercept": 21, "time": -0.2, "severe": -1},
    "sd.bmi": {"intercept": 2.5, "time": 0.3},
    "sigma": {"fev1": 6, "bmi": 0.8},
    "centre": {"fev1": 70, "bmi": 20},
    "assoc.bmi.value": -0.15,
}
CORRELATED_MARKERS = TWO_MARKERS | {
    "corr.fev1.intercept.bmi.intercept": 0.5,
    "corr.fev1.time.bmi.time": 0.4,
}
START = {"distribution": "uniform", "low": -1, "high": 5}
MODULATOR = {
    "time_varying.modulator": {"start": START, "probability": 0.7},
    "marker.modulator": 5,
    "hazard.modulator": -0.5,
}
CLUSTERS = {
    "covariates.site": {"distribution": "discrete", "values": list(range(50))},
    "covariates.urban": {"distribution": "bernoulli", "by": "site"},
    "covariates.site_effect": {"distribution": "normal", "by": "site", "hidden": True},
    "marker.urban": 2,
    "marker.site_effect": 5,
}
CAUSES = ["transplant", "death"]
ENTRY = {"distribution": "uniform", "low": 0, "high": 5}
SITE = {"distribution": "categorical", "levels": ["north", "south"]}

# name: (the scenario's keys, the estimator's options). The baseline is Weibull unless it is given.
VARIANTS = {
    "exponential": ({}, {"baseline": "exponential"}),
    "weibull": ({"baseline.shape": 0.7, "baseline.rate": 0.12}, {}),
    "gompertz": ({"baseline.time": 0.2, "baseline.rate": 0.05}, {"baseline": "gompertz"}),
    "piecewise": (
        {"baseline.knots": [1, 3], "baseline.rates": [0.05, 0.15, 0.06]},
        {"baseline": "piecewise", "knots": [1.0, 3.0]},
    ),
    "spline": (
        {"baseline": {"knots": KNOTS, "shape": 1.5, "spline1": 3, "spline2": 2}},
        {"baseline": "spline", "knots": KNOTS},
    ),
    "default spline": ({"baseline.shape": 1.3, "baseline.rate": 0.05}, {"baseline": "spline"}),
    "value and slope": ({"assoc.slope": -0.15, "events": 0.45}, {"association": "value, slope"}),
    "area": ({"assoc.value": False, "assoc.area": -0.02}, {"association": "area"}),
    "lagged": ({"assoc.value": False, "assoc.lagged": -0.045}, {"association": "lagged", "lag": 1}),
    "shared": (
        {"assoc": {"value": False, "shared_intercept": -0.04, "shared_time": -0.15}},
        {"association": "shared"},
    ),
    "value by severity": ({"assoc.value:severe": 0.02}, {"association": "value, value:severe"}),
    "one random effect": ({"sd.time": False}, {}),
    "change-point, three effects": ({f"marker.{HINGE}": -2, f"sd.{HINGE}": 3}, {}),
    "spline, four effects": (
        {
            "marker": {"time": False, "time:severe": False, SPLINE: [-8, -20, -15]},
            "sd": {"time": False, SPLINE: [10, 16, 12]},
        },
        {},
    ),
    "strata": (
        {"covariates.site": SITE, "strata": "site", "baseline.shape[south]": 1.4},
        {"strata": "site"},
    ),
    "competing causes": (
        {"causes": CAUSES, "assoc.transplant.value": -0.09},
        {"competing": True},
    ),
    "delayed entry": ({"entry": ENTRY}, {}),
    "sandwich SEs": ({"baseline.shape": 1.2}, {"robust": True}),
    "profile interval": ({"patients": 200}, {"profile": "assoc.value"}),
    "dropout from follow-up": (INFORMATIVE, {"dropout": True}),
    "dropout from spirometry": (INFORMATIVE | {"dropout.ends": "spirometry"}, {"dropout": True}),
    "dropout by slope": (
        INFORMATIVE | {"dropout.depends_on": "slope", "dropout.strength": -0.5},
        {"dropout": {"association": "slope"}},
    ),
    "visits by sickness": ({"visits.gap": 1, "visits.strength": -0.04}, {"visits": True}),
    "MAR dropout, both terms": (INFORMATIVE | {"dropout.depends_on": "observed"}, BOTH_TERMS),
    "dropout by latent value, both terms": (INFORMATIVE, BOTH_TERMS),
    "two markers": (CORRELATED_MARKERS, {}),
    "markers at different times": (
        CORRELATED_MARKERS | {"measurement.bmi": {"schedule.gap": 1, "absent": 0.2}},
        {},
    ),
    "independent blocks": (TWO_MARKERS, {"correlated": False}),
    "two markers, causes and entry": (
        CORRELATED_MARKERS
        | {"causes": CAUSES, "assoc.transplant.fev1.value": -0.09, "entry": ENTRY},
        {"competing": True},
    ),
    "modulator": (MODULATOR, {}),
    "own break points": (
        {"covariates.start": START, "marker.I(time > start)": 5, "hazard.I(time > start)": -0.5},
        {},
    ),
    "time-varying effect": ({"hazard.severe:time": -0.2}, {}),
    "cluster SEs": (CLUSTERS, {"cluster": "site"}),
}

RECURRENT = {
    "baseline.recurrent": {"rate": 0.5, "shape": 1.2},
    "hazard.recurrent.severe": 0.4,
    "assoc.recurrent.value": -0.02,
    "sd.frailty": 0.6,
    "assoc.frailty": 0.5,
}
VARIABILITY = {"sd.log_sigma": 0.44, "corr.intercept.log_sigma": -0.2, "assoc.log_sigma": 0.84}
SERIAL = {"errors.serial": 0.7, "sigma": 10}
DISCRETE_MARKER = {
    "response": "y",
    "marker": {"time": 0.2, "severe": 0.5, "age_c": False, "time:severe": False},
    "marker.intercept": 0.5,
    "sd.intercept": 0.7,
    "sd.time": False,
    "centre": 0,
    "assoc.value": 0.5,
    "visits.gap": 0.5,
}
EXPOSURE = {"measurement.y.exposure": {"distribution": "uniform", "low": 0.5, "high": 2}}

# Each part of the registry model, as in VARIANTS.
PART_VARIANTS = {
    "recurrent, calendar time": (RECURRENT, {}),
    "recurrent, gap time and episodes": (
        RECURRENT | {"recurrent": {"time_scale": "gap", "duration": 0.05}},
        {"recurrent": {"time_scale": "gap"}},
    ),
    "binomial": (
        DISCRETE_MARKER | {"family": "binomial", "marker.intercept": -0.5, "sd.intercept": 1.5},
        {},
    ),
    "binomial beside FEV1": (
        {
            "response": ["fev1", "infection"],
            "family.infection": "binomial",
            "marker.infection": {"intercept": -0.5, "time": 0.2},
            "sd.infection.intercept": 1.5,
            "corr.fev1.intercept.infection.intercept": -0.4,
            "assoc.infection.value": 0.3,
            "visits.gap": 0.5,
        },
        {},
    ),
    "Poisson with offset": (DISCRETE_MARKER | EXPOSURE | {"family": "poisson"}, {}),
    "negative binomial with offset": (
        DISCRETE_MARKER | EXPOSURE | {"family": "negative_binomial", "errors.size": 2},
        {},
    ),
    "Student-t": ({"family": "student_t", "errors.df": 4, "visits.gap": 0.5}, {}),
    "detection limit": ({"measurement.fev1.lower_limit": 55, "visits.gap": 0.5}, {}),
    "variability": (VARIABILITY, {"variability": True}),
    "serial errors": (SERIAL, {"serial": "exponential"}),
}


def build_variant_study(name, **settings):
    """Return the variant's study. Dropout, visits and clusters are also ignored, as `plain`."""
    scenario, options = (VARIANTS | PART_VARIANTS)[name]
    estimators = {"joint": {"baseline": "weibull"} | options}
    if options.keys() & {"dropout", "visits", "cluster"}:
        estimators["plain"] = {"use": "joint", "baseline": "weibull"}
    return {"scenario": scenario, "estimators": estimators, **settings}
