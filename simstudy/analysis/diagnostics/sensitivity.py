"""Refits of a joint model with finer quadrature, other SEs, baselines and trajectories."""

from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np
import pandas as pd

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError
from simstudy.core.fit import Fit
from simstudy.core.model import MarkerFormula
from simstudy.core.progress import report_progress
from simstudy.estimators.joint import Joint
from simstudy.estimators.joint.options import RecurrentOptions
from simstudy.formula.expression import Expression
from simstudy.formula.parser import parse_terms
from simstudy.models.baselines import BASELINES
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import get_censoring, select_measured_visits
from simstudy.models.processes import RECURRENT

_COLUMNS = ["change", "to", "parameter", "estimate", "se", "shift", "aic_change", "failure"]
_FINE_NODE_COUNTS = {1: 11, 2: 11, 3: 7, 4: 5}  # by the dimensions of quadrature, up to 4
# A fit reports the rule after the one that it converges with. That after 7 nodes has 11.
_START_NODE_COUNT = 7
_MAX_FINEST_PATIENT_COUNT = 10_000
"""In a larger cohort, a refit with 11 nodes would take as long as all the others together."""


def compute_sensitivity(fit: Fit, estimator: Joint, cohort: Cohort) -> pd.DataFrame:
    """Tabulate the associations under each variant. `shift` is in SEs of `fit`."""
    keys = [key for key in fit.keys if key.is_hazard_coefficient]
    names = [key.name for key in [key for key in keys if key.block == "assoc"] or keys]
    results: list[tuple[str, str, Fit | str]] = [("nothing", "as fitted", fit)]
    model = cast("JointModel", fit.model)
    for change, label, options in _iterate_variants(estimator, cohort, model):
        report_progress(f"Refitting with {change}: {label}")
        try:
            refit = estimator.model_copy(update={"profile": (), **options}).fit(cohort)
            results.append((change, label, refit.reason or refit))
        except (FitError, InputError) as error:
            results.append((change, label, getattr(error, "reason", str(error))))
    rows = []
    for change, label, result in results:
        for name in names:
            if isinstance(result, str):
                rows.append((change, label, name, np.nan, np.nan, np.nan, np.nan, result))
            elif name in result.parameters:
                index, refit_index = fit.get_index(name), result.get_index(name)
                estimate, se = result.estimate[refit_index], result.se[refit_index]
                shift = (estimate - fit.estimate[index]) / fit.se[index]
                rows.append((change, label, name, estimate, se, shift, result.aic - fit.aic, ""))
    return pd.DataFrame(rows, columns=_COLUMNS)


def _iterate_variants(
    estimator: Joint, cohort: Cohort, model: JointModel
) -> Iterator[tuple[str, str, Mapping[str, object]]]:
    """Yield the type of each change, its label and the options that it overrides."""
    rank = model.specification.compute_rank(cohort)
    is_large = len(cohort) > _MAX_FINEST_PATIENT_COUNT
    if (node_count := _FINE_NODE_COUNTS[4 if is_large else min(rank, 4)]) > estimator.nodes:
        start = _START_NODE_COUNT if estimator.nodes < _START_NODE_COUNT else node_count
        yield "quadrature", f"{node_count} nodes or more", {"nodes": min(start, node_count)}
    if estimator.robust or estimator.cluster:
        yield "SEs", "model-based", {"robust": False, "cluster": None}
    else:
        yield "SEs", "sandwich", {"robust": True}
    for baseline in BASELINES:
        if baseline != estimator.baseline:
            yield "baseline", baseline, {"baseline": baseline, "knots": None}
    if RECURRENT in model.processes:
        for label, options in _iterate_recurrent_hazards(estimator.recurrent or RecurrentOptions()):
            yield "recurrent hazard", label, {"recurrent": options}

    markers = estimator.resolve_model(cohort.model).markers
    for (name, marker), submodel in zip(markers.items(), model.markers, strict=True):
        times = select_measured_visits(name, cohort).visit_time
        is_normal = submodel.is_normal and get_censoring(name, cohort) is None
        for label, variant in _iterate_trajectories(marker, times, is_normal):
            changed = {**markers, name: variant}
            formulas = {
                "marker": tuple(x.formula for x in changed.values()),
                "random": {key: x.random for key, x in changed.items()},
            }
            yield "trajectory", label + f" for {name}" * (len(markers) > 1), formulas


def _iterate_recurrent_hazards(given: RecurrentOptions) -> Iterator[tuple[str, RecurrentOptions]]:
    """Yield the hazard of recurrent events with another baseline, and on the other time scale."""
    baseline = "weibull" if given.baseline == "spline" else "spline"
    yield baseline, given.model_copy(update={"baseline": baseline, "knots": None})
    time_scale = "calendar" if given.time_scale == "gap" else "gap"
    yield f"{time_scale} time", given.model_copy(update={"time_scale": time_scale, "knots": None})


def _iterate_trajectories(
    marker: MarkerFormula, visit_time: FloatArray, is_normal: bool
) -> Iterator[tuple[str, MarkerFormula]]:
    """Yield one marker's other time trends and random effects, each with its label.

    Unless the marker `is_normal`, each random effect multiplies the cost of quadrature, so it is
    given no random curvature.
    """
    response, _, terms = marker.formula.partition("~")
    knots = np.quantile(np.unique(visit_time), [1 / 3, 2 / 3]).tolist()
    base, quadratic = _remove_time_trend(terms), "time + I(time**2)"
    trends = {"straight line": "time", "quadratic": quadratic, "spline": f"ns(time, knots={knots})"}
    for label, trend in trends.items():
        if not _have_same_terms(f"{base} + {trend}", terms):
            yield label, marker._replace(formula=f"{response}~ {base} + {trend}")
    if _have_same_terms(marker.random, "1"):
        yield "random slopes", marker._replace(random="time")
    elif _have_same_terms(marker.random, "time") and is_normal:
        formula = f"{response}~ {base} + {quadratic}"
        yield "random curvature", marker._replace(formula=formula, random=quadratic)


def _remove_time_trend(formula: str) -> str:
    """Drop the main effects of time, and make the interactions with it linear."""
    terms = parse_terms(formula)
    labels = (":".join(dict.fromkeys(map(_format_linear_factor, term))) for term in terms if term)
    labels_without_trend = dict.fromkeys(label for label in labels if label != "time")
    return " + ".join(["1" if () in terms else "0", *labels_without_trend])


def _format_linear_factor(factor: Expression) -> str:
    if factor.variables == ("time",) and factor.coding != "offset":
        return "time"
    return f"`{factor.text}`" if factor.is_column else factor.text


def _have_same_terms(first: str, second: str) -> bool:
    return set(map(frozenset, parse_terms(first))) == set(map(frozenset, parse_terms(second)))
