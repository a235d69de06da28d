"""`simstudy predict`: patients' markers and risk, from a saved joint fit."""

from collections.abc import Mapping
from pathlib import Path

lazy import pandas as pd

from simstudy.cli.fit_flags import LayoutFlags
from simstudy.cli.flags import Flag, split_comma_separated
from simstudy.core.errors import InputError
lazy from simstudy.cli.terminal import print_lines, print_table, show_progress
lazy from simstudy.io.cohorts.records import (
    expand_table_paths,
    find_recurrent_events_path,
    find_time_varying_path,
)
lazy from simstudy.io.files import validate_output_paths
lazy from simstudy.io.tables import write_csv
lazy from simstudy.models.joint import JointModel
lazy from simstudy.prediction.joint import (
    ALL_PATIENTS,
    PredictionRequest,
    read_histories,
    resolve_episode_duration,
)
lazy from simstudy.prediction.plots import plot_prediction
lazy from simstudy.prediction.saved import get_joint_fit
lazy from simstudy.prediction.tables import describe_marker, join_predictions, split_by_marker
lazy from simstudy.prediction.training import has_recurrent_events
lazy from simstudy.rendering.style import save_figure

_MAX_ROWS_SHOWN = 30


def execute_command(
    fit: Path,
    visits: Path,
    patients: Path | None = None,
    /,
    *,
    horizons: str = "1,2,3",
    now: str | None = None,
    patient: str | None = None,
    time_varying: Path | None = None,
    future_covariates: Path | None = None,
    recurrent_events: Path | None = None,
    episode_duration: float | None = None,
    draws: int = 512,
    level: float = 0.95,
    seed: int = 0,
    layout: LayoutFlags | None = None,
    json: Flag = False,
    out: Path | None = None,
    plot: Path | None = None,
    overwrite: Flag = False,
) -> None:
    """Predict patients' markers and risk from a saved joint fit.

    The column options of the fit apply unless they are given again. Values far outside the
    fitted data are refused unless --allow-extreme names their column, or horizons.

    Parameters
    ----------
    fit
        The file from simstudy fit --save.
    visits
        A row for each visit so far: id, time and the markers. Covariates may be here too.
    patients
        A row for each patient: id and covariates.
    horizons
        How far ahead of now to predict, with commas.
    now
        The time at which patients are known to be free of events, or a column that holds it.
        By default, each one's last visit or recurrent event. Later ones are not used.
    patient
        The id of the one patient to predict for.
    time_varying
        The time-varying covariates so far: id, time and values. Rows after now are not used,
        and the last value holds.
    future_covariates
        A table of the same form, with the path that the covariates follow after now.
    recurrent_events
        The recurrent events so far: id, time and an optional end; or none.
    episode_duration
        How long each future recurrent event lasts. By default, the mean in the fitted data.
    draws
        Draws of the parameters and random effects, for the intervals. 0 is faster, and gives
        none for risk.
    level
        The intervals' coverage.
    seed
        For the draws.
    json
        Print JSON.
    out
        Write every prediction as CSV.
    plot
        Draw one patient's prediction visit by visit, as PNG, SVG or PDF.
    overwrite
        Replace existing files.
    """
    tables = {
        "time_varying": time_varying,
        "future_covariates": future_covariates,
        "recurrent_events": recurrent_events,
    }
    inputs = [fit, *expand_table_paths(visits, patients), find_time_varying_path(visits)]
    inputs.append(find_recurrent_events_path(visits))
    validate_output_paths([*inputs, *tables.values()], [out, plot], overwrite)
    try:
        horizon_times = [float(text) for text in split_comma_separated(horizons)]
    except ValueError:
        raise InputError(f"--horizons takes times such as 0.5,1,2, not '{horizons}'.") from None
    joint_fit, landmark = get_joint_fit(fit), _parse_time_or_column(now)
    options = (layout or LayoutFlags()).to_options()
    table_options = {name: path for name, path in tables.items() if path}
    selection = patient if patient is not None or plot else ALL_PATIENTS
    cohort = read_histories(
        joint_fit, visits, patients, horizon_times, landmark, options | table_options, selection
    )
    request = PredictionRequest.build(joint_fit.model, cohort, horizon_times, landmark, draws, seed)
    with show_progress():
        results = {"risk": request.predict_risk(level), "marker": request.predict_marker(level)}
        if has_recurrent_events(joint_fit.model):
            duration = resolve_episode_duration(joint_fit, request.cohort, episode_duration)
            results["recurrent"] = request.predict_recurrent_events(level, duration)

    if plot:
        options |= {"now": landmark, "draws": draws, "level": level, "seed": seed}
        save_figure(plot_prediction(joint_fit, cohort, horizon=max(horizon_times), **options), plot)
    if out:
        forecasts = split_by_marker(results["marker"], joint_fit.model)
        write_csv(join_predictions(results["risk"], forecasts, results.get("recurrent")), out)
    if json:
        members = (
            f'"{name}": {table.to_json(orient="records", double_precision=15)}'
            for name, table in results.items()
        )
        print(f"{{{', '.join(members)}}}")
    else:
        _print_predictions(joint_fit.model, results, level)
    if count := len(cohort) - len(request.cohort):
        message = f"Patients left out, as they had an event or had not entered: {count:,}."
        print_lines(message, stderr=True)
    print_lines(*cohort.notes, *(f"Wrote {path}" for path in (out, plot) if path), stderr=True)


def _parse_time_or_column(now: str | None) -> float | str | None:
    try:
        return None if now is None else float(now)
    except ValueError:
        return now


def _print_predictions(
    model: JointModel, results: Mapping[str, pd.DataFrame], level: float
) -> None:
    intervals = f"with {100 * level:g}% intervals"
    tables = {f"Risk within each horizon, {intervals}": results["risk"]}
    if "recurrent" in results:
        short_names = {"probability_lower": "lower", "probability_upper": "upper"}
        title = f"Recurrent events: the expected count, and the probability of any, {intervals}"
        tables[title] = results["recurrent"].rename(columns=short_names)
    forecasts = split_by_marker(results["marker"], model)
    for marker in model.markers:
        title = f"{describe_marker(marker)}, {intervals} for a measurement and for its latent value"
        tables[title] = forecasts[marker.response]
    for title, table in tables.items():
        shown = table.head(_MAX_ROWS_SHOWN).astype({"id": str})
        shown = shown.drop(columns=["time", "caution"], errors="ignore").dropna(axis="columns")
        if (table["caution"] != "").any():
            shown["caution"] = table["caution"].head(_MAX_ROWS_SHOWN)
        print_table(shown, title)
        if len(table) > len(shown):
            print(f"... and {len(table) - len(shown):,} more rows, which --out FILE.csv holds.")
        print()
