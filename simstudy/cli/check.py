"""`simstudy check`."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from simstudy.cli.flags import Flag, SetFlag, apply_settings
from simstudy.core.errors import InputError
from simstudy.core.shell import split_command
lazy from simstudy.benchmark import check
lazy from simstudy.benchmark.verdict import EXIT_CODES
lazy from simstudy.cli.verdict import print_verdict


def execute_command(
    estimator: str,
    /,
    *arguments: str,
    options: SetFlag = None,
    suite: str = "one_marker",
    reference: str | None = None,
    thorough: Flag = False,
    gates_only: Flag = False,
    json: Flag = False,
    replicates: int | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    time_limit: float | None = None,
    out: Path | None = None,
) -> None:
    """Test an estimator against the benchmarks.

    The exit code is 0 for a pass, 1 for a fail, 2 for a usage error, and 3 when there
    were too few replicates to tell. A plug-in is code, and runs with your rights.

    Parameters
    ----------
    estimator
        A built-in such as joint, file.py, file.py:name, module:name, script.R, or a program.
    arguments
        The rest of a program's command line. Put -- before the program if any starts with a dash.
    options
        One of the estimator's options, as NAME=VALUE. Can be repeated.
    suite
        The cases: one_marker, several_markers, recurrent_events, trial, or a study file.
    reference
        The estimator that differences are taken from. By default joint, or two_stage for joint.
    thorough
        Run 2,000 replicates of each case in place of 200.
    gates_only
        Reach the same decision sooner, without the built-ins and the cases that are only ranked.
    json
        Print everything as JSON.
    replicates
        Overrides the number of replicates of each case.
    seed
        Overrides the suite's seed, to draw different cohorts.
    jobs
        Worker processes. By default, one for each core.
    time_limit
        The timeout of one fit, in seconds (600).
    out
        The directory for the run and its report. The next check there refits only what changed.
    """
    with _redirect_stdout_to_stderr():
        verdict = check(
            _parse_estimator_arguments(estimator, arguments),
            apply_settings({}, options),
            suite=suite,
            reference=reference,
            thorough=thorough,
            gates_only=gates_only,
            replicates=replicates,
            seed=seed,
            jobs=jobs,
            time_limit=time_limit,
            out=out,
            progress=True,
        )
    if json:
        print(verdict.to_json())
    else:
        print_verdict(verdict)
    sys.exit(EXIT_CODES[verdict.status])


def _parse_estimator_arguments(estimator: str, arguments: tuple[str, ...]) -> str | list[str]:
    """Return an estimator's name or reference, or the arguments of an external command."""
    command = [estimator, *arguments]
    if not arguments and " " in estimator and shutil.which(estimator.partition(" ")[0]):
        with suppress(ValueError):  # an unbalanced quote
            command = split_command(estimator)
    is_program = bool(shutil.which(command[0]))
    if len(command) == 1:
        is_script = estimator.lower().endswith((".py", ".r"))
        return (
            command
            if is_program and Path(estimator).name != estimator and not is_script
            else estimator
        )
    if not is_program:
        raise InputError(
            f"'{estimator}' is not a program, so '{arguments[0]}' cannot follow it. Check one "
            "estimator at a time, give its options as --set NAME=VALUE, and its comparator as "
            "--reference NAME."
        )
    return command


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect file descriptor 1, so that no plug-in or worker can print into the JSON."""
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)
