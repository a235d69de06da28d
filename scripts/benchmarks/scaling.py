"""How each model's time and memory grow when the cohort is ten times as large."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import simstudy
from benchmarks.cohorts import create_generator, create_multivariate_scenario
from benchmarks.harness import SEED, BenchmarkCase, measure_seconds

BINARY = {
    "response": ["fev1", "y"],
    "family": {"y": "binomial"},
    "marker": {"y": {"intercept": 0.5, "time": -0.2}},
    "sd": {"y": {"intercept": 1.5}},
}
JOINT_MODELS = {
    "Weibull": ({}, {}),
    "spline": ({}, {"baseline": "spline"}),
    "lagged": ({}, {"association": "lagged", "lag": 0.5}),
    "competing causes": ({"causes": ["transplant", "death"]}, {"competing": True}),
    "delayed entry": ({"entry": {"distribution": "uniform", "low": 0, "high": 3}}, {}),
    "dropout": ({"dropout": {"depends_on": "latent", "share": 0.3}}, {"dropout": True}),
    "two markers": (create_multivariate_scenario(2), {}),
    "binary marker": (BINARY, {}),
    "recurrent events": ({"recurrent": True, "sd": {"frailty": 0.6}}, {}),
    "Student-t": ({"family": "student_t", "errors": {"df": 4}}, {}),
    "variability": ({"sd": {"log_sigma": 0.44}}, {"variability": True}),
    "serial errors": ({"errors": {"serial": 0.7, "range": 1}}, {"serial": "exponential"}),
}
COMPARATORS = (
    "mixed",
    "last_value",
    "two_stage",
    "landmark",
    "regression_calibration",
    "multiple_imputation",
    "weighted_gee",
)


def measure_peak_bytes(job: Callable[[], object]) -> int:
    tracemalloc.start()
    job()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    models = {
        name: (scenario, {"baseline": "weibull"} | options)
        for name, (scenario, options) in JOINT_MODELS.items()
    }
    models |= {name: ({}, {"estimator": name}) for name in COMPARATORS}
    for name, (scenario, options) in models.items():
        fits = []
        for size in (patient_count // 10, patient_count):
            generator = create_generator(size, is_dense, **scenario)
            cohort = generator.simulate(np.random.default_rng([SEED, size]))
            fits.append(partial(simstudy.fit, cohort, **options))
        fit_small, fit_large = fits
        fit_small()  # loads the kernels
        memory_ratio = measure_peak_bytes(fit_large) / measure_peak_bytes(fit_small)
        yield BenchmarkCase(
            f"{name}, a tenth of the patients and 1/{memory_ratio:.1f} of the memory",
            fit_small,
            {"all patients": partial(measure_seconds, fit_large, is_warm=True)},
        )
