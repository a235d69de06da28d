"""`score_risks` and `calibration_table`: a user's risks, validated against observed outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError, format_list
from simstudy.io.cells import normalize_label
from simstudy.metrics.prediction import (
    HORIZON_TOLERANCE,
    CaseControlWeights,
    compute_risk_scores,
    estimate_cumulative_incidence,
    is_within_horizon,
)

type Code = int | str

_CENSORING_CODES = ("0", "false", "no", "censored", "alive")
_MISSING_CODES = ("", ".", "-", "na", "n/a", "nan", "null")
_MAX_EARLY_EVENT_COUNT = 20
"""Distinct event times within twice the first exit time. Under a constant hazard from time 0,
this many have a probability of 2**-20."""


@dataclass(frozen=True)
class _HorizonSample:
    """The predictions for one horizon, with follow-up from the time of prediction."""

    horizon: float
    risk: FloatArray
    time: FloatArray
    has_event: BoolArray
    is_cause: BoolArray


@overload
def score_risks(
    risk: ArrayLike,
    time: ArrayLike,
    event: ArrayLike,
    horizon: float,
    cause: Code | None = None,
    *,
    now: ArrayLike | None = None,
    censored: Code | Sequence[Code] | None = None,
) -> dict[str, float]: ...
@overload
def score_risks(
    risk: ArrayLike,
    time: ArrayLike,
    event: ArrayLike,
    horizon: Sequence[float] | FloatArray | pd.Series[float],
    cause: Code | None = None,
    *,
    now: ArrayLike | None = None,
    censored: Code | Sequence[Code] | None = None,
) -> pd.DataFrame: ...
def score_risks(
    risk: ArrayLike,
    time: ArrayLike,
    event: ArrayLike,
    horizon: ArrayLike,
    cause: Code | None = None,
    *,
    now: ArrayLike | None = None,
    censored: Code | Sequence[Code] | None = None,
) -> dict[str, float] | pd.DataFrame:
    """Compute the AUC, Brier score and calibration of predicted risks.

    Censoring is handled by inverse probability of censoring weights (IPCW).

    Parameters
    ----------
    risk
        Each patient's risk of an event within `horizon`. For a list of horizons, a column for
        each; a single column is scored at every one.
    time
        The end of each patient's follow-up.
    event
        Each patient's outcome: a censoring code, or else a cause's number or name.
    horizon
        A duration, a list of durations, or the `horizon` column of a long table of risks.
    cause
        The value of `event` that the risks are for. By default, any event.
    now
        The time of prediction on the scale of `time`, as one number or one for each patient. By
        default, `time` counts from the prediction.
    censored
        The values of `event` that mean no event. By default 0, false, "no", "censored", "alive".

    Returns
    -------
    dict or pandas.DataFrame
        `auc`, `brier`, `observed_expected` and `calibration_slope`. Unless `horizon` is one
        number, they are the columns of a table that is indexed by horizon.

    Raises
    ------
    InputError
        If an argument is invalid, `time` has another origin, or no event precedes a horizon.

    References
    ----------
    Blanche, Dartigues and Jacqmin-Gadda (2013). Estimating and comparing time-dependent areas
    under receiver operating characteristic curves for censored event times with competing risks.
    Statistics in Medicine 32, 5381-5397.
    """
    scores = {}
    for sample in _read_samples(risk, time, event, horizon, cause, now, censored):
        if not (sample.is_cause & is_within_horizon(sample.time, sample.horizon)).any():
            raise InputError(
                f"No event occurs within horizon={sample.horizon:g}, so the AUC is undefined. "
                "Check the origin and the unit of `time`, or use a longer horizon."
            )
        outcomes = CaseControlWeights.from_ipcw(
            sample.time, sample.has_event, sample.is_cause, sample.horizon
        )
        scores[sample.horizon] = compute_risk_scores(sample.risk, outcomes)
    if np.ndim(horizon) == 0:
        return scores.popitem()[1]
    return pd.DataFrame.from_dict(scores, orient="index").rename_axis("horizon")


def calibration_table(
    risk: ArrayLike,
    time: ArrayLike,
    event: ArrayLike,
    horizon: ArrayLike,
    cause: Code | None = None,
    groups: int = 10,
    *,
    now: ArrayLike | None = None,
    censored: Code | Sequence[Code] | None = None,
) -> pd.DataFrame:
    """Compare predicted with observed risk, in quantile groups of the prediction.

    Parameters
    ----------
    risk, time, event, horizon, cause, now, censored
        As for `score_risks`.
    groups
        The number of groups. Equal risks share a group.

    Returns
    -------
    pandas.DataFrame
        `patients`, `predicted` and `observed`, after `horizon` unless that is one number.
        `observed` is the Aalen-Johansen estimate, or NaN if the group's follow-up ends in
        censoring before the horizon.

    Raises
    ------
    InputError
        If an argument is invalid, or `time` has another origin.
    """
    rows = []
    for sample in _read_samples(risk, time, event, horizon, cause, now, censored):
        if groups not in range(1, len(sample.risk) + 1):
            raise InputError(f"groups={groups} must be an integer in [1, {len(sample.risk)}].")
        group = np.quantile(sample.risk, np.arange(1, groups) / groups).searchsorted(sample.risk)
        for members in (group == index for index in np.unique(group)):
            times, has_event = sample.time[members], sample.has_event[members]
            (observed,) = estimate_cumulative_incidence(
                times, has_event, sample.is_cause[members], np.array([sample.horizon])
            )
            ends_in_censoring = not has_event[times == times.max()].all()
            if ends_in_censoring and not _has_follow_up_until(times, sample.horizon):
                observed = np.nan
            rows.append((sample.horizon, len(times), sample.risk[members].mean(), observed))
    table = pd.DataFrame(rows, columns=["horizon", "patients", "predicted", "observed"])
    return table if np.ndim(horizon) else table.drop(columns="horizon")


def _has_follow_up_until(time: FloatArray, horizon: float) -> bool:
    return bool(time.max() >= horizon * (1 - HORIZON_TOLERANCE))


def _read_samples(
    risk: ArrayLike,
    time: ArrayLike,
    event: ArrayLike,
    horizon: ArrayLike,
    cause: Code | None,
    now: ArrayLike | None,
    censored: Code | Sequence[Code] | None,
) -> list[_HorizonSample]:
    """Validate the arguments, and split them by horizon."""
    _check_row_order(risk, time, event, now)
    arguments = {"risk": risk, "time": time, "horizon": horizon, "now": 0 if now is None else now}
    risks, times, horizons, origin = _convert_to_numbers(arguments)
    if not (
        times.ndim == 1
        and np.shape(event) == risks.shape[:1] == times.shape
        and origin.shape in ((), times.shape)
    ):
        raise InputError(
            "`risk`, `time`, `event` and any `now` must each have one number for every patient; "
            f"got shapes {risks.shape}, {times.shape}, {np.shape(event)} and {origin.shape}."
        )
    times, defects = times - origin, DefectList()
    if risks.min() < 0 or risks.max() > 1:
        defects.add(
            f"`risk` must be in [0, 1]; got min={risks.min():g}, max={risks.max():g}. "
            "Divide percentages by 100."
        )
    if times.min() < 0:
        defects.add(
            f"`time` precedes the prediction in {np.count_nonzero(times < 0):,} rows. Keep only "
            "the patients at risk."
        )
    with defects.collect_errors():
        has_event, is_cause = _parse_events(event, cause, censored)
        if now is None:
            _check_time_origin(times, has_event, horizons.min())
    with defects.collect_errors():
        selections = _select_horizons(risks, times, horizons)
        for value, (_, rows) in selections.items():
            if not (value > 0 and _has_follow_up_until(times[rows], value)):
                defects.add(
                    f"horizon={value:g} must be positive and lie within follow-up, which ends at "
                    f"{times[rows].max():g}."
                )
    defects.raise_if_any()
    return [
        _HorizonSample(value, column[rows], times[rows], has_event[rows], is_cause[rows])
        for value, (column, rows) in selections.items()
    ]


def _check_row_order(*arguments: object) -> None:
    indexes = [arg.index for arg in arguments if isinstance(arg, pd.Series | pd.DataFrame)]
    for index in indexes[1:]:
        # A default index carries no identity, so only other labels can contradict each other.
        is_labelled = not any(isinstance(x, pd.RangeIndex) for x in (index, indexes[0]))
        if is_labelled and not index.equals(indexes[0]) and set(index) == set(indexes[0]):
            raise InputError(
                "`risk`, `time` and `event` have the same index labels in different orders. Join "
                "them into one table first."
            )


def _convert_to_numbers(arguments: dict[str, ArrayLike]) -> list[FloatArray]:
    arrays, defects = [], DefectList()
    for name, argument in arguments.items():
        try:
            is_date = np.asarray(argument).dtype.kind in "mM"
            values = np.asarray(np.nan if is_date else argument, dtype=float)
        except TypeError, ValueError:
            values = np.array(np.nan)
        if not (values.size and np.isfinite(values).all()):
            defects.add(f"`{name}` must hold finite numbers, with none missing.")
        arrays.append(values)
    defects.raise_if_any()
    return arrays


def _normalize_code(code: object) -> str:
    label = (normalize_label(code) or "").casefold()
    return {"true": "1", "false": "0"}.get(label, label)


def _parse_events(
    event: Any, cause: Code | None, censored: Code | Sequence[Code] | None
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the patients with any event, and with the predicted cause."""
    index, distinct = pd.factorize(pd.Series(event), use_na_sentinel=False)
    labels = np.array([_normalize_code(code) for code in distinct])
    code_list = format_list(sorted(set(labels)))
    if (is_missing := np.isin(labels, _MISSING_CODES)[index]).any():
        raise InputError(f"`event` is missing in {is_missing.sum():,} rows. Give each an outcome.")
    if censored is None:
        is_event = ~np.isin(labels, _CENSORING_CODES)
        # R's 1 and 2, or unknown words, may include a code for censoring.
        is_unknown = len(set(labels)) > 1 and is_event.all()
        if is_unknown or not all(_is_cause_code(label) for label in labels):
            raise InputError(
                f"`event` holds {code_list}. Name the codes that mean no event with censored=, "
                "which is [] if there are none."
            )
    else:
        codes = [_normalize_code(code) for code in np.atleast_1d(censored).tolist()]
        if unknown := set(codes) - set(labels):
            raise InputError(f"`censored` has {format_list(unknown)}; `event` holds {code_list}.")
        is_event = ~np.isin(labels, codes)
    is_cause = is_event if cause is None else is_event & (labels == _normalize_code(cause))
    if cause is not None and not is_cause.any():
        raise InputError(
            f"No event has status {cause!r}: `event` holds {code_list}. For a cause by name, pass "
            "the column of names as `event`, such as a cohort's patients['cause']."
        )
    return is_event[index], is_cause[index]


