"""The suites of `simstudy check`: simulation cases, their tolerances and their comparators."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from simstudy.core.errors import InputError, format_list
from simstudy.core.estimands import ESTIMAND_PREFIX
from simstudy.simulation.cf import CysticFibrosis
from simstudy.study.load import StudySource, load_study
from simstudy.study.study import Scenario, Study

VERSION = 2
"""Increment it with any change to the built-in cases, their cohorts or the tolerances."""
SEED = 1
QUICK_REPLICATE_COUNT, THOROUGH_REPLICATE_COUNT = 200, 2000
DEFAULT_SUITE = "one_marker"


@dataclass(frozen=True)
class GateTolerances:
    """The largest acceptable true errors. The gates add an allowance for Monte Carlo error."""

    bias: float = 0.05
    se: float = 0.10
    coverage: float = 0.025
    failures: float = 0.02


@dataclass(frozen=True, eq=False)
class Suite:
    """A study whose scenarios are the cases, and whose estimators are the comparators.

    An estimator is judged on the study's `parameters`. The contract uses the first case.
    """

    name: str
    study: Study
    tolerances: Mapping[str, GateTolerances]
    """By case. A case that has none is ranked but not gated."""

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.study.settings.parameters

    @property
    def cases(self) -> list[str]:
        return [scenario.name for scenario in self.study.scenarios]

    @property
    def title(self) -> str:
        """The name, with the version of a built-in suite."""
        return f"{self.name} (version {VERSION})" if self.name in _DEFINITIONS else self.name

    @cached_property
    def truths(self) -> dict[tuple[str, str], float]:
        """By case and parameter, the truths that hold whatever else an estimator reports."""
        names = [name for name in self.parameters if not name.startswith(ESTIMAND_PREFIX)]
        return {
            (scenario.name, name): value
            for scenario in self.study.scenarios
            for name, value in scenario.generator.truth(names).items()
        }


@dataclass(frozen=True)
class _Case:
    overrides: Mapping[str, Any]
    tolerances: GateTolerances | None = GateTolerances()


@dataclass(frozen=True)
class _Definition:
    study_keys: Mapping[str, Any]
    """The comparators, parameters and estimands, as in a study file."""
    scenario: Mapping[str, Any]
    cases: Mapping[str, _Case]


# With about 45 events, maximum likelihood itself has a bias of a few percent.
_SMALL_SAMPLE = _Case({"patients": 100}, GateTolerances(bias=0.10, se=0.15, failures=0.05))
# The standard joint model is misspecified under this dropout.
_INFORMATIVE_DROPOUT = _Case(
    {"dropout": {"rate": 0.05, "depends_on": "slope", "strength": -0.4, "ends": "spirometry"}}, None
)

_DEFINITIONS = {
    "one_marker": _Definition(
        {
            "parameters": ["assoc.value", "marker.time"],
            "estimators": [
                "joint",
                "two_stage",
                "last_value",
                "separate",
                "regression_calibration",
                "multiple_imputation",
                "landmark",
                "oracle",
            ],
        },
        {"patients": 300},
        {
            "easy": _Case({}),
            "no association": _Case({"assoc": {"value": 0}}),
            "noisy sparse": _Case({"sigma": 12, "visits": {"gap": 1}}),
            "small sample": _SMALL_SAMPLE,
            "informative dropout": _INFORMATIVE_DROPOUT,
            "misspecified": _Case({"sigma": 10, "errors": {"serial": 0.8, "range": 3}}, None),
        },
    ),
    "several_markers": _Definition(
        {
            "parameters": ["assoc.fev1.value", "assoc.bmi.value", "marker.fev1.time"],
            "estimators": [
                "joint",
                "two_stage",
                "last_value",
                "regression_calibration",
                "multiple_imputation",
                "oracle",
            ],
            "contrast": {"fev1": 10, "bmi": 1},
        },
        {
            "patients": 300,
            "visits": {"gap": 0.5},
            "response": ["fev1", "bmi"],
            "marker": {"bmi.intercept": 21, "bmi.time": -0.1},
            "sd": {"bmi.intercept": 2.5, "bmi.time": 0.25},
            "corr": {"fev1.intercept.bmi.intercept": 0.475, "fev1.time.bmi.time": 0.4},
            "sigma": {"fev1": 6, "bmi": 1.27},
            "centre": {"fev1": 70, "bmi": 21},
            "assoc": {"bmi.value": -0.2},
        },
        {
            "easy": _Case({}),
            "no bmi association": _Case({"assoc": {"bmi.value": 0}}),
            "noisy sparse": _Case({"sigma": {"fev1": 12, "bmi": 2}, "visits": {"gap": 1}}),
            "missing bmi": _Case({"measurement": {"bmi": {"missing": 0.5}}}),
        },
    ),
    "recurrent_events": _Definition(
        {
            "parameters": ["assoc.recurrent.value", "hazard.recurrent.severe", "assoc.value"],
            "estimators": ["joint", "cox"],
        },
        {
            "patients": 300,
            "visits": {"gap": 0.5},
            "recurrent": {"rate": 1},
            "hazard": {"recurrent.severe": 0.5},
            "assoc": {"recurrent.value": -0.03, "frailty": 0.5},
            "sd": {"frailty": 0.7},
        },
        {
            "easy": _Case({}),
            "no association": _Case({"assoc": {"recurrent.value": 0, "frailty": 0.5}}),
            "noisy sparse": _Case({"sigma": 12, "visits": {"gap": 1}}),
            "episodes": _Case({"recurrent": {"rate": 1, "duration": 0.1}}),
        },
    ),
    "trial": _Definition(
        {
            "estimands": {
                "mean_difference": {"type": "mean_difference", "time": 3},
                "while_alive": {"type": "mean_difference", "time": 3, "strategy": "while_alive"},
                "rmst_difference": {"type": "rmst_difference", "time": 3},
            },
            "estimators": {
                "joint": {},
                "mixed": {},
                "mmrm": {"marker": "fev1 ~ C(time)*severe + C(time*treated) + age_c"},
                "weighted_gee": {
                    "marker": "fev1 ~ C(time)*treated",
                    "weight_covariates": "fev1 + treated + severe + age_c",
                },
                "cox": {},
            },
        },
        {
            "patients": 400,
            "follow_up": 3,
            "visits": {"times": [0, 0.5, 1, 1.5, 2, 2.5, 3]},
            "covariates": {"treated": {"distribution": "bernoulli", "p": 0.5}},
            "marker": {"time:treated": 2},
            "hazard": {"treated": -0.5},
        },
        {
            "easy": _Case({}),
            "no effect": _Case({"marker": {"time:treated": 0}, "hazard": {"treated": 0}}),
            "MAR dropout": _Case(
                {"dropout": {"rate": 0.1, "depends_on": "observed", "ends": "spirometry"}}
            ),
            "informative dropout": _INFORMATIVE_DROPOUT,
        },
    ),
}


def load_suite(source: StudySource = DEFAULT_SUITE) -> Suite:
    """Return a built-in suite by its name, or a study as a suite whose cases are all gated."""
    if isinstance(source, str) and source in _DEFINITIONS:
        return _build_suite(source)
    try:
        study = load_study(source)
    except InputError as error:
        raise InputError(f"suite: give {format_list(_DEFINITIONS)}, or a study. {error}") from None
    if not study.settings.parameters:
        raise InputError(
            f"suite: the study '{study.name}' has no `parameters` or `estimands`. List those on "
            'which an estimator is judged, as in parameters = ["assoc.value"].'
        )
    tolerances = {scenario.name: GateTolerances() for scenario in study.scenarios}
    return Suite(f"study {study.name}", study, tolerances)


@cache
def _build_suite(name: str) -> Suite:
    definition = _DEFINITIONS[name]
    scenarios = [
        Scenario(
            label, CysticFibrosis.parse({**definition.scenario, **case.overrides}), {"case": label}
        )
        for label, case in definition.cases.items()
    ]
    study = load_study({**definition.study_keys, "seed": SEED, "replicates": QUICK_REPLICATE_COUNT})
    tolerances = {label: x.tolerances for label, x in definition.cases.items() if x.tolerances}
    return Suite(name, replace(study, scenarios=scenarios, source={}), tolerances)
