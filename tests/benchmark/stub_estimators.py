"""The joint model as a plug-in, and variants with known faults."""

import os
import time

import numpy as np

from simstudy import FitError
from simstudy.estimators.joint import Joint


def fit_joint(cohort, rng, bias=1.0, se=1.0, failure_rate=0.0):
    if rng.random() < failure_rate:
        raise RuntimeError("singular matrix")
    fit = Joint(baseline="weibull").fit(cohort, rng)
    index = fit.get_index("assoc.value")
    # Scaling the estimate scales its SD, so the SE is scaled too, to leave only one fault.
    estimate_and_se = bias * fit.estimate[index], bias * se * fit.se[index]
    return {"assoc.value": estimate_and_se, "converged": fit.converged}


def return_only_interval(cohort, rng, width=1.0):
    result = fit_joint(cohort, rng)
    estimate, se = result["assoc.value"]
    half_width = 1.96 * se * width
    return result | {"assoc.value": (estimate, estimate - half_width, estimate + half_width)}


def omit_se_of_misses(cohort, rng):
    """Omit the SE whenever the error is large."""
    result = fit_joint(cohort, rng)
    estimate, se = result["assoc.value"]
    return result | {"assoc.value": (estimate, se if abs(estimate + 0.045) < 0.008 else None)}


def return_biased_slope(cohort, rng):
    row = Joint(baseline="weibull").fit(cohort, rng).summary.loc["marker.time"]
    return {"marker.time": (1.15 * row["estimate"], 1.15 * row["se"])}


def modify_input(cohort, rng):
    cohort.visits["fev1"] -= 70
    return fit_joint(cohort, rng)


def print_to_stdout(cohort, rng):
    print("from Python")
    os.write(1, b"from C\n")
    return fit_joint(cohort, rng)


def hang_without_events(cohort, rng):
    while not cohort.status.any():
        time.sleep(1)
    return {"assoc.value": (np.mean(cohort.time), 1)}


def crash_process(cohort, rng):
    os._exit(1)


def misspell_parameter(cohort):
    if not cohort.status.any():
        raise FitError("no events")
    return {"assoc.vlaue": (cohort.status.mean(), 1)}
