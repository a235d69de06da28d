"""The lock that gives one run exclusive use of a directory."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
lazy import fcntl

lazy from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from simstudy.core.errors import SimstudyError

_LEASE_SECONDS = 30.0
_ENOTSUPP = 524  # Linux's internal code, which some network file systems return
_UNSUPPORTED_CODES = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)


def supports_file_locks(directory: Path) -> bool:
    """Return whether the file system has `flock` and the record locks that SQLite uses."""
    if sys.platform == "win32":
        return True
    try:
        with TemporaryFile(dir=directory, prefix=".") as file:
            for lock in (fcntl.flock, fcntl.lockf):
                lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in _UNSUPPORTED_CODES
    return True


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it. Raise `SimstudyError` if another run holds the lock.

    Without file locks it takes a lease, which expires if its holder is killed on any machine.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock: BaseFileLock = FileLock(directory / ".lock", timeout=1)
    if not supports_file_locks(directory):
        timeout = 1.2 * _LEASE_SECONDS  # long enough for a dead holder's lease to expire
        lock = SoftFileLease(directory / ".lease", lease_duration=_LEASE_SECONDS, timeout=timeout)
    try:
        lock.acquire()
    except Timeout:
        raise SimstudyError(
            f"Another run is using '{directory}'. Wait for it to end, or choose another directory."
        ) from None
    try:
        yield
    finally:
        lock.release()
