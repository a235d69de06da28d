"""Progress messages of a run, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

type ProgressCallback = Callable[[int, int], None]

_LOG_INTERVAL, _NOTEBOOK_INTERVAL = 30, 0.25  # seconds
_STATUS_WIDTH = 80


class Display:
    """A progress bar in a terminal, a status line in a notebook, and periodic lines in a log."""

    def __init__(self, is_shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not is_shown)

    def print_message(self, text: str) -> None:
        printable = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
        self._console.print(printable, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def track_progress(self, total: int) -> AbstractContextManager[ProgressCallback]:
        """Provide a callback that takes each batch's counts of fits and failures."""
        console = self._console
        if console.is_jupyter and not console.quiet:
            return _track_in_notebook(total)
        if console.is_terminal and not console.quiet:
            return _track_in_terminal(total, console)
        return nullcontext(_create_periodic_callback(total, _LOG_INTERVAL, self.print_message))


def _create_periodic_callback(
    total: int, interval_seconds: float, show_status: Callable[[str], None]
) -> ProgressCallback:
    fit_count = failure_count = 0
    start_time = last_shown_time = time.monotonic()

    def advance(fits: int, failures: int) -> None:
        nonlocal fit_count, failure_count, last_shown_time
        fit_count += fits
        failure_count += failures
        if (now := time.monotonic()) - last_shown_time >= interval_seconds:
            last_shown_time = now
            remaining = format_duration((now - start_time) * (total - fit_count) / fit_count)
            show_status(
                f"{fit_count:,}/{total:,} fits, {failure_count:,} errors, "
                f"about {remaining} remaining"
            )

    return advance


@contextmanager
def _track_in_notebook(total: int) -> Iterator[ProgressCallback]:
    """Overwrite one line of output. A live display of rich would need ipywidgets."""

    def replace_line(status: str) -> None:
        print(f"\r{status:{_STATUS_WIDTH}}", end="", flush=True)

    replace_line(f"0/{total:,} fits")
    try:
        yield _create_periodic_callback(total, _NOTEBOOK_INTERVAL, replace_line)
    finally:
        replace_line("")


@contextmanager
def _track_in_terminal(total: int, console: Console) -> Iterator[ProgressCallback]:
    bar = Progress(
        BarColumn(),
        TextColumn("{task.completed:,}/{task.total:,} fits, {task.fields[errors]:,} errors,"),
        TimeElapsedColumn(),
        TextColumn("elapsed,"),
        TimeRemainingColumn(),
        TextColumn("remaining"),
        console=console,
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=600,
    )
    task = bar.add_task("", total=total, errors=0)

    def advance(fits: int, failures: int) -> None:
        bar.update(task, advance=fits, errors=bar.tasks[0].fields["errors"] + failures)

    with bar:
        yield advance


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} hours"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
