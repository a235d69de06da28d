"""Whole-cohort checks that visits, entry and the end of follow-up share one time scale."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.errors import InputError
from simstudy.io.cohorts.follow_up import FollowUp, summarize_visits
from simstudy.io.cohorts.layout import FIRST_VISIT, NO_ENTRY, format_option
from simstudy.io.cohorts.records import Records

_MIN_UNIT_RATIO = 3.9
"""Just under the smallest ratio of two units: 4 quarters a year, or 4.3 weeks a month."""
_MIN_PATIENT_COUNT = 10
"""In a smaller cohort, ordinary visit patterns resemble a mismatch by chance."""
_MAX_EARLY_CHANGE_RATIO = 25
"""Just under 30 days a month. A smaller ratio is ordinary for a treatment that starts early."""
_AGE_NAME = re.compile(r"(?i:(?<![a-z])age)|Age")
_ENTRY_NAME = re.compile(rf"(?i:entry|enrol|recruit|start)|{_AGE_NAME.pattern}")


@dataclass(frozen=True)
class VisitSpans:
    """The times of the patients who have visits, counted from entry."""

    has_visits: BoolArray
    """A mask of all patients. The other arrays have an element for each that it selects."""
    first_visit: FloatArray
    last_visit: FloatArray
    end: FloatArray
    has_event: BoolArray
    visit_count: int


def check_cohort_times(
    records: Records,
    follow_up: FollowUp,
    is_measured: BoolArray,
    marker_masks: Mapping[str, BoolArray],
    status: IntArray,
    has_hazard: bool,
) -> None:
    """Refuse mismatched time scales, isolated early visits and left truncation without entry."""
    layout, has_event = records.layout, status > 0
    spans = _compute_spans(follow_up, is_measured, has_event)
    if follow_up.end_name and not (layout.same_time_scale or follow_up.is_from_dates):
        evidence = _detect_late_visits(spans) or (has_hazard and _detect_late_ends(records, spans))
        if not evidence and len(marker_masks) > 1:
            evidence = _detect_marker_mismatch(records, follow_up, marker_masks, has_event)
        if evidence:
            raise _create_mismatch_error(f"The visits' '{layout.time}'", follow_up, evidence)
    _check_early_visits(records, follow_up, spans.first_visit)
    has_entry = layout.entry or layout.entry_age or records.patients.find_name("entry")
    if has_hazard and not has_entry:
        _check_immortal_time(records, follow_up, spans, has_event)


def _compute_spans(follow_up: FollowUp, is_measured: BoolArray, has_event: BoolArray) -> VisitSpans:
    times = [follow_up.first_visit, follow_up.last_visit, follow_up.end]
    if follow_up.entry is not None:
        times = [values - follow_up.entry for values in times]
    has_visits = ~np.isnan(times[0])
    rows = has_visits if np.count_nonzero(has_visits) < len(has_event) else slice(None)  # no copy
    first, last, end = (values[rows] for values in times)
    visit_count = int(np.count_nonzero(is_measured))
    return VisitSpans(has_visits, first, last, end, has_event[rows], visit_count)


def _detect_marker_mismatch(
    records: Records,
    follow_up: FollowUp,
    marker_masks: Mapping[str, BoolArray],
    has_event: BoolArray,
) -> str | None:
    """Describe a mismatch in the visits of one marker, whose schedule may well be short."""
    for name, is_measured in marker_masks.items():
        first, last, _ = summarize_visits(records, follow_up.visit_time, is_measured)
        marker_follow_up = replace(follow_up, first_visit=first, last_visit=last)
        spans = _compute_spans(marker_follow_up, is_measured, has_event)
        if evidence := _detect_late_visits(spans) or _detect_short_times(
            spans.last_visit, spans.end, np.inf
        ):
            return f"for the marker '{name}', {evidence}"
    return None


def _detect_short_times(last: FloatArray, end: FloatArray, max_ratio: float) -> str | None:
    """Describe `last` times in a larger unit than `end`, both counted from entry.

    Unless the two are correlated, `end` may be up to `max_ratio` times as long.
    """
    last, end = last[last > 0], end[last > 0]
    if len(end) < _MIN_PATIENT_COUNT:
        return None
    ratio = np.sort(end / last)[len(end) // 200]
    is_correlated = _compute_correlation(last, end) * np.sqrt(len(end)) > 3
    if ratio > (_MIN_UNIT_RATIO if is_correlated else max_ratio):
        return f"follow-up ends at {ratio:.3g} or more times the time of a patient's last row"
    return None


def check_history_times(
    records: Records, follow_up: FollowUp, name: str, patient_index: IntArray, time: FloatArray
) -> None:
    """Refuse a `time_varying` table on another time scale. Its rows are sorted."""
    if records.layout.same_time_scale or follow_up.is_from_dates:
        return
    patient_index, time = patient_index[np.isfinite(time)], time[np.isfinite(time)]
    elapsed, duration = _count_from_entry(follow_up, patient_index, time)
    is_last = np.diff(patient_index, append=-1) != 0
    is_update = np.diff(patient_index, prepend=-1) == 0
    evidence = _detect_outside_rows(elapsed[is_update], duration[is_update], "changes")
    if evidence := evidence or _detect_short_times(
        elapsed[is_last], duration[is_last], _MAX_EARLY_CHANGE_RATIO
    ):
        raise _create_mismatch_error(f"The time_varying table's '{name}'", follow_up, evidence)


def check_recurrence_times(
    records: Records, follow_up: FollowUp, name: str, patient_index: IntArray, time: FloatArray
) -> None:
    """Refuse a `recurrent_events` table on another time scale. Its rows are sorted."""
    if records.layout.same_time_scale or follow_up.is_from_dates:
        return
    elapsed, duration = _count_from_entry(follow_up, patient_index, time)
    is_last = np.diff(patient_index, append=-1) != 0
    evidence = _detect_outside_rows(elapsed, duration, "events")
    if evidence := evidence or _detect_short_times(
        elapsed[is_last], duration[is_last], _MIN_UNIT_RATIO
    ):
        raise _create_mismatch_error(f"The recurrent_events table's '{name}'", follow_up, evidence)


def _count_from_entry(
    follow_up: FollowUp, patient_index: IntArray, time: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each row's `time`, and its patient's end of follow-up, both counted from entry."""
    entry = 0.0 if follow_up.entry is None else follow_up.entry[patient_index]
    return time - entry, follow_up.end[patient_index] - entry


