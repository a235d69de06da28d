"""An external program as an estimator: a cohort in as CSV, a table of estimates out.

It runs as ``COMMAND VISITS PATIENTS OUT SEED [--option=value ...]``, with no shell, in a scratch
copy of the files that it needs. So it works on any worker, and an edit during a run has no effect.
The formulas and the paths of further tables are in ``SIMSTUDY_*`` environment variables.
"""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError
from simstudy.core.fit import Fit
from simstudy.core.limits import check_limit
from simstudy.core.machine_faults import raise_if_output_reports_fault
from simstudy.core.model import Model
from simstudy.core.options import Options
from simstudy.io.summary_rows import check_summary_rows
from simstudy.io.tables import read_table, write_csv
from simstudy.plugins.conversion import INVALID_RESULT_REASON, convert_to_fit, resolve_column_name
from simstudy.plugins.dependencies import DEPENDENCY_EVENT, SCRIPT_SUFFIXES
from simstudy.plugins.parameter_names import NAME_PATTERN
from simstudy.plugins.source_bundle import SourceBundle

_MAX_FILES_BYTES = 100_000_000
_MAX_OUTPUT_BYTES = 10_000_000
_PLACEHOLDER = re.compile(r"\{(visits|patients|out|seed)\}")
_QUOTED_PATH = re.compile(r"""["']([\w./\\:~ -]{1,250}\.\w+)["']""")
_SCRIPT_ARGUMENT = re.compile(r"[^-\s(][^(]*\.(R|r|py|jl|sh|do)")
_VARIABLE = re.compile(r"""(?:["'$]|\$\{)([A-Z][A-Z0-9_]+)\b""")
_MAX_SCRIPT_BYTES = 1_000_000
_FREE_SPACE_BYTES = 2**18


