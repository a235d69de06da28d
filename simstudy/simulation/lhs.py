"""The COPD generator: cohorts whose FEV1, in litres, follows a published equation."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from simstudy.core import copd_equations, limits
from simstudy.core.arrays import Column, Columns
from simstudy.core.cohort import Cohort
from simstudy.core.copd_equations import AFTER_BASELINE, Equation, EquationName, encode_smoking
from simstudy.core.estimands import EstimandTruth, TrialEstimand
from simstudy.core.options import Options
from simstudy.simulation.cf import CysticFibrosis
from simstudy.simulation.latent_state import LatentState
from simstudy.simulation.lhs_population import COHORT_DEFAULTS, Population, generate_population

Proportion = Annotated[float, Field(ge=0, le=1)]
Years = Annotated[float, Field(ge=0, le=40)]
Age = Annotated[float, Field(ge=20, le=100)]
CENTRE = copd_equations.LHS_MEAN_AND_SD["fev1"][0]
_LHS_PERCENT_PREDICTED = 78.5
"""The mean FEV1 of the Lung Health Study, which is `CENTRE` litres."""


class CopdDropoutSpec(Options):
    """Dropout, at the hazard rate x exp(strength x (latent FEV1 - 2.75))."""

    rate: float = Field(0.025, ge=0)
    """The hazard at a latent FEV1 of 2.75 litres."""
    strength: float = Field(0.0, ge=-10, le=10)
    """The log hazard ratio per litre of latent FEV1."""
    ends: Literal["follow_up", "spirometry"] = "spirometry"
    """What dropout ends. With "spirometry", events are still recorded."""


class CopdDiscontinuationSpec(Options):
    """Discontinuation of treatment, at the hazard rate x exp(strength x (latent FEV1 - 2.75))."""

    rate: float = Field(0.1, ge=0)
    """The hazard at a latent FEV1 of 2.75 litres."""
    strength: float = Field(0.0, ge=-10, le=10)
    """The log hazard ratio per litre of latent FEV1."""
    effect: Literal["lost", "kept"] = "lost"
    """Whether FEV1 keeps the difference from the control arm that it has accrued."""


class DeathSpec(Options):
    """The hazard rate x exp(strength x (latent FEV1 - 2.75) + age x (age at entry - its mean))."""

    rate: float = Field(0.005, gt=0)
    """The hazard at a latent FEV1 of 2.75 litres and the mean age at entry."""
    strength: float = Field(-0.7, ge=-10, le=10)
    """The log hazard ratio per litre of latent FEV1."""
    age: float = Field(0.08, ge=-1, le=1)
    """The log hazard ratio per year of age at entry."""
    frailty: float = Field(0.0, ge=-10, le=10)
    """The coefficient of the exacerbations' frailty."""


class ExacerbationSpec(Options):
    """Recurrent exacerbations, with a normal frailty. The defaults are those of ACCEPT.

    References
    ----------
    Adibi et al. (2020). Lancet Respiratory Medicine 8, 1013-1021.
    """

    rate: float = Field(1.42, gt=0)
    """Per year at risk, averaged over the frailty, for untreated patients at an FEV1 of 2.75."""
    strength: float = Field(-0.558 * _LHS_PERCENT_PREDICTED / 100 / CENTRE, ge=-10, le=10)
    """The log rate ratio per litre. ACCEPT's is -0.558 per 100 points of percent predicted."""
    frailty_variance: float = Field(0.686, ge=0, le=10)
    """The variance of the normal frailty in the log rate."""
    duration: float = Field(0.0, ge=0)
    """The years without risk after each exacerbation."""


class TreatmentSpec(Options):
    """A treatment that slows decline in a randomised half. `slope` and `share` are additive."""

    slope: float = Field(0.0, ge=-0.5, le=0.5)
    """The reduction in decline, in litres a year."""
    share: float = Field(0.0, ge=-1, le=1)
    """The reduction in decline, as a proportion of the recruited population's mean decline."""
    rate_ratio: float = Field(1.0, gt=0)
    """Multiplies the rate of exacerbations, at a given FEV1 and frailty."""


