"""Simulated populations that resemble the Lung Health Study, EUROSCOP and PanCan."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from simstudy.core.arrays import Column
from simstudy.core.copd_equations import LHS_AGES, LHS_MEAN_AND_SD, SMOKING, encode_smoking
from simstudy.core.errors import InputError

_POPULATION_SIZE = 100_000
# The paper gives means and SDs. The sex differences and the distributions are assumptions.
_MALE_HEIGHT_DIFFERENCE, _MALE_WEIGHT_DIFFERENCE = 0.13, 17.0
_HEIGHT_WEIGHT_CORRELATION = 0.4
_MAX_OCONNOR = 2.0
_LHS_MALE = 0.63

_LHS = {
    "patients": 5594,
    "equation": "full",
    "visits": (1, 2, 3, 4, 5, 11),
    "level_shift": 0.0,
    "male": _LHS_MALE,
    "age": LHS_MEAN_AND_SD["age"][0],
    "age_sd": LHS_MEAN_AND_SD["age"][1],
    "age_range": LHS_AGES,
    "sustained": 0.17,
    "intermittent": 0.28,
    "ipratropium": 1 / 3,
}
_SMOKERS = _LHS | {"equation": "no_oconnor", "sustained": 0, "intermittent": 0, "ipratropium": 0}
COHORT_DEFAULTS: dict[str, dict[str, Any]] = {
    "lhs": _LHS,
    # The shifts bring the mean FEV1 at baseline to the published 2.56 and 2.21 litres.
    "euroscop": _SMOKERS
    | {"patients": 542, "male": 0.72, "visits": tuple(quarter / 4 for quarter in range(1, 13))}
    | {"age": 52.5, "age_sd": 7.5, "age_range": (30, 65), "level_shift": -0.15},
    "pancan": _SMOKERS
    | {"patients": 940, "male": 0.59, "visits": (1, 2, 3)}
    | {"age": 63.0, "age_sd": 6.0, "age_range": (50, 75), "level_shift": -0.08},
}


@dataclass(frozen=True)
class Population:
    """The proportions of men, quitters and ipratropium users, and the distribution of age."""

    male: float
    age: float
    age_sd: float
    age_range: tuple[float, float]
    sustained: float
    intermittent: float
    ipratropium: float

    def __post_init__(self) -> None:
        min_age, max_age = self.age_range
        if self.sustained + self.intermittent > 1:
            raise InputError("sustained and intermittent must add up to 1 at most.")
        if not (min_age < self.age < max_age and self.age_concentration > 0):
            raise InputError(
                f"No ages from {min_age:g} to {max_age:g} have the mean {self.age:g} and the SD "
                f"{self.age_sd:g}. Widen age_range, or lower age_sd."
            )

    @property
    def age_concentration(self) -> float:
        min_age, max_age = self.age_range
        return (self.age - min_age) * (max_age - self.age) / self.age_sd**2 - 1


@lru_cache(maxsize=8)
def generate_population(population: Population) -> dict[str, Column]:
    """Return the fixed population from which cohorts are drawn, so that its means are exact."""
    rng, size = np.random.default_rng(2016), _POPULATION_SIZE
    male = (rng.random(size) < population.male).astype(float)
    min_age, max_age = population.age_range
    scaled_mean = (population.age - min_age) / (max_age - min_age)
    shapes = population.age_concentration * np.array([scaled_mean, 1 - scaled_mean])

    height_z, weight_z = rng.standard_normal((2, size))
    weight_z *= math.sqrt(1 - _HEIGHT_WEIGHT_CORRELATION**2)
    weight_z += _HEIGHT_WEIGHT_CORRELATION * height_z
    height, height_sd = _split_by_sex("height", _MALE_HEIGHT_DIFFERENCE, male)
    weight, weight_sd = _split_by_sex("weight", _MALE_WEIGHT_DIFFERENCE, male)
    log_sd = math.sqrt(math.log1p((weight_sd / LHS_MEAN_AND_SD["weight"][0]) ** 2))

    mean, sd = LHS_MEAN_AND_SD["oconnor"]
    gamma_mean = _MAX_OCONNOR - mean
    quitting = population.intermittent + population.sustained
    smoking = np.searchsorted([1 - quitting, 1 - population.sustained], rng.random(size), "right")
    return {
        "age": min_age + (max_age - min_age) * rng.beta(shapes[0], shapes[1], size),
        "male": male,
        "weight": weight * np.exp(log_sd * weight_z - log_sd**2 / 2),
        "height": height + height_sd * height_z,
        "oconnor": _MAX_OCONNOR - rng.gamma((gamma_mean / sd) ** 2, sd**2 / gamma_mean, size),
        "smoking": np.array(SMOKING, dtype=object)[smoking],
        **encode_smoking(smoking),
        "ipratropium": (rng.random(size) < population.ipratropium).astype(float),
    }


def _split_by_sex(name: str, difference: float, male: Column) -> tuple[Column, float]:
    """Return sex-specific means and the within-sex SD that match the published mean and SD."""
    mean, sd = LHS_MEAN_AND_SD[name]
    between_variance = _LHS_MALE * (1 - _LHS_MALE) * difference**2
    return mean + difference * (male - _LHS_MALE), math.sqrt(sd**2 - between_variance)
