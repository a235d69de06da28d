"""Cohort simulation. The reference for each design is its joint fit, which must be slower."""

from collections.abc import Iterator
from itertools import count

import numpy as np

import simstudy
from benchmarks.cohorts import create_generator, simulate_cohort
from benchmarks.harness import (
    SEED,
    BenchmarkCase,
    get_temp_directory,
    measure_seconds,
    prepare_command,
)
from simstudy.estimators.joint import Joint
from simstudy.rendering.style import save_figure
from simstudy.simulation.cf import CysticFibrosis
from simstudy.study.from_fit import scenario_from_fit
from simstudy.study.preview import preview

KNOTS = [0.2, 1.5, 3.0, 4.8]
DESIGNS: dict[str, tuple[dict[str, object], dict[str, object]]] = {
    "reference design": ({}, {}),
    "Weibull baseline": ({"baseline": {"shape": 0.7}}, {}),
    "spline baseline": (
        {"baseline": {"knots": KNOTS, "shape": 1.5, "spline1": 3, "spline2": 2}},
        {"baseline": "spline"},
    ),
    "cumulative effect": ({"assoc": {"value": False, "area": -0.02}}, {"association": "area"}),
    "change-point": ({"marker": {"pmax(time - 2, 0)": -2}}, {}),
    "competing causes": ({"causes": ["transplant", "death"]}, {"competing": True}),
    "delayed entry": ({"entry": {"distribution": "uniform", "low": 0, "high": 5}}, {}),
    "informative dropout": ({"dropout": {"depends_on": "latent"}}, {"dropout": True}),
    "informative visits": ({"assoc": {"visits": {"value": -0.02}}}, {"visits": True}),
}


def _create_simulation_case(name: str, generator: CysticFibrosis, joint: Joint) -> BenchmarkCase:
    rng = np.random.default_rng(SEED)

    def time_fit() -> float:
        cohort = generator.simulate(rng)
        return measure_seconds(lambda: joint.fit(cohort.remove_truth()))

    return BenchmarkCase(
        f"simulate: {name}", lambda: generator.simulate(rng), {"its joint fit": time_fit}
    )


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    for name, (overrides, options) in DESIGNS.items():
        joint = Joint.parse({"baseline": "weibull"} | options)
        yield _create_simulation_case(
            name, create_generator(patient_count, is_dense, **overrides), joint
        )

    generator, call_counter = create_generator(patient_count, is_dense), count()
    yield BenchmarkCase("simstudy.simulate", lambda: simstudy.simulate(generator))

    def calibrate_rates() -> object:
        events = 0.3 + 1e-6 * next(
            call_counter
        )  # a new scenario each time, as solutions are cached
        return create_generator(
            patient_count, is_dense, events=events, dropout={"share": 0.2}
        ).describe()

    yield BenchmarkCase("solve for event and dropout rates", calibrate_rates)
    fit = simstudy.fit(simulate_cohort(patient_count, is_dense))
    yield BenchmarkCase("scenario from a fit", lambda: scenario_from_fit(fit))
    yield BenchmarkCase(
        "preview", lambda: save_figure(preview(generator), get_temp_directory() / "preview.png")
    )
    overrides = "--set", f"patients={patient_count}", "--set", f"visits.gap={generator.visits.gap}"
    yield BenchmarkCase(
        "simstudy simulate (command)", prepare_command("simulate", *overrides, "--overwrite")
    )
    yield BenchmarkCase(
        "simstudy preview (command)", prepare_command("preview", *overrides, "--overwrite")
    )
