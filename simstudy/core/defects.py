"""Collecting all the defects of one input, so that a user can correct them in one pass."""

from contextlib import AbstractContextManager

from simstudy.core.errors import InputError


class DefectList(AbstractContextManager["DefectList", bool]):
    """Messages about one input, raised together as one `InputError`."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        self.messages.append(message)

    def collect_errors(self) -> DefectList:
        """Record an `InputError` of a `with` block, and continue after the block."""
        return self  # cheaper than a `contextmanager`, and every fit enters a dozen

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, InputError):
            self.add(str(error))
        return isinstance(error, InputError)

    def format_messages(self) -> str:
        """Return the distinct messages, one per line."""
        return "\n".join(dict.fromkeys(self.messages))

    def raise_if_any(self) -> None:
        if self.messages:
            raise InputError(self.format_messages())
