"""Splitting and quoting command lines by the rules of the platform's shell."""

import sys
from collections.abc import Iterable
lazy import shlex

lazy import mslex


def split_command(command_line: str) -> list[str]:
    """Return the arguments of `command_line`. Raise `ValueError` for an unclosed quote."""
    if sys.platform == "win32":
        return mslex.split(command_line, like_cmd=False)
    return shlex.split(command_line)


def format_command(arguments: Iterable[object]) -> str:
    """Return a command line that can be pasted into the platform's shell."""
    quote = mslex.quote if sys.platform == "win32" else shlex.quote
    return " ".join(quote(str(argument)) for argument in arguments)
