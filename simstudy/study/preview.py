"""A figure of a scenario: its trajectories, cumulative incidence and missingness."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort, CohortTruth
from simstudy.formula.parser import parse_response, split_formula, split_offset
from simstudy.metrics.prediction import estimate_cumulative_incidence
from simstudy.models.families import FAMILIES, GAUSSIAN, Family
from simstudy.models.longitudinal import get_visit_columns
from simstudy.rendering.colours import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY_BLUE, TEXT_COLOUR
from simstudy.rendering.style import apply_style, create_figure
from simstudy.study.grid import BASE
from simstudy.study.simulate import ScenarioSource, resolve_scenario
from simstudy.study.study import Scenario, draw_replicate

_PATIENT_COUNT = 4000
_MAX_COHORTS = 40
_TRAJECTORY_COUNT = 12
_CAUSE_COLOURS = (RED, PINK, GREEN, TEXT_COLOUR)
_SINCE_ENTRY = "Time since entry"


def preview(
    source: ScenarioSource = "cf",
    scenario: str | int | None = None,
    *,
    seed: int | None = None,
    **overrides: Any,
) -> Figure:
    """Plot a scenario before running it.

    Parameters
    ----------
    source
        A study (a name, file or dict), a generator, or a generator's name such as "cf".
    scenario
        A name, a number from 1, or parts such as "sigma=12". By default, the first.
    seed
        Overrides the study's seed.
    **overrides
        Keys of the scenario, such as ``patients=200`` or ``assoc={"value": 0}``.

    Returns
    -------
    matplotlib.figure.Figure
        Trajectories, marker means, cumulative incidence and patient states.

    Raises
    ------
    InputError
        If the study, the scenario or an override is invalid.
    """
    return draw_preview(*resolve_scenario(source, scenario, seed, overrides))


@apply_style
def draw_preview(scenario: Scenario, seed: int) -> Figure:
    """Plot a scenario. Small cohorts are pooled to reduce sampling noise."""
    cohorts = [draw_replicate(scenario, seed, 1)]
    count = min(_PATIENT_COUNT // len(cohorts[0]), _MAX_COHORTS)
    cohorts += [draw_replicate(scenario, seed, replicate) for replicate in range(2, count + 1)]
    cohorts = [_convert_counts_to_rates(cohort) for cohort in cohorts]
    max_time = max(_subtract_entry(cohort, cohort.time).max() for cohort in cohorts)
    times = np.linspace(0, max_time * (1 - 1e-6), 51)
    markers = _list_markers(cohorts[0])
    figure = create_figure(height=3.1 + 2.7 * len(markers))
    *marker_axes, (events, states) = figure.subplots(len(markers) + 1, 2)
    for marker, (paths, means) in zip(markers, marker_axes, strict=True):
        _plot_trajectories(paths, cohorts[0], marker)
        _plot_means(means, cohorts, marker, times)
    _plot_incidence(events, cohorts, times)
    _plot_states(states, cohorts, np.linspace(0, times[-1], 301))
    patients = sum(map(len, cohorts))
    visits = sum(len(cohort.visit_time) for cohort in cohorts) / patients
    risk = sum(np.count_nonzero(cohort.status) for cohort in cohorts) / patients
    ranges = []
    for marker in markers:
        if len(values := _pool_measurements(cohorts, marker)[1]):
            low, high = (float(f"{value:.3g}") for value in (values.min(), values.max()))
            ranges.append(f"{marker} from {low:g} to {high:g}")
    recurrence_count = sum(len(cohort.recurrences or ()) for cohort in cohorts) / patients
    recurrences = f", {recurrence_count:.1f} recurrent events each" if recurrence_count else ""
    value_range = f"\n{', '.join(ranges)} in {patients:,} simulated patients" if ranges else ""
    name = "" if scenario.name == BASE else f"{scenario.name}\n"
    figure.suptitle(
        f"{name}{len(cohorts[0]):,} patients, {visits:.1f} visits each, {risk:.0%} with an event"
        f"{recurrences}{value_range}",
        wrap=True,
    )
    return figure


def _subtract_entry(cohort: Cohort, time: FloatArray) -> FloatArray:
    return time - cohort.entry_times


def _list_markers(cohort: Cohort) -> list[str]:
    """Return the measurement columns that the cohort's model uses, or else the first."""
    formulas = cohort.model.markers.values() if cohort.model else ()
    responses = (parse_response(split_formula(marker.formula)[0]) for marker in formulas)
    names = (name for response in responses for name in response.variables)
    markers = [name for name in dict.fromkeys(names) if name in cohort.measurements]
    return markers or list(cohort.measurements)[:1]


def _get_family(cohort: Cohort, marker: str) -> Family:
    formulas = cohort.model.markers if cohort.model else {}
    return FAMILIES[formulas[marker].family] if marker in formulas else GAUSSIAN


def _convert_counts_to_rates(cohort: Cohort) -> Cohort:
    """Divide each count by its exposure, so that its mean is that of the latent marker."""
    rates = {}
    for name, marker in cohort.model.markers.items() if cohort.model else ():
        _, offset = split_offset(split_formula(marker.formula)[1])
        if offset and marker.family != "binomial" and name in cohort.measurements:
            exposure = np.exp(parse_response(offset).evaluate(get_visit_columns(cohort)))
            rates[name] = cohort.measurements[name] / exposure
    return replace(cohort, measurements={**cohort.measurements, **rates})


