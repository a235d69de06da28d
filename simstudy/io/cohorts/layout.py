"""The options that describe a cohort's tables: column names, codes and date handling."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from simstudy.core.options import Options
from simstudy.io.cells import normalize_label

FIRST_VISIT = "first_visit"
"""The value of `origin` or `entry` that selects each patient's first measurement."""
NO_ENTRY = "none"
"""The value of `entry` that puts all patients at risk from time 0."""
ALL_COLUMNS = "*"
"""The key of `missing` that selects every column except the id."""


class CohortLayout(Options):
    """The read options. The default column names are those of `Cohort.patients`."""

    id: str = "id"
    visit_id: str | None = None
    """The visits' id column, if its name differs from `id`."""
    time: str = "time"
    """The time of a visit."""
    event_time: str | None = None
    """The end of follow-up: by default the patients' `time` or `event_time`."""
    event: str = "event"
    censored: tuple[str, ...] = ()
    """The codes in `event` that mean no event. Any other code is then a cause."""
    cause: str | None = None
    entry: str | None = None
    entry_age: str | None = None
    """Age at time 0. It is added to every time, so that age is the time scale."""
    dropout_time: str | None = None
    dropout_event: str | None = None
    start: str | None = None
    """The time of a change in `time_varying` or, with `stop`, the start of an interval."""
    stop: str | None = None
    """The end of an interval, in `time_varying` or the patients table."""
    recurrent_time: str | None = None
    """The time of an event in `recurrent_events`, if its name differs from `time`."""
    recurrent_end: str | None = None
    """The end of an episode in `recurrent_events`: by default `end` or `stop`, if present."""
    origin: str | None = None
    """The date from which times are counted."""
    unit: Literal["years", "months", "weeks", "days"] = "years"
    """The unit to which dates and durations are converted."""
    dates: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    """The encoding of text files that are neither Unicode nor cp1252."""
    trim: bool = False
    """Exclude visits after follow-up, and recurrent events outside it, instead of refusing them."""
    missing: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Missing-value codes by column. Codes that are given without a column apply to all."""
    allow_extreme: tuple[str, ...] = ()
    """Columns whose extreme values are real."""
    allow_duplicates: bool = False
    """Visits with the same id, time and marker are separate measurements."""
    same_time_scale: bool = False
    """Visit times and the end of follow-up have one unit and origin: skip that check."""

    @field_validator("censored", "allow_extreme", mode="before")
    @classmethod
    def _parse_labels(cls, labels: Any) -> tuple[str | None, ...]:
        is_collection = isinstance(labels, list | tuple | set)
        return tuple(map(normalize_label, labels if is_collection else [labels]))

    @field_validator("missing", mode="before")
    @classmethod
    def _parse_codes(cls, codes: Any) -> dict[str, tuple[str | None, ...]]:
        by_column = codes if isinstance(codes, Mapping) else {ALL_COLUMNS: codes}
        return {name: cls._parse_labels(labels) for name, labels in by_column.items()}


def format_option(name: str, value: object = None) -> str:
    """Return an option in Python and command-line syntax, for a message."""
    flag = name.replace("_", "-")
    if value is True:
        return f"{name}=True (--{flag})"
    if value is None:
        return f"{name}= (--{flag})"
    argument = f'"{value}"' if " " in str(value) else value
    return f"{name}={value!r} (--{flag} {argument})"
