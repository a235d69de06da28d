"""The page of the COPD equations."""

from functools import partial

from htmltools import Tag, TagChild, TagList, tags
from shiny import Inputs, Outputs, Session, reactive, ui

from simstudy.copd import CopdPrediction, predict_copd
from simstudy.copd.grades import GRADES
from simstudy.copd.inputs import VALID_RANGES
from simstudy.copd.result import ANY_SMOKER, SMOKING_LABELS
from simstudy.core.copd_equations import LHS_AGES, LHS_YEARS
from simstudy.core.errors import InputError
from simstudy.io.cells import parse_number
from simstudy.models.marker_forecast import Target
from simstudy.web import components
from simstudy.web.forms import ALLOW_EXTREME_LABEL, Field, Form, Submission
from simstudy.web.page import Calculator, Result, create_layout, fill_example, register_page
from simstudy.web.typed_tables import parse_typed_table

_SUBUNITS = {"fev1": (1000, "mL"), "height": (100, "cm")}
"""A smaller unit in which no valid value can be mistaken for one in the main unit."""


def _parse_quantity(name: str, text: str) -> float:
    """Parse the input `name`, and convert it from its subunit if its size shows that one."""
    value, (low, high, unit) = parse_number(text), VALID_RANGES[name]
    if low <= value <= high:
        return value
    if name not in _SUBUNITS:
        raise InputError(f"Enter {low:g} to {high:g}, {unit}; got {value:g}.")
    factor, subunit = _SUBUNITS[name]
    if low <= value / factor <= high:
        return value / factor
    raise InputError(
        f"Enter {low:g} to {high:g}, {unit.partition(',')[0]}, or {low * factor:g} to "
        f"{high * factor:g}, in {subunit}; got {value:g}."
    )


def _create_number_field(
    name: str, label: str, hint: str, example: str = "", keywords: tuple[str, ...] = ()
) -> Field:
    parse = partial(_parse_quantity, name)
    is_required = name == "fev1"
    return Field(
        name, label, hint, parse=parse, example=example, is_required=is_required, keywords=keywords
    )


_ETHNICITIES = {
    "white": "White",
    "black": "Black",
    "mexican_american": "Mexican American",
    "other": "Another group (no grades)",
}
_BASELINE_FIELDS = (
    _create_number_field(
        "fev1", "FEV1 after a bronchodilator, litres", "Or in mL.", "2.75", ("fev1 is", "fev1 as")
    ),
    _create_number_field(
        "age", "Age, years", "Fitted to {:g} to {:g}.".format(*LHS_AGES), "55", ("age is",)
    ),
    Field(
        "sex",
        "Sex",
        kind="select",
        choices={"": "", "female": "Female", "male": "Male"},
        example="male",
    ),
    _create_number_field("height", "Height, m", "Or in cm.", "1.7", ("height is",)),
    _create_number_field("weight", "Weight, kg", "", "75", ("weight is", "weight gives")),
    Field(
        "ethnicity",
        "Ethnic group, for grades",
        kind="select",
        choices=_ETHNICITIES,
        default="white",
    ),
    _create_number_field(
        "oconnor",
        "O'Connor slope, if known",
        "Percent of FEV1 per mg/mL of methacholine; usually negative.",
        "-12.73",
        ("o'connor slope is",),
    ),
)
_TREATMENT_FIELDS = (
    Field("smoking", "Smoking", kind="select", choices=SMOKING_LABELS, default="continuous"),
    Field("ipratropium", "Ipratropium", kind="checkbox"),
    _create_number_field("jump", "Gain from another treatment, litres", "Optional."),
)
_MEASUREMENTS = Field(
    "measurements",
    "Earlier or later FEV1",
    "Optional. On each line, years from baseline and litres, as in: -1 2.80",
    kind="lines",
    parse=partial(
        parse_typed_table, parsers={x: partial(_parse_quantity, x) for x in ("time", "fev1")}
    ),
    keywords=("time must",),
)
_ALLOW_EXTREME = Field("copd_allow_extreme", ALLOW_EXTREME_LABEL, kind="checkbox")
_YEARS = Field(
    "years",
    "Years ahead",
    kind="select",
    choices={str(year): str(year) for year in range(1, int(LHS_YEARS) + 1)},
    default=f"{LHS_YEARS:g}",
)
_INTERVAL = Field(
    "interval",
    "The chart's interval",
    kind="select",
    choices={"measurement": "For a measurement", "latent": "For the latent FEV1"},
    default="measurement",
)


