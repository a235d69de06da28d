"""`simstudy.check`: run the contract and the suite, and assemble the verdict."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from simstudy.benchmark import contract, ranking
from simstudy.benchmark.gates import GATE_MEASURES, BiasScales, evaluate_gates
from simstudy.benchmark.saving import prepare_verdict_directory, save_verdict
from simstudy.benchmark.suite import DEFAULT_SUITE, THOROUGH_REPLICATE_COUNT, Suite, load_suite
from simstudy.benchmark.verdict import Verdict
from simstudy.core.errors import InputError, format_list
from simstudy.core.inference import Z_95
from simstudy.core.protocols import Estimator
from simstudy.plugins import load_estimator
from simstudy.plugins.serialization import is_built_in
from simstudy.report.results import read_results
from simstudy.runner.running import prepare_study, run, validate_job_count
from simstudy.study.load import StudySource
from simstudy.study.study import Study

_MIN_REPLICATE_COUNT = 10
_MEASURES = [*ranking.LEADERBOARD_COLUMNS, *ranking.DIFFERENCE_COLUMNS, *GATE_MEASURES]


def check(
    estimator: object,
    options: Mapping[str, Any] | None = None,
    *,
    suite: StudySource = DEFAULT_SUITE,
    reference: object = None,
    thorough: bool = False,
    gates_only: bool = False,
    replicates: int | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    time_limit: float | None = None,
    out: str | Path | None = None,
    progress: bool = False,
) -> Verdict:
    """Test an estimator's contract, and compare it with other estimators on a suite.

    Parameters
    ----------
    estimator
        A built-in name, "file.py:name", "script.R", a command as a list, a function or an object.
        Without `options`, the name of one of the suite's comparators selects that comparator.
    options
        The estimator's options.
    suite
        "one_marker", "several_markers", "recurrent_events" or "trial". Or a study, as for
        `simstudy.run`: its scenarios are the cases, its estimators are the comparators, and its
        `parameters` and estimands are judged.
    reference
        The reference of the paired differences. By default, the suite's first comparator other
        than `estimator`, which is `joint` in a built-in suite.
    thorough
        Use 2,000 replicates of each case instead of 200, or of a study's own number.
    gates_only
        Omit the comparators and the ungated cases. The decision is the same.
    replicates, seed
        Override the suite's values.
    jobs, scheduler, time_limit, progress
        As for `simstudy.run`.
    out
        A directory in which to keep the run, verdict.json and the page. A later check resumes
        from it.

    Returns
    -------
    Verdict
        The decision, its reasons and its tables. It is true if the estimator passed.

    Raises
    ------
    InputError
        If an estimator cannot be loaded, or the arguments are invalid or conflict.
    """
    if thorough and replicates is not None:
        raise InputError("Give `thorough` or `replicates`, not both.")
    validate_job_count(jobs, scheduler)
    if gates_only and reference is not None:
        raise InputError("`gates_only` runs no reference. Omit `gates_only` or `reference`.")
    selected_suite = load_suite(suite)
    estimators = dict(selected_suite.study.estimators)
    name = _add_estimator(estimators, estimator, options)
    if gates_only:
        estimators = {name: estimators[name]}
    reference_name = _select_reference(estimators, name, reference)
    estimators = {reference_name: estimators[reference_name]} | estimators
    study = _build_study(selected_suite, estimators, name, gates_only)
    replicates = THOROUGH_REPLICATE_COUNT if thorough else replicates
    study = prepare_study(study, replicates=replicates, seed=seed, time_limit=time_limit)
    settings = study.settings
    if settings.replicates < _MIN_REPLICATE_COUNT:
        raise InputError(
            f"`replicates` must be at least {_MIN_REPLICATE_COUNT}; got {settings.replicates}."
        )

    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        prepare_verdict_directory(output_directory)

    if is_built_in(estimators[name]):
        clauses = list(contract.evaluate_clauses(estimators[name], selected_suite))
    else:
        clauses = contract.check_contract_in_worker(
            estimators[name], selected_suite, settings.time_limit
        )
    header = (
        name,
        None if reference_name == name else reference_name,
        settings.seed,
        settings.replicates,
    )
    if any(not clause.passed and clause.check in contract.BLOCKING_CLAUSES for clause in clauses):
        verdict = Verdict(*header, clauses, suite=selected_suite)
        if output_directory:
            save_verdict(verdict, output_directory)
        return verdict

    is_saved = out is not None
    with nullcontext(out) if is_saved else TemporaryDirectory(prefix="simstudy-") as directory:
        study_run = run(
            study,
            directory,
            jobs=jobs,
            scheduler=scheduler,
            summary=is_saved,
            report=False,
            progress=progress,
        )
        estimates = _complete_estimates(study_run.estimates, selected_suite)
    results = read_results(estimates, by="scenario", reference=reference_name, only=_MEASURES)
    summary = results.summary.rename(columns={"scenario": "case"})
    failures = results.failures.rename(columns={"scenario": "case"}).query("estimator == @name")
    estimator_summary = summary[summary["estimator"] == name]
    _check_truths_exist(estimator_summary, selected_suite)
    verdict = Verdict(
        *header,
        clauses,
        evaluate_gates(estimator_summary, selected_suite),
        ranking.build_leaderboard(summary, selected_suite),
        ranking.build_differences(estimator_summary, selected_suite),
        failures[["case", "parameter", "reason", "failed", "replicate"]],
        selected_suite,
        BiasScales.from_summary(estimator_summary),
    )
    if output_directory:
        save_verdict(verdict, output_directory, study_run.results)
    return verdict


def _select_reference(estimators: dict[str, Estimator], name: str, reference: object) -> str:
    """Return the reference's name, which is `name` only if there is no other estimator."""
    if reference is None:
        return next((other for other in estimators if other != name), name)
    reference_name = _add_estimator(estimators, reference)
    if reference_name == name:
        raise InputError(f"reference: {name} cannot be its own reference. Choose another.")
    return reference_name


