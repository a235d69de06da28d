"""Progress messages from long fits to a callback."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

_callback: ContextVar[Callable[[str], None] | None] = ContextVar("callback", default=None)


def set_progress_callback(callback: Callable[[str], None]) -> AbstractContextManager[object, None]:
    """Pass each progress message inside a `with` block to `callback`."""
    return _callback.set(callback)


def report_progress(status: str) -> None:
    if callback := _callback.get():
        callback(status)
