"""Recording the files, programs and environment variables that user code reads at run time.

A dependency has a name, such as ``file:data/prior.csv``, and a digest of its value. Python's audit
events report opened files and started programs. What compiled code or another program opens is
not reported; `simstudy.runner.verification` covers that by refitting.
"""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.util import source_from_cache
from pathlib import Path
from traceback import walk_stack
from typing import Any

from platformdirs import user_cache_path

from simstudy.core.errors import SimstudyError
from simstudy.core.hashing import hash_file, hash_json
from simstudy.plugins.references import is_user_file

type Dependencies = dict[str, str]

SUBPROCESS = "subprocess:"
"""The dependency of code that starts another program, whose own reads cannot be recorded."""
OUTPUT = "output"
"""The digest of a file that the code itself writes, such as a log. It matches any digest."""
SCRIPT_SUFFIXES = (".r", ".py", ".jl", ".sh", ".do")
DEPENDENCY_EVENT = "simstudy.dependency"
"""An audit event with the arguments (kind, value) that declares a dependency."""

_MISSING = "missing"
_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib")
_JOB_VARIABLE = re.compile(r"(SLURM|PBS|SGE|LSB|DASK)_.*|TE?MP(DIR)?|HOST(NAME)?|PATH|(OLD)?PWD|_")
_PROCESS_EVENTS = {"os.system", "os.spawn", "os.posix_spawn", "os.fork", "subprocess.Popen"}
_FILE_EVENTS = {"open", "sqlite3.connect", "ctypes.dlopen"}
_EVENTS = _PROCESS_EVENTS | _FILE_EVENTS | {"os.rename", DEPENDENCY_EVENT}
_TIMESTAMP_RESOLUTION = 0.01


def hash_dependency(name: str, directory: Path) -> str:
    """Return the current digest of a dependency. Relative paths start from `directory`."""
    prefix, _, value = name.partition(":")
    if name == SUBPROCESS:
        return ""
    if prefix == "variable":
        return hash_json(os.environ.get(value))
    path = Path(shutil.which(value) or "") if prefix == "program" else directory / value
    if not path.is_file():
        return _MISSING
    status = path.stat()
    return _hash_file_state(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _hash_file_state(path: Path, *status: int) -> str:
    return hash_file(path)


def find_conflicts(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Return the names that have different digests in `first` and `second`."""
    return [
        name
        for name, digest in second.items()
        if first.get(name, digest) != digest and OUTPUT not in (digest, first[name])
    ]


def add_dependencies(recorded: Dependencies, observed: Mapping[str, str]) -> None:
    """Add `observed` to `recorded`. Raise `SimstudyError` if a digest has changed."""
    if conflicts := find_conflicts(recorded, observed):
        raise SimstudyError(
            f"The {describe_dependency(conflicts[0])} changed during the run, or differs between "
            "workers. No fit that used the new value was saved. Run the same command again to "
            "refit the estimators that depend on it, or undo the change to resume."
        )
    recorded |= {name: digest for name, digest in observed.items() if recorded.get(name) != OUTPUT}


def describe_dependency(name: str) -> str:
    """Return a dependency's name as a phrase, such as "file 'prior.csv'"."""
    prefix, _, value = name.partition(":")
    return f"{'environment variable' if prefix == 'variable' else prefix} '{value}'"


class DependencyRecorder:
    """Records dependencies in this process. Audit hooks are permanent, so use it in a worker."""

    def __init__(self, directory: Path) -> None:
        self.imported: Dependencies = {}
        """What was read while importing modules, which all code in the process shares."""
        self._directory = directory
        cache_directory = os.environ.get("SIMSTUDY_CACHE") or user_cache_path("simstudy")
        self._ignored_directories = [*_SYSTEM_DIRECTORIES, str(Path(cache_directory).absolute())]
        self._observed: Dependencies | None = None
        sys.addaudithook(self._handle_event)
        os.environ.__class__ = _AuditedEnvironment

    @contextmanager
    def record(self, recorded: Dependencies) -> Iterator[None]:
        """Add to `recorded` what the block reads."""
        observed: Dependencies = {}
        self._observed, self._start_time, self._written = observed, time.time(), set[str]()
        try:
            yield
        finally:
            self._observed = None
            for name, digest in list(observed.items()):
                current = hash_dependency(name, self._directory)
                if current == _MISSING != digest:  # a temporary file
                    del observed[name]
                elif name in self._written or (SUBPROCESS in observed and self._is_new_data(name)):
                    observed[name] = OUTPUT
                else:
                    add_dependencies({name: digest}, {name: current})
            add_dependencies(recorded, dict.fromkeys(self._written & recorded.keys(), OUTPUT))
            add_dependencies(recorded, observed)

    def _is_new_data(self, name: str) -> bool:
        """Return whether `name` is a file, but no script, that was modified during this block."""
        prefix, _, file = name.partition(":")
        if prefix != "file" or file.lower().endswith(SCRIPT_SUFFIXES):
            return False
        return (self._directory / file).stat().st_ctime > self._start_time - _TIMESTAMP_RESOLUTION

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (observed := self._observed) is None:
            return
        self._observed = None  # hashing opens files too
        try:
            with suppress(OSError, ValueError, TypeError):  # not a path, or not readable
                for name in self._list_names(event, arguments):
                    is_importing = any(
                        frame.f_code.co_filename.startswith("<frozen importlib")
                        for frame, _ in walk_stack(sys._getframe())
                    )
                    if not (is_importing and (name == SUBPROCESS or name in self._written)):
                        digest = hash_dependency(name, self._directory)
                        (self.imported if is_importing else observed).setdefault(name, digest)
        finally:
            self._observed = observed

    def _list_names(self, event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
        if event == DEPENDENCY_EVENT and arguments[0] == "variable":
            if not _JOB_VARIABLE.fullmatch(arguments[1]):
                yield f"variable:{arguments[1]}"
        elif event == DEPENDENCY_EVENT:
            yield from self._iter_input_names(arguments[1])
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._written.add(self._get_file_name(arguments[0]))
        elif event == "os.rename":
            self._written.add(self._get_file_name(arguments[1]))
        elif event in _FILE_EVENTS:
            yield from self._iter_input_names(arguments[0])
        else:
            yield SUBPROCESS
            if event == "subprocess.Popen":
                program, words, working_directory, _ = arguments
                if Path(program).name == program:
                    yield f"program:{program}"
                for word in words:
                    yield from self._iter_input_names(Path(working_directory or "", word))

    def _iter_input_names(self, file: str | bytes | Path) -> Iterator[str]:
        """Yield the name of `file` if it exists and is the user's."""
        path = Path(os.fsdecode(file)).absolute()
        if path.parent.name == "__pycache__":
            path = Path(source_from_cache(path))  # raises ValueError for other cache files
        is_ignored = any(path.is_relative_to(root) for root in self._ignored_directories)
        if not is_ignored and is_user_file(str(path)) and path.is_file():
            yield self._get_file_name(path)

    def _get_file_name(self, file: str | bytes | Path) -> str:
        path = Path(os.fsdecode(file)).absolute()
        is_inside = path.is_relative_to(self._directory)
        return f"file:{(path.relative_to(self._directory) if is_inside else path).as_posix()}"


class _AuditedEnvironment(os._Environ[str]):
    """`os.environ` with an audit event for each variable that user code looks up by name."""

    def __getitem__(self, key: str) -> str:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in ("get", "getenv", "__contains__"):
            frame = frame.f_back
        if is_user_file(frame.f_code.co_filename):
            sys.audit(DEPENDENCY_EVENT, "variable", key)
        return super().__getitem__(key)
