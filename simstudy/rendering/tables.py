"""The table model of the terminal, pages, notebooks and exported files."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Self

import numpy as np
import pandas as pd

from simstudy.rendering.rounding import flag_text_columns, format_cell

_NUMERIC_CELL = re.compile(r"[-+<>]?\d(?!.*[a-z]{3}).*")
"""Matches a number, with any SE, range or unit, and no sentence that starts with a number."""
_MAX_HTML_WIDTH = 100
"""In characters. A wider HTML table has its group columns as row-group headings."""
_NOTEBOOK_TEMPLATE = """<div class="simstudy tex2jax_ignore mathjax_ignore"><style>
.simstudy .scroll {{ overflow-x: auto; }}
.simstudy table .text, .simstudy table caption {{ text-align: left; caption-side: top; }}
</style>{}</div>"""


@dataclass(frozen=True, eq=False, repr=False)
class FormattedTable:
    """A table of text cells, which `write_tables` exports and a notebook displays.

    Attributes
    ----------
    cells
        The formatted values.
    caption
        The caption, as plain text.
    label_count
        The number of initial columns that identify a row. They are left-aligned.
    group_count
        The number of those columns that identify a row group, such as a scenario.
    values
        The unrounded numbers, with the same rows. The CSV format has these in place of `cells`.
    """

    cells: pd.DataFrame
    caption: str
    label_count: int
    group_count: int = 0
    values: pd.DataFrame | None = None

    def __post_init__(self) -> None:
        # A control character is invalid in Word, and a command in LaTeX or a terminal.
        object.__setattr__(self, "caption", _replace_unprintable(self.caption))
        if not "".join([*self.cells.columns, *self.cells.to_numpy().flat]).isprintable():
            cells = self.cells.map(_replace_unprintable).rename(columns=_replace_unprintable)
            object.__setattr__(self, "cells", cells)

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, caption: str = "", label_count: int | None = None
    ) -> Self:
        """Format each value of `frame`, and drop its index.

        By default, `label_count` is the number of initial columns that are not numeric.
        """
        if label_count is None:
            label_count = [*flag_text_columns(frame), False].index(False)
        cells = frame.astype(object).map(format_cell).rename(columns=str)
        return cls(cells, caption, label_count, values=frame)

    @cached_property
    def rows(self) -> list[list[str]]:
        """The cells as nested lists."""
        rows: list[list[str]] = self.cells.to_numpy().tolist()
        return rows

    @cached_property
    def columns(self) -> list[list[str]]:
        """The transpose of `rows`."""
        columns: list[list[str]] = self.cells.to_numpy().T.tolist()
        return columns

    @cached_property
    def is_text_column(self) -> list[bool]:
        """Whether each column is left-aligned: a label, or one in which no cell is a number."""
        return [
            index < self.label_count or not any(map(_NUMERIC_CELL.fullmatch, cells))
            for index, cells in enumerate(self.columns)
        ]

    @cached_property
    def is_group_start(self) -> list[bool]:
        """Whether each row is the first of its group."""
        groups = [row[: self.group_count] for row in self.rows]
        return list(map(operator.ne, groups, [None, *groups], strict=False))

    @cached_property
    def headings(self) -> list[str]:
        """The group's heading for the first row of each group, and an empty string for others."""
        names = self.cells.columns[: self.group_count]
        keys = ["" if name in ("Scenario", "Parameter", "Case") else f"{name} = " for name in names]
        return [
            ", ".join(map(operator.add, keys, row, strict=False)) if is_start else ""
            for is_start, row in zip(self.is_group_start, self.rows, strict=True)
        ]

    @property
    def sparse_cells(self) -> pd.DataFrame:
        """The cells, with the group columns blank except in the first row of each group."""
        cells = self.cells.copy()
        cells.iloc[~np.array(self.is_group_start, bool), : self.group_count] = ""
        return cells

    def drop_group_columns(self) -> FormattedTable:
        """Return the rest of the table, for a layout that shows `headings` as rows."""
        cells = self.cells.iloc[:, self.group_count :]
        return FormattedTable(cells, self.caption, self.label_count - self.group_count)

    def split_columns(self, widths: Sequence[float], limit: float, gap: float) -> list[list[int]]:
        """Partition the column indices into parts no wider than `limit`, each with the labels.

        The parts have similar widths, so that the last is not left with one column.
        """
        parts = self._pack_columns(widths, limit, gap)
        for percent in range(50, 100, 5) if len(parts) > 1 else ():
            if len(balanced := self._pack_columns(widths, limit * percent / 100, gap)) == len(
                parts
            ):
                return balanced
        return parts

    def _pack_columns(self, widths: Sequence[float], limit: float, gap: float) -> list[list[int]]:
        labels = list(range(self.label_count))
        parts = [labels.copy()]
        for index in range(self.label_count, len(widths)):
            width = sum(widths[column] + gap for column in parts[-1]) + widths[index]
            if width > limit and parts[-1] != labels:
                parts.append(labels.copy())
            parts[-1].append(index)
        return parts

    def __html__(self) -> str:
        widths = (max(map(len, cells), default=0) for cells in self.columns)
        has_headings = sum(widths) + 8 * self.group_count > _MAX_HTML_WIDTH
        first_column = self.group_count if has_headings else 0
        attributes = [' class="text"' * is_text for is_text in self.is_text_column[first_column:]]

        def render_cells(tag: str, cells: Iterable[str]) -> str:
            pairs = zip(attributes, map(escape, cells), strict=True)
            return "".join(f"<{tag}{attribute}>{text}</{tag}>" for attribute, text in pairs)

        lines = []
        for row, heading in zip(self.rows, self.headings, strict=True):
            if heading and has_headings:
                content = f"<div>{escape(heading)}</div>"  # a cell ignores max-width
                cell = f'<th class="text" colspan="{len(attributes)}">{content}</th>'
                lines.append(f'<tr class="start">{cell}</tr>')
            cells = row if heading else [""] * self.group_count + row[self.group_count :]
            start_tag = '<tr class="start">' if heading and not has_headings else "<tr>"
            lines.append(f"{start_tag}{render_cells('td', cells[first_column:])}</tr>")
        caption = f"<caption>{escape(self.caption)}</caption>" if self.caption else ""
        head = f"<thead><tr>{render_cells('th', self.cells.columns[first_column:])}</tr></thead>"
        body = f"<tbody>\n{'\n'.join(lines)}</tbody>"
        # The tab stop lets a keyboard scroll a table that is wider than the window.
        return f'<div class="scroll" tabindex="0"><table>{caption}{head}{body}</table></div>'

    def __repr__(self) -> str:
        return f"{self.caption}\n{self.sparse_cells.to_string(index=False)}"

    def _repr_html_(self) -> str:
        return render_notebook_html(self)


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def render_notebook_html(*blocks: str | FormattedTable) -> str:
    """Return the `_repr_html_` of a result: a paragraph for each string, and each table."""
    fragments = (
        f"<p>{escape(block)}</p>" if isinstance(block, str) else block.__html__()
        for block in blocks
    )
    return _NOTEBOOK_TEMPLATE.format("".join(fragments))
