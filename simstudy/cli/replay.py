"""`simstudy replay`."""

import sys
lazy import faulthandler
lazy import pdb
lazy import traceback

from simstudy.cli.flags import INTERRUPTED_EXIT_CODE, Flag, RepeatedFlag
lazy from simstudy.cli.terminal import print_lines, print_table
lazy from simstudy.core.errors import FitError
lazy from simstudy.runner.replaying import Replicate, replay


def execute_command(
    study: str,
    /,
    *,
    scenario: str | None = None,
    replicate: int = 1,
    estimator: RepeatedFlag = None,
    seed: int | None = None,
    pdb: Flag = False,
) -> None:
    """Regenerate one replicate's cohort and refit it in the foreground, with any traceback.

    Exits with code 1 if a fit fails. `simstudy simulate` writes the same cohort to CSV.

    Parameters
    ----------
    study
        A run's directory, a study file or a shipped study. Plug-ins that it names are run.
    scenario
        Its name, its number from 1, or enough of its factor=level parts to identify it.
    replicate
        Its number, from 1.
    estimator
        Fit only this one. Can be repeated.
    seed
        Overrides the study's seed.
    pdb
        Open Python's debugger where an estimator raises.
    """
    if sys.__stderr__:
        faulthandler.enable(sys.__stderr__)  # so that a crash in compiled code prints a traceback
    replayed = replay(study, scenario, replicate, seed=seed)
    names = estimator or list(replayed.study.estimators)
    for name in names:
        replayed.validate_estimator_name(name)
    print_lines(
        f"Replicate {replicate} of scenario '{replayed.scenario.name}': {replayed.cohort!r}"
    )
    print_lines(*replayed.notes)
    converged = [_refit_estimator(replayed, name, pdb) for name in names]
    if not all(converged):
        sys.exit(1)


def _refit_estimator(replayed: Replicate, name: str, debug: bool) -> bool:
    print_lines(f"\n{name}")
    try:
        fit = replayed.fit(name)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        if isinstance(error, FitError):
            print_lines(f"Failed: {error}")
        else:
            traceback.print_exc()  # after Ctrl-C, it shows where the fit was stuck
        if debug:
            pdb.post_mortem(error.__traceback__)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(INTERRUPTED_EXIT_CODE)
        return False
    table = fit.summary.reset_index()
    table.insert(1, "truth", table["parameter"].map(dict(replayed.get_truths(name, fit))))
    print_table(table)
    print_lines(*fit.notes, *([] if fit.converged else [f"Not converged: {fit.reason}"]))
    return fit.converged
