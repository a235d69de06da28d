"""A form's fields, the values that their text denotes, and the messages shown beside them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import pandas as pd
from htmltools import Tag, TagAttrs, TagChild, tags
from shiny import Inputs

from simstudy.core.errors import InputError, SimstudyError
from simstudy.io.cells import normalize_label, parse_number

PATIENT_ID = "(entered)"
"""The id of the one patient on a page, which messages need not name."""
ALLOW_EXTREME_LABEL = "Accept extreme values"
_ALLOW_EXTREME_OPTION = re.compile(r"give allow_extreme=.*?\(--allow-extreme .*?\)(?=\.$)")
_MISSING_OPTION = re.compile(r"Declare it with missing=.*?\(--missing .*?\)(?= or)")


@dataclass(frozen=True, eq=False)
class Field:
    """A labelled input.

    Numbers are typed into text inputs: a browser's number input drops a decimal comma or a
    typographic minus sign, and changes its value under the mouse wheel.
    """

    input_id: str
    label: str
    hint: str = ""
    kind: Literal["text", "lines", "select", "checkbox"] = "text"
    parse: Callable[[str], Any] = parse_number
    """Converts non-empty text, or raises `InputError`."""
    choices: Mapping[str, str] = field(default_factory=dict)
    """The label of each value of a select."""
    default: str = ""
    example: str = ""
    is_required: bool = False
    keywords: tuple[str, ...] = ()
    """Lower-case phrases that identify a library's message as one about this field."""

    def render(self) -> Tag:
        """Return the label, the control, and the hint and message that describe it."""
        hint_id, message_id = f"{self.input_id}_hint", f"{self.input_id}_message"
        control = self._render_control()
        control.attrs.update(id=self.input_id, aria_describedby=f"{hint_id} {message_id}")
        if self.is_required:
            control.attrs.update(aria_required="true")
        return tags.div(
            tags.label(self.label, for_=self.input_id),
            control,
            tags.div(self.hint, id=hint_id, class_="hint"),
            tags.div(id=message_id, class_="message", aria_live="polite"),
            class_=f"field field-{self.kind}",
        )

    def format_value(self, value: Any) -> str:
        """Return a parsed value as text, with a table's rows separated by semicolons."""
        match value:
            case bool():
                return "yes" if value else "no"
            case pd.DataFrame():
                return "; ".join(self.format_value(row) for row in value.to_numpy().tolist())
            case list():
                return ", ".join(map(self.format_value, value))
        return self.choices.get(value) or normalize_label(value) or "NA"

    def _render_control(self) -> Tag:
        if self.kind == "checkbox":
            return tags.input(type="checkbox")
        if self.kind == "select":
            options = (
                tags.option(label, value=value, selected=value == self.default)
                for value, label in self.choices.items()
            )
            return tags.select(*options, class_="form-select")
        attributes: TagAttrs = {
            "class": "form-control",
            "autocomplete": "off",
            "spellcheck": "false",
        }
        if self.kind == "lines":
            return tags.textarea(attributes, self.default, rows=4)
        return tags.input(attributes, type="text", value=self.default)


class Message(NamedTuple):
    text: str
    field: Field | None
    is_error: bool


@dataclass(frozen=True)
class Form:
    """Fields in groups, by heading."""

    groups: Mapping[str, Sequence[Field]]

    @property
    def fields(self) -> list[Field]:
        return [item for group in self.groups.values() for item in group]

    def render(self) -> TagChild:
        return [
            tags.fieldset(tags.legend(heading), *(item.render() for item in group))
            for heading, group in self.groups.items()
            if group
        ]


@dataclass
class Submission:
    """The parsed values of a form, and its messages. An empty field's value is None."""

    form: Form
    values: dict[Field, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)

    @classmethod
    def read(cls, form: Form, inputs: Inputs, has_example: bool) -> Self | None:
        """Parse every field, or return None if none has been changed.

        `has_example` is whether the fields were filled with their examples.
        """
        entries = {item: inputs[item.input_id]() for item in form.fields}
        typed = [item for item in entries if item.kind in ("text", "lines")]
        if all((entry or "") == item.default for item, entry in entries.items()):
            return None
        submission = cls(form)
        for item, entry in entries.items():
            submission.values[item] = submission._parse_entry(item, entry)
        # These remain in use after the example's other values are overwritten, so they are marked.
        unchanged = [item for item in typed if item.example and entries[item] == item.example]
        if has_example and len(unchanged) < sum(bool(x.example) for x in typed):
            for item in unchanged:
                submission.add_note("This is still the example's value.", item)
        return submission

    @property
    def has_errors(self) -> bool:
        return any(message.is_error for message in self.messages)

    def add_error(self, text: str, item: Field | None) -> None:
        self.messages.append(Message(text, item, is_error=True))

    def add_note(self, text: str, item: Field | None) -> None:
        self.messages.append(Message(text, item, is_error=False))

    def add_library_error(self, error: SimstudyError) -> None:
        """Assign each line of `error` to its field, with the page's remedy in place of options."""
        for line in str(error).replace(f" for patient {PATIENT_ID}", "").splitlines():
            text = _ALLOW_EXTREME_OPTION.sub(f'tick "{ALLOW_EXTREME_LABEL}"', line)
            text = _MISSING_OPTION.sub("Remove it", text)
            first, *others = re.split(r"(?<=\.) ", text)
            sentences = [first, *(sentence for sentence in others if "(--" not in sentence)]
            self.add_error(" ".join(sentences), self.find_field(line))

    def find_field(self, message: str) -> Field | None:
        """Return the field whose keyword comes first in `message`, if any."""
        positions = {
            message.lower().index(keyword): item
            for item in self.form.fields
            for keyword in item.keywords
            if keyword in message.lower()
        }
        return positions[min(positions)] if positions else None

    def iterate_entered_values(self) -> Iterable[tuple[Field, Any]]:
        return ((item, value) for item, value in self.values.items() if value is not None)

    def _parse_entry(self, item: Field, entry: str | bool) -> Any:
        if isinstance(entry, bool):
            return entry
        if not entry.strip():
            if item.is_required:
                self.add_error("Enter a value.", item)
            return None
        try:
            return entry if item.kind == "select" else item.parse(entry)
        except InputError as error:
            self.add_error(str(error), item)
            return None
