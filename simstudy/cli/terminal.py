"""Terminal output: sanitized text, tables and progress."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text
lazy from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from simstudy.core.progress import set_progress_callback
from simstudy.rendering.rounding import flag_text_columns, format_cell
from simstudy.rendering.tables import FormattedTable

_LOG_INTERVAL_SECONDS = 5.0
_UNLIMITED_WIDTH = 10_000


def create_console() -> Console:
    """Create a console for stdout that does not wrap output to a file or a pipe."""
    console = Console()
    return console if console.is_terminal else Console(width=_UNLIMITED_WIDTH)


def sanitize_text(text: object) -> Text:
    """Return `text` with markup disabled and control characters replaced by spaces."""
    return Text("".join(c if c.isprintable() or c == "\n" else " " for c in str(text)))


def print_lines(*lines: object, style: str = "", stderr: bool = False) -> None:
    """Print each of `lines`, sanitized and without wrapping."""
    console = Console(stderr=stderr, soft_wrap=True)
    for line in lines:
        console.print(sanitize_text(line), style=style)


def print_table(
    frame: pd.DataFrame,
    title: str = "",
    *,
    labels: int | None = None,
    console: Console | None = None,
) -> None:
    """Print a table without its index. Long cells wrap, and are never truncated.

    The first `labels` columns are aligned left; by default, all non-numeric columns.
    """
    console = console or create_console()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, is_text in zip(frame, flag_text_columns(frame, labels), strict=True):
        table.add_column(
            sanitize_text(name), justify="left" if is_text else "right", overflow="fold"
        )
    for cells in frame.itertuples(index=False, name=None):
        table.add_row(*(sanitize_text(format_cell(cell)) for cell in cells))
    if title:
        console.print(sanitize_text(title), style="bold")
    console.print(table)


def format_grouped_table(table: FormattedTable, max_width: int) -> Text:
    """Lay out a table with each group as a heading. Columns that do not fit follow below."""
    body = table.drop_group_columns()
    header = body.cells.columns.tolist()
    widths = [max(map(cell_len, column)) for column in zip(header, *body.rows, strict=True)]

    def format_row(row: list[str], columns: list[int]) -> str:
        padding = {index: " " * (widths[index] - cell_len(row[index])) for index in columns}
        return "  ".join(
            row[index] + spaces if body.is_text_column[index] else spaces + row[index]
            for index, spaces in padding.items()
        ).rstrip()

    text = Text()
    if not body.rows:
        return text
    text.append(f"{table.caption}\n", "bold")
    for index, columns in enumerate(body.split_columns(widths, max_width, gap=2)):
        rule = "-" * min(sum(widths[column] + 2 for column in columns) - 2, max_width)
        text.append("\n" * bool(index) + f"{format_row(header, columns)}\n", "bold")
        text.append(f"{rule}\n", "dim")
        for heading, row in zip(table.headings, body.rows, strict=True):
            text.append(f"{heading}\n" if heading else "", "cyan")
            text.append(f"{format_row(row, columns)}\n")
    return text


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the latest status on stderr: by a spinner in a terminal, or else as periodic lines."""
    console = Console(stderr=True)
    start_time = last_log_time = time.monotonic()

    def log_status(status: str) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print_lines(f"[{last_log_time - start_time:.0f} s] {status}", stderr=True)

    if not console.is_terminal:
        with set_progress_callback(log_status):
            yield
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task("Reading")
        with set_progress_callback(
            lambda status: display.update(task, description=sanitize_text(status).plain)
        ):
            yield
