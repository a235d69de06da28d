"""The form of the risk page: its fields for a joint fit, and the patient that they describe."""

import math
from collections.abc import Mapping
from functools import partial
from secrets import token_hex
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core.errors import InputError, format_list
from simstudy.core.fit import Fit
from simstudy.io.cells import parse_number
from simstudy.io.cohorts.layout import FIRST_VISIT
from simstudy.io.tables import match_name
from simstudy.models.joint import JointModel
from simstudy.prediction.future import find_change_times
from simstudy.prediction.joint import DEFAULT_HORIZONS, needs_entry_times
from simstudy.prediction.reading import NO_EVENTS
from simstudy.prediction.saved import get_training_summary
from simstudy.prediction.training import (
    get_known_levels,
    get_marker_columns,
    get_offset_columns,
    get_time_varying_names,
    has_recurrent_events,
)
from simstudy.web.forms import ALLOW_EXTREME_LABEL, PATIENT_ID, Field, Form, Submission
from simstudy.web.typed_tables import CellParser, parse_typed_table, split_list


class RiskForm:
    """The fields that `fit` needs for one patient.

    `examples` has the example text of each covariate and of "visits", and `descriptions` the
    meaning and unit of any column.
    """

    def __init__(
        self, fit: Fit[JointModel], examples: Mapping[str, str], descriptions: Mapping[str, str]
    ) -> None:
        self._model, self._training = fit.model, get_training_summary(fit)
        self._examples, self._descriptions = examples, descriptions
        self._levels = get_known_levels(self._model, self._training)
        self._marker_columns = get_marker_columns(self._model)
        # A unique prefix of the input ids, so that no value typed for one fit reaches another.
        prefix = f"fit{token_hex(4)}_"
        self._covariates = {
            name: self._create_covariate_field(f"{prefix}{index}", name)
            for index, name in enumerate(self._model.variables)
        }
        self._visits = self._create_visits_field(f"{prefix}visits")
        self._events = Field(
            f"{prefix}events",
            "Recurrent events, such as exacerbations",
            "All since entry; empty if none. On each line, its time and, if known, its end.",
            kind="lines",
            parse=_parse_events,
            keywords=("recurrent", "episode"),
        )
        needs_entry = needs_entry_times(self._model, self._training)
        self._entry = Field(
            f"{prefix}entry",
            "Entry",
            "The time since which the history is complete. By default, "
            + ("the first measurement." if needs_entry else "0."),
            parse=_parse_time,
            keywords=("entry",),
        )
        history_fields = [self._visits]
        if has_recurrent_events(self._model):
            history_fields.append(self._events)
        if self._model.processes != self._model.causes:
            history_fields.append(self._entry)
        self._now = Field(
            f"{prefix}now",
            "Event-free until",
            "Optional: a time after the last record. The prediction starts there.",
            parse=_parse_time,
        )
        self.horizons = Field(
            f"{prefix}horizons",
            "Times ahead",
            f"In {self.time_unit}, with spaces between them.",
            parse=lambda text: sorted({_parse_time(word) for word in split_list(text)}),
            default="  ".join(f"{horizon:g}" for horizon in DEFAULT_HORIZONS),
            is_required=True,
            keywords=("horizons",),
        )
        self._allow_extreme = Field(f"{prefix}allow_extreme", ALLOW_EXTREME_LABEL, kind="checkbox")
        self.form = Form(
            {
                "Patient": list(self._covariates.values()),
                "History": [*history_fields, self._now],
                "Options": [self.horizons, self._allow_extreme],
            }
        )

    @property
    def time_unit(self) -> str:
        """The unit of time. A fit records it only if it converted dates or durations."""
        options = self._training.read_options
        default = "years" if options.get("origin") else "the fitted data's unit of time"
        return str(options.get("unit") or self._descriptions.get("time", default))

    def build_arguments(self, submission: Submission) -> dict[str, Any] | None:
        """Return the arguments of `read_histories`, or None after adding an error."""
        values = submission.values
        visits = values[self._visits]
        if visits is None:
            visits = self._visits.parse("")
        visits = visits.dropna(subset=self._marker_columns, how="all")
        events = values.get(self._events)
        times = visits["time"] if events is None else pd.concat([visits["time"], events["time"]])
        if (now := self._find_landmark(submission, times)) is None:
            return None
        covariates = {name: values[item] for name, item in self._covariates.items()}
        layout: dict[str, Any] = self._split_covariates(covariates, now) | {
            # Typed times are on the fit's time scale already.
            "origin": None,
            "entry_age": None,
            "entry": FIRST_VISIT if needs_entry_times(self._model, self._training) else None,
        }
        if (entry := values.get(self._entry)) is not None:
            layout["entry"] = "entry"
            layout["patients"]["entry"] = entry
        if has_recurrent_events(self._model):
            layout["recurrent_events"] = (
                NO_EVENTS if events is None else events.assign(id=PATIENT_ID)
            )
        if values[self._allow_extreme]:
            layout["allow_extreme"] = [*visits.columns, *covariates, "horizons"]
        return {
            "visits": visits.assign(id=PATIENT_ID),
            "patients": layout.pop("patients"),
            "now": now,
            "horizons": values[self.horizons],
            "layout": layout,
        }

    def _find_landmark(self, submission: Submission, times: pd.Series[float]) -> float | None:
        now: float | None = submission.values[self._now]
        if now is None and times.empty:
            submission.add_error(f'Enter a measurement, or "{self._now.label}".', self._visits)
            return None
        if now is None:
            return max(submission.values.get(self._entry) or 0.0, times.max())
        if times.max() > now:
            message = (
                f"The last record is at time {times.max():g}, after {now:g}. Clear this "
                "field, or remove the later records."
            )
            submission.add_error(message, self._now)
            return None
        return now

    def _split_covariates(self, covariates: Mapping[str, Any], now: float) -> dict[str, Any]:
        """Return the tables `patients` and, if needed, `time_varying` and `future_covariates`."""
        paths = {
            name: value.set_index("time")[name]
            for name, value in covariates.items()
            if isinstance(value, pd.DataFrame)
        }
        fixed = {name: value for name, value in covariates.items() if name not in paths}
        tables = {"patients": pd.DataFrame([{"id": PATIENT_ID, **fixed}])}
        columns = {name: np.array([value]) for name, value in fixed.items()}
        # Without a plan, a prediction ignores a change time that is after `now`.
        plans = [pd.DataFrame({x: columns[x]}) for x in find_change_times(self._model, columns)]
        if paths:
            changes = pd.DataFrame(paths).sort_index().ffill().reset_index(names="time")
            tables["time_varying"] = changes.assign(id=PATIENT_ID)
            plans.append(changes[changes["time"] > now])
        if plans:
            tables["future_covariates"] = pd.concat(plans, ignore_index=True)
        return tables

    def _create_covariate_field(self, input_id: str, name: str) -> Field:
        create_field = partial(
            Field,
            input_id,
            name,
            example=self._examples.get(name, ""),
            is_required=True,
            keywords=(f"'{name.lower()}'",),
        )
        hint = f"{self._describe_column(name)} {self._describe_role(name)}".strip()
        levels = self._levels.get(name)
        parse = partial(_parse_level, levels) if levels else parse_number
        if name in get_time_varying_names(self._model):
            hint += (
                " Enter one value or, if it changes, a time and the value from then on, on each "
                "line. A time after the start of the prediction is a planned change."
            )
            return create_field(hint, kind="lines", parse=partial(_parse_path, name, parse))
        if levels:
            return create_field(hint, kind="select", choices={x: x for x in ("", *levels)})
        return create_field(hint)

    def _create_visits_field(self, input_id: str) -> Field:
        columns = ("time", *self._marker_columns, *get_offset_columns(self._model))
        parsers = dict.fromkeys(columns, _parse_measurement) | {"time": parse_number}
        sentences = [f"One visit on each line.\ntime: {self._describe_time_scale()}"]
        sentences += [f"{name}: {self._describe_marker(name)}" for name in columns[1:]]
        if len(self._marker_columns) > 1:
            sentences.append("Write NA for a marker that was not measured.")
        return Field(
            input_id,
            f"Measurements: {', '.join(columns)}",
            "\n".join(sentences),
            kind="lines",
            parse=partial(parse_typed_table, parsers=parsers),
            example=self._examples.get("visits", ""),
            keywords=(*(f"'{name.lower()}'" for name in columns), "visit"),
        )

    def _describe_time_scale(self) -> str:
        options = self._training.read_options
        scale = f"in {self.time_unit}"
        if options.get("entry_age"):
            scale = f"age, {scale}"
        elif origin := options.get("origin"):
            scale += " since the first visit" if origin == FIRST_VISIT else f" since {origin}"
        if math.isinf(self._model.follow_up):
            return f"{scale}."
        return f"{scale}; {self._model.first_entry:.3g} to {self._model.follow_up:.3g} in the fit."

    def _describe_marker(self, name: str) -> str:
        if name in self._training.ranges:
            return self._describe_column(name)
        markers = self._model.specification.markers
        centres = dict(zip((x.response for x in markers.submodels), markers.centres, strict=True))
        typical = f", where a typical value is {centres[name]:.3g}" if centres.get(name) else ""
        return f"in the unit of the fitted data{typical}."

    def _describe_column(self, name: str) -> str:
        sentences = [self._descriptions[name]] if name in self._descriptions else []
        if name in self._levels:
            if name in get_time_varying_names(self._model):
                sentences.append(f"One of {format_list(self._levels[name], 20)}.")
        elif fitted := self._training.ranges.get(name):
            separator = "or" if fitted.kind == "binary" else "to"
            sentences.append(f"{fitted.low:g} {separator} {fitted.high:g} in the fit.")
        return " ".join(sentences)

    def _describe_role(self, name: str) -> str:
        """Name the parts of the model that the covariate `name` enters."""
        parts = [
            f"the model of {marker.response}"
            for marker in self._model.markers
            if name in (*marker.fixed.variables, *marker.random.variables)
        ]
        for hazard in self._model.hazards:
            designs = hazard.covariates, hazard.strata, *(x.modifier for x in hazard.associations)
            if any(name in design.variables for design in designs if design):
                parts.append(f"the {hazard.process} hazard")
        return f"It enters: {format_list(parts)}."


def _parse_time(text: str) -> float:
    if (time := parse_number(text)) < 0:
        raise InputError(f"A time cannot be negative; got {time:g}.")
    return time


def _parse_measurement(text: str) -> float | str:
    """Parse a number, or keep the sign of a detection limit for the reader, as in ``<5``."""
    if text.startswith(("<", ">")):
        return f"{text[0]}{parse_number(text[1:])}"
    return parse_number(text)


def _parse_events(text: str) -> pd.DataFrame:
    return parse_typed_table(text, dict.fromkeys(("time", "end"), parse_number), min_width=1)


def _parse_level(levels: tuple[str, ...], text: str) -> str:
    if (level := match_name(levels, text)) is None:
        raise InputError(f"'{text}' is not one of {format_list(levels, 20)}.")
    return level


def _parse_path(name: str, parse_value: CellParser, text: str) -> pd.DataFrame | float | str:
    """Parse a time-varying covariate: one value, or lines of a time and a value."""
    if not any(map(str.isspace, text.strip())):
        return parse_value(text.strip())
    table = parse_typed_table(text, {"time": parse_number, name: parse_value})
    if table.empty or table[name].isna().any() or table["time"].duplicated().any():
        raise InputError("Give exactly one value at each time.")
    return table