class LungHealthStudy(Options):
    """The generator of COPD cohorts that resemble a published one.

    Parameters
    ----------
    like : {"lhs", "euroscop", "pancan"}
        The published cohort, which gives the default of every omitted option.
    **options
        The keys on the manual's page "COPD studies".

    Raises
    ------
    ValueError
        If a key is unknown, or the keys are inconsistent. `parse` raises `InputError`.

    References
    ----------
    Zafari et al. (2016). CMAJ. doi:10.1503/cmaj.151483.
    """

    like: Literal["lhs", "euroscop", "pancan"] = "lhs"
    """The published cohort, which gives the defaults from `patients` to `ipratropium`."""
    patients: int | None = Field(None, ge=1, le=limits.MAX_PATIENTS)
    """The number of patients in a cohort."""
    equation: EquationName | None = None
    """The published equation that generates FEV1."""
    level_shift: float | None = Field(None, ge=-2, le=2)
    """A constant that is added to FEV1, in litres."""
    visits: tuple[Years, ...] | None = Field(None, min_length=1)
    """The times of the visits after baseline, in years."""

    male: Proportion | None = None
    """The proportion of men."""
    age: Age | None = None
    """The mean age at entry."""
    age_sd: float | None = Field(None, gt=0)
    """The SD of age at entry."""
    age_range: tuple[Age, Age] | None = None
    """The minimum and maximum age at entry."""
    sustained: Proportion | None = None
    """The proportion of sustained quitters."""
    intermittent: Proportion | None = None
    """The proportion of intermittent quitters."""
    ipratropium: Proportion | None = None
    """The proportion treated with ipratropium."""
    fastest: float = Field(1.0, ge=0.01, le=1)
    """The proportion recruited, by fastest predicted decline under continued smoking."""

    missed: float = Field(0.025, ge=0, lt=1)
    """The probability of missing each visit after baseline."""
    dropout: CopdDropoutSpec = Field(default_factory=CopdDropoutSpec)
    """The hazard of dropout."""
    death: DeathSpec | None = None
    """True or a table, to simulate deaths."""
    recurrent: ExacerbationSpec | None = None
    """True or a table, to simulate exacerbations."""
    treatment: TreatmentSpec | None = None
    """A treatment that is randomised to half of the patients."""
    discontinuation: CopdDiscontinuationSpec | None = None
    """True or a table, to simulate discontinuation of the treatment."""

    @field_validator("death", "recurrent", "discontinuation", mode="before")
    @classmethod
    def _expand_boolean(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _validate_design(self) -> Self:
        if not max(self.get_option("visits")):
            raise ValueError("visits: give a time after baseline.")
        if not self.recurrent and self.death and self.death.frailty:
            raise ValueError("death.frailty: only exacerbations have one. Set recurrent = true.")
        if not self.recurrent and self.treatment and self.treatment.rate_ratio != 1:
            raise ValueError(
                "treatment.rate_ratio: there are no exacerbations. Set recurrent = true."
            )
        if self.discontinuation and not self.treatment:
            raise ValueError("discontinuation: there is no treatment. Set treatment.slope.")
        self._get_population()
        return self

    def get_option(self, key: str) -> Any:
        """Return option `key`, or its default for the cohort `like`."""
        return COHORT_DEFAULTS[self.like][key] if getattr(self, key) is None else getattr(self, key)

    def simulate(self, rng: np.random.Generator) -> Cohort:
        """Draw one cohort, as `CysticFibrosis.simulate` does."""
        cohort = _build_generator(self).simulate(rng)
        assert isinstance(cohort.truth, LatentState)
        return replace(cohort, truth=replace(cohort.truth, generator=self))

    def truth(self, parameters: Sequence[str]) -> Mapping[str, float]:
        """Return the true values of a fit's parameters, as `CysticFibrosis.truth` does."""
        return _build_generator(self).truth(parameters)

    def compute_estimand_truth(self, estimand: TrialEstimand) -> EstimandTruth:
        """Compute a comparison between arms, as `CysticFibrosis.compute_estimand_truth` does."""
        return _build_generator(self).compute_estimand_truth(estimand)

    def compute_mean_decline(self) -> float:
        """Return the mean decline of eligible untreated patients, in litres per year."""
        equation, years = self._get_equation(), max(self.get_option("visits"))
        slope = equation.compute_coefficients(self._select_eligible())[1]
        return -float(slope.mean() + equation.curvature * years)

    def compute_treatment_effect(self) -> float:
        """Return the true `marker.time:treated`, in litres per year."""
        if self.treatment is None:
            return 0.0
        return self.treatment.slope + self.treatment.share * self.compute_mean_decline()

    def describe(self) -> Sequence[str]:
        """Return sentences that describe the mechanism, for a report."""
        return list(self._generate_sentences())

    def _generate_sentences(self) -> Iterator[str]:
        get, dropout, death = self.get_option, self.dropout, self.death
        name = {"lhs": "the Lung Health Study", "euroscop": "EUROSCOP", "pancan": "PanCan"}
        yield (
            f"{get('patients'):,} simulated smokers, from a population like that of "
            f"{name[self.like]}: {get('male'):.0%} men, of mean age {get('age'):g} (SD "
            f"{get('age_sd'):g}). {get('sustained'):.0%} quit permanently, "
            f"{get('intermittent'):.0%} quit intermittently and {get('ipratropium'):.0%} take "
            "ipratropium."
        )
        if self.fastest < 1:
            yield f"Only the {self.fastest:.0%} with the fastest predicted decline are recruited."
        shift = f", shifted by {get('level_shift'):g} L" if get("level_shift") else ""
        yield (
            f"FEV1 in litres follows the equation '{get('equation')}' of Zafari et al. (CMAJ "
            f"2016){shift}. Mean decline is {1000 * self.compute_mean_decline():.1f} mL a year."
        )
        if self.treatment:
            effect = 1000 * self.compute_treatment_effect()
            yield f"Treatment, randomised 1:1, slows decline by {effect:.1f} mL a year."
        if spec := self.discontinuation:
            dependence = f" exp({spec.strength:g} (m(t) - {CENTRE}))" if spec.strength else ""
            yield (
                f"Discontinuation of treatment has hazard {spec.rate:g}{dependence}, and the "
                f"accrued effect on FEV1 is then {spec.effect}."
            )
        times = ", ".join(f"{time:g}" for time in sorted({0, *get("visits")}))
        yield f"Visits are at years {times}; {self.missed:.1%} of the later ones are missed."
        if dropout.rate:
            dependence = f" exp({dropout.strength:g} (m(t) - {CENTRE}))" if dropout.strength else ""
            ends = dropout.ends.replace("_", "-")
            yield f"Dropout, which ends {ends}, has hazard {dropout.rate:g}{dependence}."
        if death:
            frailty = f" + {death.frailty:g} frailty" if death.frailty else ""
            yield (
                f"Death has hazard {death.rate:g} exp({death.strength:g} (m(t) - {CENTRE}) + "
                f"{death.age:g} (age - {get('age'):g}){frailty})."
            )
        if recurrent := self.recurrent:
            yield (
                f"Exacerbations have the mean rate {recurrent.rate:g} exp({recurrent.strength:.3g} "
                f"(m(t) - {CENTRE})), with a normal frailty of variance "
                f"{recurrent.frailty_variance:g} on the log scale."
            )
            if recurrent.duration:
                yield f"Each lasts {recurrent.duration:g} years, without risk of another."
            if self.treatment:
                yield f"Treatment multiplies their rate by {self.treatment.rate_ratio:g}."

    def _get_equation(self) -> Equation:
        return copd_equations.EQUATIONS[self.get_option("equation")]

    def _get_population(self) -> Population:
        return Population(*(self.get_option(field.name) for field in fields(Population)))

    def _select_eligible(self) -> dict[str, Column]:
        population = generate_population(self._get_population())
        if self.fastest == 1:
            return population
        # Future smoking status is unknown at recruitment.
        continuing = encode_smoking(np.zeros(len(population["age"]), np.int64))
        slope = self._get_equation().compute_coefficients(population | continuing)[1]
        recruited = slope <= np.quantile(slope, self.fastest)
        return {name: column[recruited] for name, column in population.items()}


@lru_cache(maxsize=16)
def _build_generator(study: LungHealthStudy) -> CysticFibrosis:
    """Translate `study` to the keys of the general generator, which draws the cohort."""
    equation, eligible, death = study._get_equation(), study._select_eligible(), study.death
    marker = equation.coefficients
    marker["intercept"] += study.get_option("level_shift")
    if study.get_option("ipratropium"):
        marker[f"{AFTER_BASELINE}:ipratropium"] = copd_equations.IPRATROPIUM_JUMP
    covariates: dict[str, Any] = {"age_c": False, "severe": False}
    covariates["person"] = {"distribution": "uniform", "low": 0, "high": 1, "hidden": True}
    for name, column in eligible.items():
        if name != "oconnor" or name in marker:
            covariates[name] = partial(_look_up_covariate, column)
    if study.treatment:
        covariates["treated"] = {"distribution": "arm"}
        marker["time:treated"] = study.compute_treatment_effect()
    sd = np.sqrt([equation.intercept_variance, equation.slope_variance])
    later_visit_count = len({*study.get_option("visits")} - {0})
    keys: dict[str, Any] = {
        "patients": study.get_option("patients"),
        "follow_up": max(study.get_option("visits")),
        "covariates": covariates,
        "marker": marker,
        "sd": {"intercept": sd[0], "time": sd[1]},
        "corr": {"intercept.time": equation.covariance / sd.prod()},
        "sigma": equation.sigma,
        "centre": CENTRE,
        "baseline": {"rate": 0},
        "assoc": {"value": 0},
        "visits": {"times": study.get_option("visits")},
        "missed": {"probability": study.missed},
        "dropout": dict(study.dropout),
        "discontinuation": study.discontinuation and dict(study.discontinuation),
        "censoring": {"rate": 0},
        "analysis": {
            "marker": _build_formula(marker, eligible, later_visit_count),
            # Two visit times cannot separate a random slope from measurement error.
            "random": "1" if later_visit_count == 1 else None,
        },
    }
    if death:
        keys["baseline"] = {"rate": death.rate * math.exp(-death.age * study.get_option("age"))}
        keys |= {"hazard": {"age": death.age}, "assoc": {"value": death.strength}}
    if recurrent := study.recurrent:
        rate = recurrent.rate * math.exp(-recurrent.frailty_variance / 2)
        keys["recurrent"] = {"rate": rate, "duration": recurrent.duration}
        keys["sd"]["frailty"] = math.sqrt(recurrent.frailty_variance)
        keys["assoc"]["recurrent.value"] = recurrent.strength
        keys["assoc"]["frailty"] = death.frailty if death else 0
        if study.treatment:
            hazard = keys.setdefault("hazard", {})
            hazard["recurrent.treated"] = math.log(study.treatment.rate_ratio)
    return CysticFibrosis.parse(keys)


def _look_up_covariate(column: Column, rng: object, size: int, covariates: Columns) -> Column:
    return column[(covariates["person"] * len(column)).astype(np.int64)]


def _build_formula(terms: Iterable[str], eligible: Columns, later_visit_count: int) -> str:
    """Return the marker formula, without terms that the population or visits cannot identify."""
    constants = {name: x[0] for name, x in eligible.items() if (x == x[0]).all()}
    if constants.get("sustained") == 0:
        constants.setdefault("intermittent", 0)  # intermittent quitters become the reference level
    reduced = (
        ":".join(factor for factor in term.split(":") if factor not in constants)
        for term in terms
        if all(constants.get(factor) != 0 for factor in term.split(":"))
    )
    time_terms = ("time", "I(time**2)", AFTER_BASELINE)
    excluded = {"", "intercept", *time_terms[later_visit_count:]}
    if later_visit_count == 1:
        excluded.add(f"{AFTER_BASELINE}:sustained")
    formula = "fev1 ~ " + " + ".join(t for t in dict.fromkeys(reduced) if t not in excluded)
    # As a logical, it would also give the arms a difference at baseline.
    return formula.replace(AFTER_BASELINE, f"as.numeric({AFTER_BASELINE})")