def _pool_measurements(cohorts: Sequence[Cohort], marker: str) -> tuple[FloatArray, FloatArray]:
    """Return the time since entry and the value of each measurement of `marker`."""
    value = np.concatenate([cohort.measurements[marker] for cohort in cohorts])
    time = np.concatenate([c.visit_time - c.entry_times[c.visit_patient] for c in cohorts])
    return time[~np.isnan(value)], value[~np.isnan(value)]


def _evaluate_latent(
    truth: CohortTruth, cohort: Cohort, marker: str, patient_index: IntArray, time: FloatArray
) -> FloatArray:
    """Return the expected measurement, given each patient's latent marker."""
    # A user's generator with one marker need not take its name.
    name = (marker,) if cohort.model and len(cohort.model.markers) > 1 else ()
    return _get_family(cohort, marker).compute_mean(truth.latent(patient_index, time, *name))


def _plot_trajectories(axes: Axes, cohort: Cohort, marker: str) -> None:
    values, entry = cohort.measurements[marker], cohort.entry_times
    for patient in range(min(len(cohort), _TRAJECTORY_COUNT)):
        rows = slice(*cohort.visit_offsets[patient : patient + 2])
        colour = RED if cohort.status[patient] else BLUE
        visits = cohort.visit_time[rows], values[rows]
        axes.plot(*visits, ".", color=colour, ms=4.5, alpha=0.45, mew=0)
        if cohort.truth is not None:
            time = np.linspace(entry[patient], cohort.time[patient], 100)
            latent = _evaluate_latent(cohort.truth, cohort, marker, np.full(100, patient), time)
            end = "x" if cohort.status[patient] else ""
            axes.plot(time, latent, color=colour, lw=0.9, marker=end, markevery=[-1])
    title = "Paths and measurements (red: an event)"
    axes.set(title=title, xlabel="Time", ylabel=marker)


def _plot_means(axes: Axes, cohorts: Sequence[Cohort], marker: str, times: FloatArray) -> None:
    """Plot measured and latent means, whose difference is the bias from missing data."""
    time, value = _pool_measurements(cohorts, marker)
    group = np.rint(10 * time / times[-1]).astype(int) + (time > 0)
    count = np.bincount(group)
    mask = count >= min(20, int(count.max(initial=1)))
    x, y = (np.bincount(group, weights)[mask] / count[mask] for weights in (time, value))
    axes.plot(x, y, "o-", color=BLUE, label="Measured")
    latent = [
        _evaluate_latent(cohort.truth, cohort, marker, rows, cohort.entry_times[rows] + times).mean(
            axis=0
        )
        for cohort in cohorts
        if cohort.truth is not None
        and len(rows := np.arange(len(cohort))[: 5 * _PATIENT_COUNT, None])
    ]
    if latent:
        axes.plot(times, np.mean(latent, 0), "--", color=TEXT_COLOUR, label="If none were missing")
    axes.set(title=f"Mean {marker}", xlabel=_SINCE_ENTRY)
    axes.legend()


def _plot_incidence(axes: Axes, cohorts: Sequence[Cohort], times: FloatArray) -> None:
    time = np.concatenate([_subtract_entry(cohort, cohort.time) for cohort in cohorts])
    status = np.concatenate([cohort.status for cohort in cohorts])
    for index, cause in enumerate(cohorts[0].causes):
        risk = estimate_cumulative_incidence(time, status > 0, status == index + 1, times)
        colour = _CAUSE_COLOURS[index % len(_CAUSE_COLOURS)]
        axes.plot(times, risk, color=colour, label=cause)
    if not status.any():
        axes.text(0.5, 0.5, "No events", ha="center", color=GREY, transform=axes.transAxes)
    axes.set(title="Cumulative incidence", xlabel=_SINCE_ENTRY)
    axes.set_ylim(0, None if status.any() else 1)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda proportion, _: f"{100 * proportion:g}%")
    if len(cohorts[0].causes) > 1:
        axes.legend()


def _plot_states(axes: Axes, cohorts: Sequence[Cohort], times: FloatArray) -> None:
    counts = np.zeros((4, len(times)))
    for cohort in cohorts:
        end = _subtract_entry(cohort, cohort.time)
        is_dropout = np.zeros(len(cohort), bool) if cohort.dropout is None else cohort.dropout
        last = end if cohort.dropout_time is None else _subtract_entry(cohort, cohort.dropout_time)
        event = cohort.status > 0
        groups = last[is_dropout], end[is_dropout & event], end[~is_dropout & ~event], end[event]
        dropouts, later_events, censored, events = (np.sort(g).searchsorted(times) for g in groups)
        dropouts -= later_events
        counts += [len(cohort) - dropouts - censored - events, dropouts, censored, events]
    labels = "Still measured", "Dropped out", "Censored", "Event"
    indices = np.flatnonzero(counts.any(axis=1))
    axes.stackplot(
        times,
        counts[indices] / sum(map(len, cohorts)),
        labels=[labels[index] for index in indices],
        colors=[(SKY_BLUE, ORANGE, GREY, RED)[index] for index in indices],
    )
    axes.set(title="Where the patients are", xlabel=_SINCE_ENTRY, xlim=times[[0, -1]], ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower left", reverse=True, frameon=True, edgecolor="none")