def _is_cause_code(label: str) -> bool:
    """Whether `label` is a name or a whole number, rather than a negative or fractional one."""
    return label.isdigit() or any(character.isalpha() for character in label)


def _check_time_origin(time: FloatArray, has_event: BoolArray, horizon: float) -> None:
    first_exit = time.min()
    early_event_count = len(np.unique(time[has_event & (time <= 2 * first_exit)]))
    if not is_within_horizon(time, horizon).any() or early_event_count >= _MAX_EARLY_EVENT_COUNT:
        raise InputError(
            f"`time` must count from the prediction, in the unit of horizon={horizon:g}, but no "
            f"follow-up ends before {first_exit:g}. Give the time of prediction on the scale of "
            "`time` as now=, or now=0 if the origin is right."
        )


def _select_horizons(
    risk: FloatArray, time: FloatArray, horizons: FloatArray
) -> dict[float, tuple[FloatArray, BoolArray]]:
    """Return the column of risks and the mask of rows for each horizon."""
    values, horizon_count = list(dict.fromkeys(horizons.ravel().tolist())), horizons.size
    if risk.ndim == 1 and horizons.shape == time.shape and len(values) < horizon_count:
        return {value: (risk, horizons == value) for value in values}
    if len(values) < horizon_count or risk.shape[1:] not in ((), (1,), (horizon_count,)):
        raise InputError(
            f"`risk` has shape {risk.shape} for the horizons {format_list(horizons.ravel())}. "
            "Give a column for each distinct horizon."
        )
    if risk.ndim == 1 and horizon_count > 1 and len(time) % horizon_count == 0:
        layouts = time.reshape(horizon_count, -1), time.reshape(-1, horizon_count).T
        if any((layout == layout[0]).all() for layout in layouts):
            raise InputError(
                f"Each patient has {horizon_count} rows, apparently one for each horizon. Pass the "
                "table's `horizon` column as horizon=."
            )
    columns = np.broadcast_to(risk.reshape(len(time), -1), (len(time), horizon_count)).T
    all_rows = np.ones(len(time), bool)
    return {value: (column, all_rows) for value, column in zip(values, columns, strict=True)}
