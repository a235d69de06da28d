"""The plot of one patient's dynamic predictions at successive landmark times."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.io.tables import TableSource
from simstudy.models.families import Poisson
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import evaluate_response, select_measured_visits
from simstudy.prediction.forecasts import compute_recurrence_probabilities, compute_risks
from simstudy.prediction.history import Now, get_prediction_times, truncate_history
from simstudy.prediction.joint import (
    DEFAULT_DRAW_COUNT,
    create_draws,
    read_histories,
    validate_horizons,
)
from simstudy.prediction.marker_forecasts import forecast_markers
from simstudy.prediction.sampling import ParameterDraws
from simstudy.prediction.saved import get_joint_fit
from simstudy.prediction.training import has_recurrent_events
from simstudy.rendering.colours import BLUE, GREEN, GREY, ORANGE, PINK, RED, TEXT_COLOUR
from simstudy.rendering.style import PAGE_WIDTH, apply_style, create_figure

_HORIZON_COUNT = 21
_MAX_PANELS = 8
_MIN_PANEL_WIDTH = PAGE_WIDTH / 4
_CAUSE_STYLES = ((RED, "-"), (GREEN, "--"), (ORANGE, "-."), (PINK, ":"))


def plot_prediction(
    fit: Fit | str | Path,
    visits: TableSource | Cohort,
    patients: TableSource | None = None,
    *,
    patient: object = None,
    horizon: float = 3.0,
    panels: int = 4,
    now: Now = None,
    future_covariates: TableSource | None = None,
    draws: int = DEFAULT_DRAW_COUNT,
    level: float = 0.95,
    seed: int = 0,
    **layout: Any,
) -> Figure:
    """Plot one patient's markers and risk up to `horizon` ahead, as predicted at several visits.

    Each panel uses only the measurements and covariate values up to its own landmark.

    Parameters
    ----------
    fit, visits, patients, now, future_covariates, draws, level, seed, **layout
        As in `predict_risk`.
    patient
        The patient's id, required if the tables hold several patients.
    horizon
        The time that each panel predicts beyond its landmark.
    panels
        The number of landmark times, from the first visit to `now`.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If `patient` or `panels` is invalid, and as in `predict_risk`.
    """
    fit = get_joint_fit(fit)
    if panels not in range(1, _MAX_PANELS + 1):
        raise InputError(f"panels must be an integer from 1 to {_MAX_PANELS}; got {panels!r}.")
    layout["future_covariates"] = future_covariates
    cohort = read_histories(fit, visits, patients, horizon, now, layout, patient)
    parameter_draws = create_draws(fit.model, draws, seed)
    max_horizon = validate_horizons(horizon).max()
    figure = draw_predictions(fit.model, cohort, now, max_horizon, panels, parameter_draws, level)
    figure.suptitle(f"Patient {cohort.ids[0]}: predictions with {100 * level:g}% intervals")
    return figure


@apply_style
def draw_predictions(
    model: JointModel,
    cohort: Cohort,
    now: Now,
    max_horizon: float,
    max_panel_count: int,
    draws: ParameterDraws,
    level: float,
    min_width: float = PAGE_WIDTH,
) -> Figure:
    """Draw the figure of `plot_prediction` for the one validated patient of `cohort`."""
    horizons = np.linspace(0, max_horizon, _HORIZON_COUNT)
    landmarks = _choose_landmarks(cohort, now, max_panel_count)
    panel_count, marker_count = len(landmarks), len(model.markers)
    copies = cohort.select_patients(np.zeros(panel_count, np.int64))
    history = truncate_history(model, copies, landmarks)
    forecasts = forecast_markers(model, history, horizons, draws, level)
    risk = compute_risks(model, history, horizons, draws, level)[..., : len(model.causes)]
    outcomes = list(model.causes)
    if has_recurrent_events(model):
        recurrence = compute_recurrence_probabilities(model, history, horizons, draws, level)
        risk = np.concatenate([risk, recurrence[..., None]], axis=-1)
        outcomes.append("recurrence")

    width = max(min_width, panel_count * _MIN_PANEL_WIDTH)
    figure = create_figure(width, 2.8 + 1.6 * marker_count)
    axes = figure.subplots(marker_count + 1, panel_count, sharex=True, sharey="row", squeeze=False)
    for row, marker, columns in zip(axes[:-1], model.markers, forecasts, strict=True):
        measured = select_measured_visits(marker.response, cohort)
        observed = evaluate_response(marker.response, measured)
        if isinstance(marker.family, Poisson):  # as the forecast is, for an offset of 0
            observed = observed / np.exp(marker.evaluate_offset(measured))
        for index, landmark in enumerate(landmarks):
            _draw_measurements(row[index], measured.visit_time, observed, landmark)
            _draw_forecast(
                row[index], landmark + horizons, {k: x[index] for k, x in columns.items()}
            )
        row[0].set_ylabel(marker.response)
    for index, landmark in enumerate(landmarks):
        _draw_risk(axes[-1, index], landmark + horizons, risk[:, index], outcomes)
        if cohort.recurrences:
            _draw_events(axes[-1, index], cohort.recurrences.time, landmark)
        axes[0, index].set_title(f"At time {landmark:.3g}")
        for panel in axes[:, index]:
            panel.axvline(landmark, color=GREY, linewidth=0.7, linestyle=":")
    axes[-1, 0].set(ylabel="Cumulative incidence", ylim=(0, min(1.02, axes[-1, 0].get_ylim()[1])))
    axes[-1, 0].yaxis.set_major_formatter(PercentFormatter(1))
    axes[-1, panel_count // 2].set_xlabel("Time", x=0.5 if panel_count % 2 else -0.05)
    handles = {
        x.get_label(): x for panel in axes[:, 0] for x in panel.get_legend_handles_labels()[0]
    }
    legend_columns = 4 if width >= PAGE_WIDTH else 2
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=legend_columns)
    return figure


def _choose_landmarks(cohort: Cohort, now: Now, max_count: int) -> FloatArray:
    """Return the times of evenly spaced visits of the one patient, ending with `now`."""
    last = get_prediction_times(cohort, now)
    # A screening visit informs the predictions, but the patient is not at risk before entry.
    times = np.maximum(cohort.visit_time, cohort.entry_times)
    times = np.unique(np.append(times[times < last], last))
    return times.take(np.unique(np.linspace(len(times) - 1, 0, max_count).round().astype(int)))


def _draw_measurements(axes: Axes, time: FloatArray, values: FloatArray, landmark: float) -> None:
    is_used = time <= landmark
    axes.plot(time[is_used], values[is_used], "o", color=TEXT_COLOUR, ms=3, label="Measured")
    if not is_used.all():
        later = time[~is_used], values[~is_used]
        axes.plot(*later, "o", color=GREY, fillstyle="none", ms=3, label="Measured later")


def _draw_events(axes: Axes, time: FloatArray, landmark: float) -> None:
    past = time[time <= landmark]
    style: dict[str, Any] = {"color": TEXT_COLOUR, "clip_on": False, "in_layout": False}
    axes.plot(past, np.zeros(len(past)), "^", label="Recurrent event", **style)


def _draw_forecast(axes: Axes, time: FloatArray, forecast: dict[str, FloatArray]) -> None:
    axes.plot(time, forecast["mean"], color=BLUE, label="Forecast")
    for prefix, label, alpha in ("latent_", "Latent value", 0.28), ("", "A measurement", 0.12):
        limits = forecast[f"{prefix}lower"], forecast[f"{prefix}upper"]
        axes.fill_between(time, *limits, color=BLUE, alpha=alpha, linewidth=0, label=label)


def _draw_risk(axes: Axes, time: FloatArray, risk: FloatArray, causes: Sequence[str]) -> None:
    for index, cause in enumerate(causes):
        mean, lower, upper = risk[..., index]
        colour, line_style = _CAUSE_STYLES[index % len(_CAUSE_STYLES)]
        axes.plot(time, mean, color=colour, linestyle=line_style, label=f"Risk of {cause}")
        axes.fill_between(time, lower, upper, color=colour, alpha=0.18, linewidth=0)
