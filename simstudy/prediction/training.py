"""The input columns of a fitted model, and their summary in the training data."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from simstudy.core.arrays import Column, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.fit import Fit
from simstudy.core.options import Options
from simstudy.core.parameters import ParameterKey
from simstudy.formula.design import Design
from simstudy.formula.factor import Factor
from simstudy.formula.parser import parse_response
from simstudy.formula.syntax import Name
from simstudy.io.cohorts.layout import CohortLayout
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import MixedModel
from simstudy.models.processes import RECURRENT


class ModelInputs(NamedTuple):
    """The markers and designs of a model that predicts without a joint distribution of them."""

    markers: tuple[MixedModel, ...]
    designs: list[Design]


type FittedModel = JointModel | MixedModel | ModelInputs

_INTERVAL_QUANTILES = (0.05, 0.95)
_INFERRED_RANGE_SDS = 2.5  # about the extremes of 100 normal values
_BINARY_VARIANCE_TOLERANCE = 1e-3


class ValueRange(Options):
    """Bounds of a column in the fitted data.

    A `binary` column takes only the values `low` and `high`. A `skewed` one is non-negative, with
    a long right tail.
    """

    low: float
    high: float
    kind: Literal["continuous", "skewed", "binary"] = "continuous"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low={self.low:g} exceeds high={self.high:g}")
        return self


class TrainingSummary(Options):
    """A fit's read options and the ranges of its columns. It holds no patient's exact value."""

    read_options: dict[str, Any] = Field(default_factory=dict)
    ranges: dict[str, ValueRange] = Field(default_factory=dict)
    """By column: the markers, the numeric covariates and the visits' `time`, where known."""
    levels: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The values of each text covariate, including one that a formula only compares with text."""
    visit_interval: ValueRange | None = None
    """The central 90% of the patients' mean times between visits."""
    has_delayed_entry: bool = False
    episode_duration: float | None = Field(default=None, ge=0)
    """The mean duration of a recurrent event, if it is known."""

    @field_validator("read_options")
    @classmethod
    def _check_read_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        CohortLayout.parse(options)
        return options


def get_marker_models(model: FittedModel) -> tuple[MixedModel, ...]:
    return (model,) if isinstance(model, MixedModel) else model.markers


def get_marker_columns(model: FittedModel) -> tuple[str, ...]:
    """Return the columns on the left-hand sides of the marker formulas."""
    responses = (parse_response(marker.response) for marker in get_marker_models(model))
    return tuple(dict.fromkeys(name for response in responses for name in response.variables))


def get_offset_columns(model: FittedModel) -> tuple[str, ...]:
    """Return the columns that only the markers' offsets read. They may vary from visit to visit."""
    offsets = (parse_response(x.offset) for x in get_marker_models(model) if x.offset)
    names = dict.fromkeys(name for offset in offsets for name in offset.variables)
    return tuple(name for name in names if name not in ("time", *get_covariate_names(model)))


def has_recurrent_events(model: FittedModel) -> bool:
    return isinstance(model, JointModel) and RECURRENT in model.processes


def get_time_varying_names(model: FittedModel) -> frozenset[str]:
    """Return a joint model's time-varying covariates. A mixed model does not record them."""
    return (
        model.specification.markers.time_varying if isinstance(model, JointModel) else frozenset()
    )


def get_stored_columns(cohort: Cohort) -> dict[str, Column]:
    """Return each column's values: by patient, by visit, or by row of a time-varying covariate."""
    paths = {name: path.values for name, path in cohort.covariate_paths.items()}
    return {**cohort.covariates, **cohort.measurements, **paths, "time": cohort.visit_time}


def get_covariate_names(model: FittedModel) -> list[str]:
    names = (name for design in get_designs(model) for name in design.variables)
    return [name for name in dict.fromkeys(names) if name != "time"]


def get_category_levels(model: FittedModel) -> dict[str, tuple[str, ...]]:
    """Return the levels of each column that the model codes as a category."""
    return {name: factor.levels for name, factor in _list_column_factors(model) if factor.levels}


def get_known_levels(model: FittedModel, training: TrainingSummary) -> dict[str, tuple[str, ...]]:
    """Return the levels of each covariate that is text or is coded as a category."""
    return training.levels | get_category_levels(model)


def get_designs(model: FittedModel) -> list[Design]:
    return [model.fixed, model.random] if isinstance(model, MixedModel) else model.designs


def _list_column_factors(model: FittedModel) -> list[tuple[str, Factor]]:
    """List the factors that code an untransformed covariate, as `x`, `C(x)` and `ns(x, 3)` do."""
    return [
        (name, factor)
        for design in get_designs(model)
        for factor in design.factors
        for name in factor.expression.variables
        if name != "time" and isinstance(factor.expression.node, Name)
    ]