class CopdCalculator(Calculator):
    """The equations of Zafari et al. (2016)."""

    model_name = "Zafari et al., CMAJ 2016"
    form = Form(
        {
            "At baseline": _BASELINE_FIELDS,
            "From baseline on": (*_TREATMENT_FIELDS, _MEASUREMENTS),
            "Options": (_YEARS, _INTERVAL, _ALLOW_EXTREME),
        }
    )

    def compute_result(self, submission: Submission) -> Result:
        values = submission.values
        patient_fields = {x.input_id: x for x in (*_BASELINE_FIELDS, *_TREATMENT_FIELDS)}
        prediction = predict_copd(
            measurements=values[_MEASUREMENTS],
            years=int(values[_YEARS]),
            compare=True,
            allow_extreme=list(VALID_RANGES) if values[_ALLOW_EXTREME] else [],
            **{name: values[item] for name, item in patient_fields.items()},
        )
        for name, is_missing in prediction.patients.missing_inputs.items():
            if is_missing.any():
                submission.add_note("While this is empty, only FEV1 is used.", patient_fields[name])
        for note in prediction.list_notes():
            submission.add_note(note, submission.find_field(note))
        return Result(prediction.years, partial(_render_sections, prediction, values[_INTERVAL]))

    def render_model(self) -> TagChild:
        description = components.create_footnote(
            f"The equations are from {self.model_name}, for smokers aged 35 to 60 with mild to "
            "moderate COPD. They are not for severe COPD, never-smokers, asthma overlap or biomass "
            "exposure."
        )
        return components.create_card("The model", description)


def create_page() -> Tag:
    return create_layout("copd", CopdCalculator.form.render())


def register_outputs(inputs: Inputs, outputs: Outputs, session: Session) -> None:
    calculator, has_example = CopdCalculator(), reactive.value(False)
    register_page(
        "copd", inputs, outputs, session, lambda: calculator, _render_placeholder, has_example
    )

    @reactive.effect
    @reactive.event(inputs.example)
    def show_example() -> None:
        has_example.set(True)
        fill_example(calculator.form, session)


def _render_placeholder() -> Tag:
    return components.create_placeholder(
        "How will this smoker's FEV1 change?",
        tags.p(
            "Enter an FEV1 to begin. Add age, sex, height and weight to compare continued "
            "smoking with quitting, and to see the probability of each GOLD grade."
        ),
        ui.input_action_button("example", "Fill in the paper's example", class_="btn-primary"),
    )


def _render_sections(prediction: CopdPrediction, interval: Target, width: float) -> TagList:
    fev1_tables, grade_tables = [], []
    for name, rows in prediction.split_by_smoking():
        table = prediction.format_years(rows)
        grade_columns = [column for column in GRADES.values() if column in table]
        fev1_tables.append(components.render_table(table.drop(columns=grade_columns), name, 0))
        if grade_columns:
            grade_tables.append(components.render_table(table[["Year", *grade_columns]], name, 0))
    fan_chart = components.render_figure(
        prediction.plot(interval, width), "Predicted FEV1 by year, with its interval"
    )
    sections = TagList(
        _render_summary(prediction),
        components.create_card(
            "FEV1 over time, in litres",
            fan_chart,
            tags.div(fev1_tables, class_="tables"),
            card_id="copd_fan",
        ),
    )
    if grade_tables:
        bar_chart = components.render_figure(
            prediction.plot_grades(width), "The probability of each GOLD grade by year"
        )
        footnote = components.create_footnote(
            "Mild is from 80% of the predicted FEV1 at the attained age, moderate from 50% and "
            "severe from 30%."
        )
        content = bar_chart, tags.div(grade_tables, class_="tables"), footnote
        sections.append(components.create_card("GOLD grade", *content, card_id="copd_grades"))
    return sections


def _render_summary(prediction: CopdPrediction) -> TagList:
    summary = prediction.summary
    tiles = []
    for row in summary.to_dict("records"):
        label = SMOKING_LABELS.get(row["smoking"], ANY_SMOKER)
        change = f"{row['change_ml']:+z.0f}".replace("-", "\N{MINUS SIGN}")
        detail = f"{row['mean']:.2f} L at year {row['year']:g}"
        tiles.append(components.create_tile(label, change, "mL a year", detail, row["smoking"]))
    notes = prediction.list_notes()
    is_outside = summary["outside_population"].any()
    title = "Outside the model's population" if is_outside else "Note"
    alert = components.create_alert(title, notes, "warning" if is_outside else "info")
    table = prediction.format_summary().rename(columns={"": "Outcome"})
    overview = components.create_overview(tiles, table, prediction.describe_method(), "headline")
    return TagList(alert if notes else None, overview)
