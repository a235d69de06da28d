"""User-facing exceptions, and helpers that format their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class SimstudyError(Exception):
    """The base class of all errors whose message states a cause and a remedy."""


class InputError(SimstudyError, ValueError):
    """A file, table, formula or option cannot be used as given."""


class MachineError(SimstudyError):
    """The machine failed, as with a full disk. It is never stored as an estimator's failure."""


class FitError(SimstudyError):
    """A model cannot be fitted to this cohort.

    Parameters
    ----------
    reason
        A short fixed phrase by which failures are counted.
    detail
        The cause and the remedy.
    fit
        The `Fit` with the last estimates if they did not converge, and otherwise None.
    """

    def __init__(self, reason: str, detail: str = "", fit: object = None) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail, self.fit = reason, detail, fit

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


def format_list(items: Iterable[object], max_count: int = 10) -> str:
    """Join the first `max_count` items, and append the count of the others."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def suggest_choice(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name`, or else lists `choices`."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {format_list(by_lower_case.values(), 30)}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error with the installation command."""
    try:
        return import_module(module)
    except ImportError:
        raise SimstudyError(
            f"This needs the '{extra}' extra. In the source tree, run: pip install \".[{extra}]\""
        ) from None