def _build_study(
    suite: Suite, estimators: Mapping[str, Estimator], name: str, gates_only: bool
) -> Study:
    changes = {
        "title": f"Check of {name} on the suite {suite.title}",
        "question": f"Is {name} valid, and does it outperform the comparators?",
        "precision": None,  # the gates need a replicate count that is fixed in advance
    }
    return replace(
        suite.study,
        name="check",
        scenarios=[
            x for x in suite.study.scenarios if x.name in suite.tolerances or not gates_only
        ],
        estimators=estimators,
        settings=suite.study.settings.model_copy(update=changes),
        source={},
    )


def _add_estimator(
    estimators: dict[str, Estimator], spec: object, options: Mapping[str, Any] | None = None
) -> str:
    """Add `spec` under a unique name, unless an equal estimator is present. Return the name."""
    if isinstance(spec, str) and spec in estimators and not options:
        return spec
    estimator = load_estimator(spec, options)
    for name, existing in estimators.items():
        if estimator == existing:
            return name
    name = getattr(estimator, "name", spec if isinstance(spec, str) else type(estimator).__name__)
    if isinstance(spec, str) and ":" not in spec and spec.endswith(".py"):
        name = Path(spec).stem
    while name in estimators:
        name = f"my {name}"
    estimators[name] = estimator
    return str(name)


def _check_truths_exist(summary: pd.DataFrame, suite: Suite) -> None:
    measures = set(summary.loc[summary["parameter"].isin(suite.parameters), "measure"])
    if "power" in measures and "truth" not in measures:
        raise InputError(
            f"suite: no scenario has a truth for the estimator's {format_list(suite.parameters)}, "
            "so it cannot be judged. List other `parameters` in the study."
        )


def _complete_estimates(estimates: pd.DataFrame, suite: Suite) -> pd.DataFrame:
    """Set the suite's truths, and derive a missing SE from the width of its interval.

    The suite defines its parameters, whichever other parameters an estimator reports.
    """
    truth = estimates["truth"].copy()
    for (case, name), value in suite.truths.items():
        truth[(estimates["scenario"] == case) & (estimates["parameter"] == name)] = value
    implied_se = (estimates["upper"] - estimates["lower"]) / (2 * Z_95)
    return estimates.assign(truth=truth, se=estimates["se"].fillna(implied_se))
