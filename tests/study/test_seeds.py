from dataclasses import make_dataclass

import numpy as np
from pydantic import create_model

from simstudy.core.options import Options
from simstudy.simulation.cf import CysticFibrosis
from simstudy.study.study import Scenario, create_cohort_rng, create_estimator_rng


def compute_seed(**values):
    return Scenario("any", CysticFibrosis.parse(values)).seed


def test_seeds_are_those_of_first_release():
    """Published studies are reproduced from these, so they must never change."""
    scenario = Scenario("any", CysticFibrosis(sigma=3, assoc={"value": 0}))
    assert scenario.seed == "b9b14df38bcbfe8006b019fec7afa8fa"
    assert create_cohort_rng(1, scenario, 1).bit_generator.random_raw() == 13636896767625155841
    assert create_estimator_rng(1, scenario, 1).bit_generator.random_raw() == 117502984322189189


def test_seed_ignores_explicit_defaults():
    assert compute_seed() == compute_seed(sigma=6, assoc={"value": -0.045}, visits={"gap": 0.25})
    assert compute_seed(assoc={"value": 0}) == compute_seed(assoc={"value": -0.0})


def test_seed_depends_on_every_value():
    others = [{}, {"sigma": 5}, {"dropout": True}, {"visits": {"gap": 1}}, {"patients": 501}]
    others += [{"hazard": {"severe": value}} for value in (0, False)]
    assert len({compute_seed(**values) for values in others}) == len(others)


def test_later_option_with_default_changes_no_seed():
    def compute_release_seed(**new):
        part = create_model("Part", __base__=Options, rate=(float, 1.0), **new)
        table = {"a": 1.0} | dict.fromkeys(new, 0.0)
        fields = {"part": (part, part()), "table": (dict, table), **new}
        generator = create_model("Mine", __base__=Options, **fields)
        return Scenario("any", generator(part={"rate": 2}, table=table | {"a": 3})).seed

    assert compute_release_seed() == compute_release_seed(extra=(float, 0.5))
    old = make_dataclass("Mine", [("n", int, 5)])
    new = make_dataclass("Mine", [("n", int, 5), ("extra", float, 0.5)])
    assert Scenario("old", old(n=7)).seed == Scenario("new", new(n=7)).seed


def test_random_streams_are_uncorrelated():
    scenarios = [Scenario("any", CysticFibrosis(patients=n)) for n in (1, 2)]
    draws = np.array(
        [
            [make(study, scenario, replicate).normal() for replicate in range(1, 401)]
            for make in (create_cohort_rng, create_estimator_rng)
            for study in (1, 2)
            for scenario in scenarios
        ]
    )
    assert len(np.unique(draws)) == draws.size
    assert np.abs(np.corrcoef(draws) - np.eye(8)).max() < 4 / np.sqrt(400)