class _CommandSettings(Options):
    command: Annotated[list[str], Field(min_length=1)]
    timeout: Annotated[float, Field(gt=0)] = 600.0
    files: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Command:
    """A command line, with the contents of its files by their paths in the scratch directory."""

    name: str
    line: tuple[str, ...]
    flags: tuple[str, ...]
    files: Mapping[str, bytes]
    start_in: str
    timeout: float
    external_files: tuple[str, ...] = ()
    """The files outside the scratch copy that its scripts name."""
    variables: tuple[str, ...] = ()
    """The words in its scripts that may name environment variables."""

    def fit(self, cohort: Cohort, rng: np.random.Generator) -> Fit:
        for path in self.external_files:
            sys.audit(DEPENDENCY_EVENT, "file", path)
        for variable in self.variables:
            sys.audit(DEPENDENCY_EVENT, "variable", variable)
        with tempfile.TemporaryDirectory(prefix="simstudy-", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            arguments = {key: str(scratch / f"{key}.csv") for key in ("visits", "patients", "out")}
            arguments["seed"] = str(rng.integers(2**31 - 1))  # what R's set.seed accepts
            write_csv(cohort.visits, arguments["visits"])
            write_csv(cohort.patients, arguments["patients"])
            line = [_PLACEHOLDER.sub(lambda match: arguments[match[1]], word) for word in self.line]
            if not any(map(_PLACEHOLDER.search, self.line)):
                line += arguments.values()
            variables = _format_model_variables(cohort.model) if cohort.model else {}
            variables |= _write_optional_tables(cohort, scratch)
            self._run_process([*line, *self.flags], scratch, variables)
            output_path = Path(arguments["out"])
            table = _read_estimates(output_path if output_path.exists() else scratch / "stdout")
            return convert_to_fit(table, self.name)

    def _run_process(self, line: list[str], scratch: Path, variables: Mapping[str, str]) -> None:
        start_in = scratch / "files" / self.start_in
        start_in.mkdir(parents=True)
        for name, content in self.files.items():
            path = scratch / "files" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o700)
        with (scratch / "stdout").open("wb") as out, (scratch / "stderr").open("wb") as errors:
            try:
                process = subprocess.Popen(
                    line,
                    cwd=start_in,
                    env={**os.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=errors,
                    start_new_session=True,
                )
            except OSError as error:
                raise FitError("command not started", f"{line[0]}: {error.strerror}") from error
        try:
            code = process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            detail = f"{self.name} took over {self.timeout:g} s. Raise its option 'timeout'."
            raise FitError("timed out", detail) from None
        finally:
            _kill_process_group(process)
            # A program may ignore a failed write and leave a truncated table. This one raises.
            (scratch / "free-space").write_bytes(bytes(_FREE_SPACE_BYTES))
        if code:
            output = _read_output_tail(scratch / "stderr") or _read_output_tail(scratch / "stdout")
            raise_if_output_reports_fault(output)
            if sys.platform != "win32" and code == -signal.SIGXFSZ:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            raise FitError(f"exit code {code}", output)


def _write_optional_tables(cohort: Cohort, directory: Path) -> dict[str, str]:
    """Return each table's path as an environment variable, which is empty if there is no table."""
    tables = {"time_varying": cohort.time_varying, "recurrent_events": cohort.recurrent_events}
    variables = {}
    for name, table in tables.items():
        path = directory / f"{name}.csv"
        variables[f"SIMSTUDY_{name.upper()}"] = "" if table is None else str(path)
        if table is not None:
            write_csv(table, path)
    return variables


def _format_model_variables(model: Model) -> dict[str, str]:
    """Return the formulas as environment variables. All but the hazard have a line per marker."""
    names = "SIMSTUDY_MARKER", "SIMSTUDY_RANDOM", "SIMSTUDY_CENTRE", "SIMSTUDY_FAMILY"
    rows = [
        (marker.formula, marker.random, str(marker.centre), marker.family)
        for marker in model.markers.values()
    ]
    variables = {
        name: "\n".join(text.replace("\n", " ") for text in texts)
        for name, *texts in zip(names, *rows, strict=True)
    }
    return variables | {"SIMSTUDY_HAZARD": model.hazard}


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """Kill the process and its descendants."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _read_output_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1000))
        return " ".join(file.read().decode(errors="replace").split())


def _read_estimates(path: Path) -> pd.DataFrame:
    remedy = "Write a CSV table with the columns parameter, estimate and se to the third argument."
    if not 0 < (size := path.stat().st_size) <= _MAX_OUTPUT_BYTES:
        raise FitError(INVALID_RESULT_REASON, f"The command wrote {size:,} bytes. {remedy}")
    try:
        table = read_table(path)
    except InputError as error:
        raise FitError(INVALID_RESULT_REASON, f"{error} {remedy}") from None
    _check_parameter_rows(table)
    return table.set_index(table.columns[0], drop=False)  # R writes row names with no heading


def _check_parameter_rows(table: pd.DataFrame) -> None:
    """Reject a row such as "Total". Only labels decide, so all replicates get the same outcome."""
    columns = (name for name in table.columns if resolve_column_name(name) == "parameter")
    labels = table[column := next(columns, table.columns[0])].astype("str")
    # A sample size is no summary, nor is a custom generator's parameter such as "mean".
    is_parameter = labels.str.fullmatch("(?i)n|sd|se")
    if not labels.str.fullmatch(NAME_PATTERN.pattern).any():
        is_parameter |= labels.str.fullmatch("[a-z]+") & (labels != "total")
    try:
        masked = table.assign(**{column: labels.mask(is_parameter, "parameter")})
        check_summary_rows(masked, column, table_name="The command's output")
    except InputError as error:
        raise FitError(INVALID_RESULT_REASON, str(error)) from None


def load_command(command: object, options: Mapping[str, Any], directory: Path) -> Command:
    """Return a command. Options other than `timeout` and `files` become ``--name=value``."""
    if isinstance(command, str):
        raise InputError('command: give a list of words, such as ["Rscript", "fit.R"].')
    reserved = {key: options[key] for key in ("timeout", "files") if key in options}
    settings = _CommandSettings.parse({"command": command, **reserved})
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for key, value in sorted(options.items())
        if key not in reserved
    ]
    program, *arguments = settings.command
    is_copied = False
    if Path(program).name == program:
        if not shutil.which(program):
            is_local = _find_file(directory, program)
            hint = f"Write ./{program}." if is_local else "Install it, or give its path."
            raise InputError(f"command: there is no program '{program}' on PATH. {hint}")
    elif not (path := _find_file(directory, program)):
        raise InputError(f"command: there is no file {directory / program}.")
    elif not (is_copied := _is_script(path) and not Path(program).is_absolute()):
        program = str(path)
    for word in arguments:
        if _SCRIPT_ARGUMENT.fullmatch(word) and not _find_file(directory, word):
            raise InputError(f"command: there is no file {directory / word}.")

    words = [program, *arguments]
    named = {word: path for word in words[not is_copied :] if (path := _find_file(directory, word))}
    required = _find_referenced_files(named.values(), directory)
    required |= _match_patterns(settings.files, directory)
    executable = [] if is_copied else [Path(shutil.which(program) or program)]
    referenced = _find_referenced_files([*required, *executable], directory, follow_absolute=True)
    scripts = (path.read_text(errors="replace") for path in referenced if _is_script(path))
    variables = set(_VARIABLE.findall(" ".join([*words, *scripts])))
    size = sum(path.stat().st_size for path in required)
    check_limit(
        _MAX_FILES_BYTES, size, "bytes of files", "Let the script open them by absolute paths."
    )
    root = Path(os.path.commonpath([directory, *(path.parent for path in required)]))
    relative = {word: os.path.relpath(word, directory) for word in filter(os.path.isabs, named)}
    return Command(
        name=Path(next(iter(named), program)).name,
        line=tuple(relative.get(word, word) for word in words),
        flags=tuple(flags),
        files={path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(required)},
        start_in=directory.relative_to(root).as_posix(),
        timeout=settings.timeout,
        external_files=tuple(sorted(map(str, referenced - required - set(executable)))),
        variables=tuple(sorted(variables)),
    )


def _find_file(directory: Path, word: str) -> Path | None:
    path = Path(os.path.normpath(directory / word))
    with suppress(OSError):  # such as code that is too long to be a name
        return path if path.is_file() else None
    return None


def _is_script(path: Path) -> bool:
    if path.suffix.lower() in SCRIPT_SUFFIXES:
        return True
    with suppress(OSError), path.open("rb") as file:
        return file.read(2) == b"#!"
    return False


def _find_referenced_files(
    scripts: Iterable[Path], directory: Path, *, follow_absolute: bool = False
) -> set[Path]:
    """Return the scripts, the files that they name in quotes, and Python scripts' imports."""
    files, pending = set[Path](), list(scripts)
    while pending:
        if (path := pending.pop()) in files:
            continue
        files.add(path)
        if path.suffix == ".py":
            pending += [path.parent / name for name in SourceBundle.read(path.parent, path).files]
        if _is_script(path) or (not path.suffix and path.stat().st_size < _MAX_SCRIPT_BYTES):
            for word in _QUOTED_PATH.findall(path.read_text(errors="replace")):
                expanded = os.path.expanduser(word)  # noqa: PTH111, which raises for "~name"
                if follow_absolute or not Path(expanded).is_absolute():
                    bases = directory, path.parent
                    pending += filter(None, (_find_file(base, expanded) for base in bases))
    return files


def _match_patterns(patterns: Iterable[str], directory: Path) -> set[Path]:
    files = set[Path]()
    for pattern in patterns:
        is_usable = pattern.strip("./") and not Path(pattern).is_absolute()
        matches = list(directory.glob(pattern)) if is_usable else []
        if not matches:
            raise InputError(f"files: nothing matches '{pattern}'. Give paths from {directory}.")
        descendants = (file for match in matches for file in (match, *match.rglob("*")))
        files |= {Path(os.path.normpath(file)) for file in descendants if file.is_file()}
    return files