def _create_mismatch_error(subject: str, follow_up: FollowUp, evidence: str) -> InputError:
    return InputError(
        f"{subject} and the end of follow-up '{follow_up.end_name}' seem to differ in unit or "
        f"origin: {evidence}. Convert them to one unit and origin or, if they have one, give "
        f"{format_option('same_time_scale', True)}."
    )


def _detect_outside_rows(elapsed: FloatArray, duration: FloatArray, subject: str) -> str | None:
    """Describe a mismatch that puts rows, which are `subject`, outside their follow-up."""
    inside_count = np.count_nonzero((elapsed > 0) & (elapsed <= duration))
    if len(elapsed) < _MIN_PATIENT_COUNT or inside_count > 0.25 * len(elapsed):
        return None
    if np.count_nonzero(elapsed < 0) > 0.98 * len(elapsed):
        return f"nearly all {subject} come before entry"
    late = elapsed[elapsed > duration.max()]
    if 2 * len(late) <= len(elapsed):
        return None
    # Rows at a cut-off date are close together, whereas rescaled times are dispersed.
    lower, upper = np.quantile(late, [0.25, 0.75])
    if lower < 0.75 * upper or not inside_count:
        return f"{len(late):,} of {len(elapsed):,} {subject} come after the longest follow-up"
    return None


def _check_early_visits(records: Records, follow_up: FollowUp, first_visit: FloatArray) -> None:
    """Report a minority of visits, as with a mistyped year, that are isolated far before entry."""
    if len(first_visit) < _MIN_PATIENT_COUNT or first_visit.min() >= 0:
        return
    start = np.zeros(len(records.ids)) if follow_up.entry is None else follow_up.entry
    max_duration, name = (follow_up.end - start).max(), records.layout.time
    ordered = np.append(np.sort(first_visit[first_visit < 0]), 0.0)
    breaks = np.flatnonzero(np.diff(ordered) > max_duration)
    if len(breaks) and 2 * breaks[-1] < len(first_visit) and not records.is_extreme_allowed(name):
        is_early = follow_up.visit_time - start[records.patient_index] <= ordered[breaks[-1]]
        patient_index = records.patient_index[is_early & (records.patient_index >= 0)]
        records.defects.add(
            f"The column '{name}' puts visits up to {-ordered[0]:.4g} before the start of "
            f"follow-up, which lasts at most {max_duration:.4g}, for "
            f"{records.format_patients(patient_index)}. Correct them or, if they are real, give "
            f"{format_option('allow_extreme', name)}."
        )


