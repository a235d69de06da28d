"""What both pages do: read a form, show its messages or result, and offer the result as a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import date
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from htmltools import HTML, HTMLDocument, Tag, TagChild, TagList, tags
from shiny import Inputs, Outputs, Session, reactive, render, ui

from simstudy.copd.result import RESEARCH_ONLY
from simstudy.core.errors import SimstudyError
from simstudy.core.version import __version__
from simstudy.io.tables import write_csv_stream
from simstudy.rendering.style import PAGE_WIDTH
from simstudy.web import components
from simstudy.web.forms import Form, Message, Submission

STYLE_PATH = Path(__file__).with_name("style.css")
_NARROW_WIDTH = 3.4
"""Inches. A figure of this width has legible text on a phone."""


class Result(NamedTuple):
    table: pd.DataFrame
    """The unrounded predictions."""
    render_sections: Callable[[float], TagChild]
    """Takes the width of the figures in inches."""


class Calculator(ABC):
    """A model with its form."""

    form: Form
    model_name: str

    @abstractmethod
    def compute_result(self, submission: Submission) -> Result | None:
        """Predict from parsed values. Return None after adding an error to `submission`."""

    @abstractmethod
    def render_model(self) -> TagChild:
        """Describe the model."""


def create_layout(page_id: str, *controls: TagChild) -> Tag:
    """Lay out the form's `controls` beside the result, or above it on a narrow screen."""
    clear_button = ui.input_action_button(f"{page_id}_clear", "Clear the form")
    return tags.div(
        tags.div(*controls, clear_button, class_="controls"),
        # Shiny's default would make a screen reader read every table after each change.
        ui.output_ui(f"{page_id}_result", aria_live="off", class_="result"),
        class_="calculator",
    )


def register_page(
    page_id: str,
    inputs: Inputs,
    outputs: Outputs,
    session: Session,
    get_calculator: Callable[[], Calculator | None],
    render_placeholder: Callable[[], TagChild],
    has_example: reactive.Value[bool],
) -> None:
    """Register the outputs of `create_layout`. The placeholder is shown for an untouched form."""

    @reactive.calc
    def evaluate_form() -> tuple[Submission | None, Result | None]:
        if (calculator := get_calculator()) is None:
            return None, None
        submission = Submission.read(calculator.form, inputs, has_example())
        if submission is None or submission.has_errors:
            return submission, None
        try:
            return submission, calculator.compute_result(submission)
        except SimstudyError as error:
            submission.add_library_error(error)
            return submission, None

    def get_finished_parts() -> tuple[Calculator, Submission, Result]:
        calculator, (submission, result) = get_calculator(), evaluate_form()
        if calculator is None or submission is None or result is None:
            raise SimstudyError("There is no result to download. Correct the inputs.")
        return calculator, submission, result

    @reactive.effect
    async def send_field_messages() -> None:
        if calculator := get_calculator():
            submission, _ = evaluate_form()
            messages = submission.messages if submission else []
            await session.send_custom_message("messages", _group_by_field(calculator, messages))

    @reactive.effect
    @reactive.event(inputs[f"{page_id}_clear"])
    def clear_form() -> None:
        has_example.set(False)
        if calculator := get_calculator():
            for item in calculator.form.fields:
                session.send_input_message(item.input_id, {"value": item.default})

    @outputs(id=f"{page_id}_result")
    @render.ui
    def render_result() -> TagChild:
        calculator, (submission, result) = get_calculator(), evaluate_form()
        if calculator is None or submission is None:
            return TagList(render_placeholder(), calculator.render_model() if calculator else None)
        if result is None:
            errors = [_link_message(x) for x in submission.messages if x.is_error]
            alert = components.create_alert("Check the inputs", errors)
            return TagList(alert, calculator.render_model())
        width = _NARROW_WIDTH if inputs.is_narrow() else PAGE_WIDTH
        actions = tags.div(
            ui.download_button(f"{page_id}_page", "Download as a page"),
            ui.download_button(f"{page_id}_table", "Download as CSV"),
            tags.button("Print", type="button", class_="btn btn-default print"),
            class_="actions",
        )
        return TagList(actions, _render_record(calculator, submission, result, width))

    @outputs(id=f"{page_id}_page")
    @render.download_button(filename="prediction.html")
    def download_page() -> Iterator[str]:
        yield _render_document(_render_record(*get_finished_parts(), PAGE_WIDTH))

    @outputs(id=f"{page_id}_table")
    @render.download_button(filename="prediction.csv")
    def download_table() -> Iterator[bytes]:
        yield _format_csv(*get_finished_parts())


def fill_example(form: Form, session: Session) -> None:
    """Set each field to its example, or else to its default."""
    for item in form.fields:
        session.send_input_message(item.input_id, {"value": item.example or item.default})


def _group_by_field(calculator: Calculator, messages: list[Message]) -> dict[str, Any]:
    grouped = {}
    for item in calculator.form.fields:
        matching = [message for message in messages if message.field is item]
        errors = [message for message in matching if message.is_error]
        text = " ".join(message.text for message in errors or matching)
        grouped[item.input_id] = {"text": text, "isError": bool(errors)}
    return grouped


def _link_message(message: Message) -> TagChild:
    if message.field is None:
        return message.text
    link = tags.a(message.field.label, href=f"#{message.field.input_id}", class_="field-link")
    return TagList(link, f": {message.text}")


def _render_record(
    calculator: Calculator, submission: Submission, result: Result, width: float
) -> TagList:
    """Return the result with the inputs and the model that gave it."""
    rows, tables = [], []
    for item, value in submission.iterate_entered_values():
        notes = " ".join(message.text for message in submission.messages if message.field is item)
        if isinstance(value, pd.DataFrame):
            caption = f"{item.label}. {notes}" if notes else item.label
            cells = value.map(item.format_value)
            tables.append(components.render_table(cells, caption, labels=cells.shape[1]))
        else:
            rows.append([item.label, item.format_value(value), notes])
    entries = pd.DataFrame(rows, columns=["Input", "Value", "Note"])
    if not entries["Note"].any():
        entries = entries.drop(columns="Note")
    blocks = tags.div(components.render_table(entries, labels=3), *tables, class_="tables")
    return TagList(
        result.render_sections(width),
        components.create_card("Inputs", blocks).add_class("inputs"),
        calculator.render_model(),
        components.create_footnote(f"Computed on {date.today()} by simstudy {__version__}."),
    )


def _render_document(record: TagList) -> str:
    head = tags.head(
        tags.title("Prediction"),
        tags.meta(name="viewport", content="width=device-width, initial-scale=1"),
        tags.style(HTML(STYLE_PATH.read_text("utf-8"))),
    )
    body = tags.main(tags.h1("simstudy"), tags.p(RESEARCH_ONLY, class_="research"), record)
    return HTMLDocument(tags.html(head, tags.body(body), lang="en")).render()["html"]


def _format_csv(calculator: Calculator, submission: Submission, result: Result) -> bytes:
    """Return the predictions, with the model and each input as a constant column."""
    columns = {"model": calculator.model_name}
    for item, value in submission.iterate_entered_values():
        columns[f"input: {item.label}"] = item.format_value(value)
    stream = BytesIO()
    write_csv_stream(result.table.drop(columns="id").assign(**columns), stream)
    return stream.getvalue()