def summarize_training(fit: Fit[FittedModel]) -> TrainingSummary:
    """Summarise `fit.cohort` or, if it is None, infer the covariates' ranges from the model."""
    if (cohort := fit.cohort) is None:
        return TrainingSummary(ranges=dict(_infer_covariate_ranges(fit)))
    columns = get_stored_columns(cohort)
    ranges, levels = {}, {}
    visit_columns = *get_marker_columns(fit.model), *get_offset_columns(fit.model), "time"
    for name in (*visit_columns, *get_covariate_names(fit.model)):
        if columns[name].dtype.kind in "fiub":
            ranges[name] = _summarize_column(columns[name].astype(float), name != "time")
        else:
            levels[name] = tuple(sorted(set(columns[name].tolist())))
    intervals, visit_interval = compute_visit_intervals(cohort)[0], None
    if len(intervals := intervals[intervals > 0]):
        low, high = (_round_outwards(x, x) for x in np.quantile(intervals, _INTERVAL_QUANTILES))
        visit_interval = ValueRange(low=low[0], high=high[1])
    episode_duration = None
    if has_recurrent_events(fit.model) and (events := cohort.recurrences):
        episode_duration = float(np.mean(events.end - events.time))
    return TrainingSummary(
        read_options=dict(cohort.read_options),
        ranges=ranges,
        levels=levels,
        visit_interval=visit_interval,
        has_delayed_entry=bool(cohort.entry_times.any()),
        episode_duration=episode_duration,
    )


def compute_visit_intervals(cohort: Cohort) -> tuple[FloatArray, FloatArray]:
    """Return each patient's mean time between distinct visits (0 if none), and the gap count."""
    gaps = np.diff(cohort.visit_time) * (np.diff(cohort.visit_patient) == 0)
    patient_index = cohort.visit_patient[1:]
    gap_counts = np.bincount(patient_index, gaps > 0, len(cohort)).astype(float)
    return np.bincount(patient_index, gaps, len(cohort)) / np.maximum(gap_counts, 1), gap_counts


def _summarize_column(values: FloatArray, may_be_binary: bool) -> ValueRange:
    values = values[np.isfinite(values)]
    low, high = float(values.min()), float(values.max())
    has_two_codes = high - low == 1 and low.is_integer() and np.isin(values, (low, high)).all()
    if may_be_binary and has_two_codes:
        return ValueRange(low=low, high=high, kind="binary")
    # The median is in the lowest third of the range.
    is_skewed = low >= 0 and 2 * np.count_nonzero(values < (2 * low + high) / 3) > len(values)
    low, high = _round_outwards(low, high)
    return ValueRange(low=low, high=high, kind="skewed" if is_skewed else "continuous")


def _round_outwards(low: float, high: float) -> tuple[float, float]:
    """Move both bounds strictly outwards to round numbers, since an extreme is a patient's value.

    The step is a power of ten between 1/50 and 1/5 of the width. The sign of `low` is kept.
    """
    digits = -math.floor(math.log10((high - low or abs(high) or 1) / 5))
    step = 10.0**-digits
    lower = round((math.ceil(round(low / step, 6)) - 1) * step, digits)
    upper = round((math.floor(round(high / step, 6)) + 1) * step, digits)
    return (max(lower, 0.0) if low >= 0 else lower), upper


def _infer_covariate_ranges(fit: Fit[FittedModel]) -> Iterator[tuple[str, ValueRange]]:
    """Recover the covariates' distributions from the information matrix of the estimates.

    For a covariate x with a main effect, the entries of (intercept, intercept), (intercept, x) and
    (x, x) are sums over patients of w, w x and w x^2, with the same weights w. They give the
    weighted mean and variance of x.
    """
    for name, factor in _list_column_factors(fit.model):
        if factor.knots:
            low, high = _round_outwards(factor.knots[0], factor.knots[-1])
            yield name, ValueRange(low=low, high=high, kind="skewed" if low == 0 else "continuous")
    if fit.covariance is None or not (is_estimated := fit.covariance.diagonal() > 0).any():
        return
    keys = list(compress(fit.keys, is_estimated))
    covariance = np.nan_to_num(fit.covariance[np.ix_(is_estimated, is_estimated)])
    scale = np.outer(*[np.sqrt(covariance.diagonal())] * 2)
    information = np.linalg.pinv(covariance / scale, 1e-12, hermitian=True) / scale
    covariates = set(get_covariate_names(fit.model)) - get_time_varying_names(fit.model)
    for row, key in enumerate(keys):
        if key.block not in ("marker", "hazard") or key.term not in covariates:
            continue
        covariates.remove(key.term)
        indices = [index for index, other in enumerate(keys) if _is_intercept_of(other, key)]
        if (total := information[np.ix_(indices, indices)].sum()) > 0:
            mean = information[row, indices].sum() / total
            if (variance := information[row, row] / total - mean**2) > 0:
                yield key.term, _estimate_range(float(mean), float(variance))


def _is_intercept_of(key: ParameterKey, main_effect: ParameterKey) -> bool:
    """Return whether `key` is an intercept or a baseline piece in `main_effect`'s predictor."""
    block = "marker" if main_effect.block == "marker" else "baseline"
    is_level = key.term == "intercept" or (block == "baseline" and key.term.startswith("piece"))
    return is_level and (key.block, key.process, key.marker) == (
        block,
        main_effect.process,
        main_effect.marker,
    )


def _estimate_range(mean: float, variance: float) -> ValueRange:
    code, proportion = divmod(mean, 1)
    if math.isclose(variance, proportion * (1 - proportion), rel_tol=_BINARY_VARIANCE_TOLERANCE):
        return ValueRange(low=code, high=code + 1, kind="binary")
    sd = math.sqrt(variance)
    half_width = _INFERRED_RANGE_SDS * sd
    # A non-negative column this close to 0 would have a long right tail.
    tail_factor = 3 if 0.7 * sd < mean < 2 * sd else 1
    digits = 1 - math.floor(math.log10(sd))
    low, high = round(mean - half_width, digits), round(mean + tail_factor * half_width, digits)
    return ValueRange(low=low, high=high)
