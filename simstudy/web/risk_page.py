"""The page of one patient's risk from a joint fit."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from htmltools import Tag, TagChild, TagList, tags
from shiny import Inputs, Outputs, Session, reactive, render, ui

from simstudy.copd.result import format_probability
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.estimators.joint import Joint
from simstudy.models.joint import JointModel
from simstudy.prediction.joint import (
    DEFAULT_DRAW_COUNT,
    PredictionRequest,
    read_histories,
    resolve_episode_duration,
)
from simstudy.prediction.plots import draw_predictions
from simstudy.prediction.saved import load_fit
from simstudy.prediction.tables import describe_marker, join_predictions, split_by_marker
from simstudy.prediction.training import has_recurrent_events
from simstudy.rendering.rounding import choose_decimal_count
from simstudy.rendering.style import PAGE_WIDTH
from simstudy.simulation.cf import CysticFibrosis
from simstudy.web import components
from simstudy.web.forms import Submission
from simstudy.web.page import Calculator, Result, create_layout, fill_example, register_page
from simstudy.web.risk_form import RiskForm

_LEVEL = 0.95
_EXAMPLE_TEXT = {
    "age_c": "2",
    "severe": "1",
    "visits": "0    72\n0.5  66\n1    67\n1.5  58\n2    55",
}
_EXAMPLE_DESCRIPTIONS = {
    "time": "years",
    "fev1": "percent of predicted.",
    "age_c": "Age at time 0 in years, centred.",
    "severe": "1 for a severe genotype.",
}


class RiskCalculator(Calculator):
    """A joint fit. `examples` and `descriptions` are those of `RiskForm`."""

    def __init__(
        self,
        model_name: str,
        fit: Fit[JointModel],
        examples: Mapping[str, str] = {},
        descriptions: Mapping[str, str] = {},
    ) -> None:
        self.model_name, self._fit = model_name, fit
        self._risk_form = RiskForm(fit, examples, descriptions)
        self.form = self._risk_form.form

    def compute_result(self, submission: Submission) -> Result | None:
        if (arguments := self._risk_form.build_arguments(submission)) is None:
            return None
        model, now = self._fit.model, arguments["now"]
        cohort = read_histories(self._fit, **arguments)
        request = PredictionRequest.build(
            model, cohort, arguments["horizons"], now, DEFAULT_DRAW_COUNT, seed=0
        )
        risk = request.predict_risk(_LEVEL)
        forecasts = split_by_marker(request.predict_marker(_LEVEL), model)
        recurrent, duration = None, 0.0
        if has_recurrent_events(model):
            duration = resolve_episode_duration(self._fit, request.cohort, None)
            recurrent = request.predict_recurrent_events(_LEVEL, duration)
        cautions = [
            f"{row['horizon']:g} ahead: {row['caution']}."
            for row in risk.drop_duplicates("horizon").to_dict("records")
            if row["caution"]
        ]

        def render_sections(width: float) -> TagList:
            panel_count = 3 if width == PAGE_WIDTH else 1
            figure = draw_predictions(
                model, cohort, now, request.horizons[-1], panel_count, request.draws, _LEVEL, width
            )
            image = components.render_figure(figure, "The markers and the risk over time")
            tables = [
                _render_forecast(describe_marker(x), forecasts[x.response]) for x in model.markers
            ]
            return TagList(
                components.create_alert("Extrapolation", cautions, "warning") if cautions else None,
                _render_risks(risk),
                None if recurrent is None else _render_recurrent_events(recurrent, duration),
                components.create_card("Markers", *tables, card_id="markers"),
                components.create_card("Over time", image, card_id="risk_chart"),
            )

        return Result(join_predictions(risk, forecasts, recurrent), render_sections)

    def render_model(self) -> TagChild:
        fit = self._fit
        formulas = [f"{x.response} ~ {x.fixed.formula}" for x in fit.model.markers]
        counts = ", ".join(f"{count:,} {label}" for label, count in fit.counts.items())
        estimates = fit.summary[["estimate", "se"]].reset_index()
        return components.create_card(
            f"The model: {self.model_name}",
            components.create_footnote(". ".join(filter(None, [*formulas, counts])) + "."),
            components.render_table(estimates),
            card_id="risk_fit",
        )


def create_page() -> Tag:
    upload = tags.div(
        tags.label("Open a saved joint fit", for_="fit_file"),
        tags.input(
            id="fit_file",
            type="file",
            accept=".json",
            class_="form-control",
            aria_describedby="risk_upload_status",
        ),
        ui.output_ui("risk_upload_status"),
        class_="field",
    )
    model_group = tags.fieldset(tags.legend("Model"), upload)
    return create_layout("risk", model_group, ui.output_ui("risk_form", aria_live="off"))


def register_outputs(
    inputs: Inputs, outputs: Outputs, session: Session, initial: RiskCalculator | None
) -> None:
    active_calculator, has_example = reactive.value(initial), reactive.value(False)
    upload_error: reactive.Value[str | None] = reactive.value(None)

    def render_placeholder() -> Tag:
        if active_calculator():
            prompt = tags.p("Enter the covariates and the measurements so far.")
            return components.create_placeholder("Describe the patient", prompt)
        return components.create_placeholder(
            "What is this patient's risk, given their measurements so far?",
            tags.p("Open a joint fit that was saved with ", tags.code("simstudy fit --save"), "."),
            ui.input_action_button("example_fit", "Try a simulated example", class_="btn-primary"),
        )

    register_page(
        "risk", inputs, outputs, session, active_calculator, render_placeholder, has_example
    )

    @reactive.effect
    @reactive.event(inputs.fit_file)
    def load_uploaded_fit() -> None:
        name, path = (inputs.fit_file()[0][key] for key in ("name", "datapath"))
        try:
            active_calculator.set(RiskCalculator(name, load_fit(path)))
            upload_error.set(None)
        except InputError as error:
            upload_error.set(str(error).replace(path, name))
        finally:
            Path(path).unlink()

    @reactive.effect
    @reactive.event(inputs.example_fit)
    def load_example_fit() -> None:
        cohort = CysticFibrosis().simulate(np.random.default_rng(1))
        fit = replace(Joint(baseline="weibull").fit(cohort), cohort=cohort)
        name = "a simulated teaching example"
        calculator = RiskCalculator(name, fit, _EXAMPLE_TEXT, _EXAMPLE_DESCRIPTIONS)
        active_calculator.set(calculator)
        has_example.set(True)
        upload_error.set(None)
        fill_example(calculator.form, session)

    @render.ui
    def risk_form() -> TagChild:
        calculator = active_calculator()
        return calculator.form.render() if calculator else None

    @render.ui
    def risk_upload_status() -> TagChild:
        calculator, error = active_calculator(), upload_error()
        return TagList(
            tags.div(f"In use: {calculator.model_name}", class_="hint") if calculator else None,
            error and components.create_alert("This file cannot be opened", [error]),
        )


def _render_risks(risk: pd.DataFrame) -> Tag:
    tiles, lines = [], []
    for cause, rows in risk.groupby("cause", sort=False):
        label = {"event": "the event", "any": "any terminal event"}.get(str(cause), str(cause))
        percentages = rows[["risk", "lower", "upper"]].map(format_probability).to_numpy()
        times = rows["now"] + rows["horizon"]
        for time, (value, lower, upper) in zip(times, percentages, strict=True):
            lines.append([f"Risk of {label}", f"{time:g}", value, f"{lower} to {upper}"])
        outcome, time_text, value, interval = lines[-1]
        title, detail = f"{outcome} by time {time_text}", f"95% interval {interval}"
        tiles.append(components.create_tile(title, value, "", detail, "risk"))
    table = pd.DataFrame(lines, columns=["Outcome", "By time", "Estimate", "95% interval"])
    footnote = (
        f"For a patient who is event-free at time {risk['now'].iloc[0]:g}. The intervals carry the "
        "uncertainty of both the patient's trajectory and the model's parameters."
    )
    return components.create_overview(tiles, table, footnote, "risks")


def _render_recurrent_events(recurrent: pd.DataFrame, episode_duration: float) -> Tag:
    counts = recurrent.loc[:, "expected_count":"count_upper"].map("{:.2f}".format)
    probabilities = recurrent.loc[:, "probability":"probability_upper"].map(format_probability)
    columns = {
        "By time": (recurrent["now"] + recurrent["horizon"]).map("{:g}".format),
        "Expected number": ["{} ({} to {})".format(*row) for row in counts.to_numpy()],
        "At least one": ["{} ({} to {})".format(*row) for row in probabilities.to_numpy()],
    }
    footnote = (
        "Both allow for a terminal event, after which there are none. The 95% intervals are for "
        "this patient's own expectation and probability, not for the number that will occur."
    )
    if episode_duration:
        footnote += f" Each future episode lasts {episode_duration:.3g}, the mean in the fit."
    return components.create_card(
        "Recurrent events",
        components.render_table(pd.DataFrame(columns), labels=0),
        components.create_footnote(footnote),
        card_id="recurrent",
    )


def _render_forecast(name: str, forecast: pd.DataFrame) -> TagChild:
    latent_width = (forecast["latent_upper"] - forecast["latent_lower"]).min()
    template = f"{{:z.{choose_decimal_count(latent_width / 10)}f}}"
    text = forecast.loc[:, "mean":"latent_upper"].map(template.format)
    columns = {
        "Time": forecast["time"].map("{:g}".format),
        "Expected": text["mean"],
        "95%, measured": text["lower"] + " to " + text["upper"],
        "95%, latent": text["latent_lower"] + " to " + text["latent_upper"],
    }
    return components.render_table(pd.DataFrame(columns), name, labels=0)
