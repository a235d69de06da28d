"""Classification of errors that are caused by the machine and not by the code that raised them."""

import errno
import os

from simstudy.core.errors import MachineError

_ERROR_NAMES = "ENOSPC EDQUOT EFBIG EIO EROFS ESTALE ENOMEM EMFILE ENFILE ENOLCK"
_ERROR_CODES = [code for code, name in errno.errorcode.items() if name in _ERROR_NAMES.split()]


def create_machine_error(cause: object) -> MachineError:
    """Return the error that stops a run after the machine fault `cause`."""
    return MachineError(
        f"The machine failed during a fit ({cause}). No failure is stored against the estimator. "
        "If a disk, a quota or TMPDIR is full, free some space; if memory is short, use fewer "
        "jobs. Then run the same command again."
    )


def raise_if_machine_fault(error: BaseException) -> None:
    """Raise `MachineError` if `error`, or an exception that it wraps, is a machine fault."""
    pending, visited = [error], set[int]()
    while pending:
        if id(current := pending.pop()) in visited:
            continue
        visited.add(id(current))
        if isinstance(current, MachineError):
            raise current
        is_os_fault = isinstance(current, OSError) and current.errno in _ERROR_CODES
        if is_os_fault or isinstance(current, MemoryError):
            raise create_machine_error(f"{type(current).__name__}: {current}")
        pending += filter(None, [current.__cause__, current.__context__])
        pending += current.exceptions if isinstance(current, BaseExceptionGroup) else []


def raise_if_output_reports_fault(output: str) -> None:
    """Raise `MachineError` if a failed program's `output` has the system's text for a fault."""
    for message in map(os.strerror, _ERROR_CODES):
        if message in output:
            raise create_machine_error(output)
