"""`simstudy simulate`."""

from collections.abc import Iterator
from pathlib import Path

from simstudy.cli.flags import Flag, SetFlag, apply_settings
from simstudy.core.errors import InputError
from simstudy.core.model import Model
lazy from simstudy.core.shell import format_command
lazy from simstudy.io.files import check_overwrite
lazy from simstudy.io.tables import write_csv
lazy from simstudy.study.simulate import resolve_scenario
lazy from simstudy.study.study import draw_replicate

_OPTIONAL_TABLES = {
    "time_varying": "time-varying covariates",
    "recurrent_events": "recurrent events",
}


def execute_command(
    study: str = "cf",
    /,
    *,
    out: Path = Path("cohort"),
    scenario: str | None = None,
    replicate: int = 1,
    seed: int | None = None,
    patients: int | None = None,
    settings: SetFlag = None,
    overwrite: Flag = False,
) -> None:
    """Write one simulated cohort as visits.csv and patients.csv.

    Any time-varying covariates go to time_varying.csv, and any recurrent events to
    recurrent_events.csv. A command that fits the cohort is printed.

    Parameters
    ----------
    study
        A study file, a shipped study such as cf-quick, or a generator: cf or lhs.
    out
        The directory for the files.
    scenario
        Its number from 1, or parts of its name such as sigma=12. By default, the first.
    replicate
        The cohort is the one that this replicate of a run gets.
    seed
        Overrides the study's seed.
    patients
        Overrides the scenario's number of patients.
    settings
        Any key of the scenario, such as assoc.value=0. Can be repeated.
    overwrite
        Replace the files if they exist.
    """
    if out.is_file() or out.suffix.lower() == ".csv":
        raise InputError(
            f"--out is the directory for visits.csv and patients.csv, not a file: {out}"
        )
    files = out / "visits.csv", out / "patients.csv"
    optional_files = {table: out / f"{table}.csv" for table in _OPTIONAL_TABLES}
    check_overwrite(*files, *optional_files.values(), overwrite=overwrite)
    overrides = apply_settings({} if patients is None else {"patients": patients}, settings)
    selected, seed = resolve_scenario(study, scenario, seed, overrides)
    cohort = draw_replicate(selected, seed, replicate)
    write_csv(cohort.visits, files[0])
    write_csv(cohort.patients, files[1])
    print(
        f"Wrote {len(cohort):,} patients with {len(cohort.visit_time):,} visits and "
        f"{(cohort.status > 0).sum():,} events to {files[0]} and {files[1]}."
    )
    command: list[object] = ["simstudy", "fit", *files]
    for table, path in optional_files.items():
        if (frame := getattr(cohort, table)) is None:
            path.unlink(missing_ok=True)  # it belongs to the cohort that was overwritten
            continue
        write_csv(frame, path)
        print(f"Wrote their {_OPTIONAL_TABLES[table]} to {path}.")
        command += [f"--{table.replace('_', '-')}", path]
    if cohort.model:
        print("To fit them:", format_command([*command, *_list_model_flags(cohort.model)]))


def _list_model_flags(model: Model) -> Iterator[str]:
    """Yield the flags of `simstudy fit` that give `model`, without those at their defaults."""
    markers = model.markers
    for marker in markers.values():
        yield from ("--marker", marker.formula)
    if model.hazard:
        yield from ("--hazard", model.hazard)
    for name, marker in markers.items():
        prefix = f"{name}=" if len(markers) > 1 else ""
        if marker.random != "time":
            yield from ("--random", prefix + marker.random)
        if marker.has_family:
            yield from ("--family", prefix + marker.family)
        if marker.has_centre:
            yield from ("--centre", f"{prefix}{marker.centre}".removesuffix(".0"))