def _detect_late_visits(spans: VisitSpans) -> str | None:
    """Describe a mismatch that `trim` would hide by dropping most visits."""
    first, last, end = spans.first_visit, spans.last_visit, spans.end
    is_late = last > end
    if len(end) < 3 or not np.count_nonzero(is_late):
        return None
    if 2 * (count := np.count_nonzero(first > end)) > len(end):
        return f"{count:,} of {len(end):,} patients have all their visits after their end"
    # Visits that continue after a non-terminal event are unrelated to the time of that event.
    ratio = np.median(last[end > 0] / end[end > 0]) if (end > 0).any() else 0.0
    if ratio > 50 or (ratio > 2 and _compute_correlation(last, end) > min(0.7, 2.5 / ratio)):
        return f"a patient's last visit is typically at {ratio:.3g} times their end"
    # A non-terminal event leaves late visits in one of these groups, and a cut-off in the other.
    groups = spans.has_event, ~spans.has_event & (end < end.max())
    if (last - end)[is_late].sum() > 0.4 * last.sum() > 0 and all(
        np.count_nonzero(is_late[group]) > max(3, 0.2 * group.sum()) for group in groups
    ):
        return (
            f"visits continue long after events and censoring alike, for {is_late.sum():,} patients"
        )
    return None


def _detect_late_ends(records: Records, spans: VisitSpans) -> str | None:
    """Describe a mismatch that leaves every visit within follow-up.

    Dropout and short visit schedules lengthen many gaps from the last visit to the end. Only a
    mismatch lengthens them all, so the tests use the smallest gap or ratio.
    """
    last, end = spans.last_visit, spans.end
    if len(end) < 2 or last.sum() > 0.85 * end.sum():
        return None
    gap = end - last
    # In a mismatch, visits stop with follow-up. In a fixed schedule, their end is unrelated.
    z_score = _compute_correlation(last, end) * np.sqrt(len(end))
    is_followed = last > 0
    followed_count = np.count_nonzero(is_followed)
    has_repeats = spans.visit_count > 2 * len(end)
    if len(end) >= _MIN_PATIENT_COUNT and has_repeats and 2 * np.count_nonzero(last < 0) > len(end):
        return f"{np.count_nonzero(last < 0):,} patients have all their visits before their entry"
    if followed_count >= 2:
        ratio = np.sort(end[is_followed] / last[is_followed])[followed_count // 200]
        is_correlated = followed_count >= _MIN_PATIENT_COUNT and z_score > 2.5
        if ratio > (_MIN_UNIT_RATIO if is_correlated else 11 if followed_count >= 5 else 100):
            return f"follow-up lasts at least {ratio:.3g} times as long as a patient's visits"
    if len(end) >= _MIN_PATIENT_COUNT:
        for name, age in _iterate_numeric_columns(records, _AGE_NAME):
            if _contains_age(gap, age[spans.has_visits], last):
                return f"the time from a patient's last visit to their end follows '{name}'"
    event_count = np.count_nonzero(spans.has_event)
    if event_count and spans.visit_count > len(end):
        interval = (last - spans.first_visit).sum() / (spans.visit_count - len(end))
        min_gap = np.sort(gap)[event_count // 100]
        is_censored = np.where(spans.has_event, 0.0, 1.0)
        z_score = max(z_score, _compute_correlation(last, is_censored) * np.sqrt(len(end)))
        is_significant = event_count * min_gap > 6 * np.median(gap[spans.has_event])
        is_systematic = z_score > 3 or min_gap > 4 * last.max()
        if min_gap > 2.5 * interval and is_significant and is_systematic:
            return (
                f"visits are {interval:.3g} apart, but follow-up ends {min_gap:.3g} or more after "
                "a patient's last visit"
            )
    return None


def _contains_age(gap: FloatArray, age: FloatArray, last_visit: FloatArray) -> bool:
    """Return whether the `gap` from the last visit to the end includes the age at entry."""
    remainder = gap - age
    if remainder.std() < 0.5 * min(gap.std(), last_visit.std()):  # also for a centred age
        return True
    is_possible = remainder.min() > -1 and remainder.mean() > 0  # ages may be rounded
    return bool(is_possible and _compute_correlation(gap, age) > max(0.3, 3 / np.sqrt(len(gap))))


def _check_immortal_time(
    records: Records, follow_up: FollowUp, spans: VisitSpans, has_event: BoolArray
) -> None:
    """Report a left-truncated cohort that has no entry times."""
    if spans.first_visit.max() <= 0:
        return
    first_visit = np.clip(spans.first_visit, 0, spans.end)
    time_before, total_time = first_visit.sum(), spans.end.sum()
    if not (0.1 * total_time < time_before < total_time and has_event.any()):
        return
    entry_names = [
        name
        for name, values in _iterate_numeric_columns(records, _ENTRY_NAME)
        if np.mean(np.abs(values[spans.has_visits] - first_visit)) < 0.2 * first_visit.mean()
    ]
    has_entry_column = entry_names and len(first_visit) >= _MIN_PATIENT_COUNT
    if has_entry_column or _has_event_deficit(follow_up.end, has_event, spans, first_visit):
        records.defects.add(
            f"{time_before / total_time:.0%} of follow-up comes before the patients' first visits, "
            "and would be immortal time if they entered late, as when time is age. Name the column "
            "with the time at which they came under observation as "
            f"{format_option('entry', *entry_names[:1])}, or give "
            f"entry='{FIRST_VISIT}'. If all were at risk from time 0, give "
            f"{format_option('entry', NO_ENTRY)}."
        )


def _has_event_deficit(
    end: FloatArray, has_event: BoolArray, spans: VisitSpans, first_visit: FloatArray
) -> bool:
    """Return whether too few patients have the event before a first visit to be at risk then."""
    unvisited_ends = end[~spans.has_visits]
    proportion_before = first_visit.sum() / spans.end.sum()
    if len(unvisited_ends) < 0.05 * len(end) and proportion_before > (0.5 if len(end) > 9 else 0.8):
        return True

    # A log-rank comparison, among those at risk, of the patients with and without a visit so far.
    event_times = end[has_event]

    def count_at_or_after(times: FloatArray) -> IntArray:
        return np.asarray(len(times) - np.sort(times).searchsorted(event_times))

    unvisited_counts = count_at_or_after(np.append(first_visit, unvisited_ends))
    unvisited_proportions = unvisited_counts / count_at_or_after(end)
    is_unvisited = np.ones(len(end), bool)
    is_unvisited[spans.has_visits] = first_visit == spans.end
    # Patients who never have a visit dilute the comparison, but least so at early times.
    for is_counted in (unvisited_proportions > 0, unvisited_proportions > 0.5):
        expected = unvisited_proportions[is_counted].sum()
        observed = np.count_nonzero(is_unvisited[has_event][is_counted])
        if observed < min(0.5 * expected, expected - 3 * np.sqrt(expected)):
            return True

    # Before nearly all first visits there is no such comparison, so assume a constant hazard.
    earliest_visit = np.quantile(first_visit, 0.05)
    exposure = earliest_visit * len(first_visit)
    expected = spans.has_event.sum() * exposure / (spans.end - first_visit).sum()
    observed = np.count_nonzero(unvisited_ends < earliest_visit)
    return bool(exposure > 0.2 * spans.end.sum() and expected > 15 and observed < 0.02 * expected)


def _iterate_numeric_columns(
    records: Records, name_pattern: re.Pattern[str]
) -> Iterator[tuple[str, FloatArray]]:
    """Yield the numeric columns with a matching name and one value per patient."""
    for name, column in records.patients.frame.items():
        if name_pattern.search(str(name)) and column.dtype.kind in "fiu":
            values = column.to_numpy(float, na_value=np.nan)
            values, varying = records.collapse_visits(values) if records.is_long else (values, ())
            if not len(varying):
                yield str(name), values


def _compute_correlation(x: FloatArray, y: FloatArray) -> float:
    scale = x.std() * y.std()
    return float(np.mean((x - x.mean()) * (y - y.mean())) / scale) if scale > 0 else 0.0
