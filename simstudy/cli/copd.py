"""`simstudy copd`: the published equations, for one patient or a file of them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter
lazy import pandas as pd

from simstudy.cli.flags import FLAG, Flag, RepeatedFlag, split_comma_separated
from simstudy.core.errors import InputError, format_list
lazy from simstudy.cli.terminal import print_lines, print_table
lazy from simstudy.copd import CopdPrediction, predict_copd
lazy from simstudy.copd.reading import parse_measurements
lazy from simstudy.copd.result import RESEARCH_ONLY, format_intervals, format_probability
lazy from simstudy.io.files import validate_output_paths
lazy from simstudy.io.tables import write_csv
lazy from simstudy.rendering.style import save_figure

_PATIENT_GROUP = Group("The patient, or every patient in the file", sort_key=1)
_INPUTS = Parameter(group=_PATIENT_GROUP)
_PREDICTION = Parameter(group=Group("Prediction", sort_key=2))
_OUTPUT = Parameter(group=Group("Output", sort_key=3))
_MAX_ROWS_SHOWN = 20


@Parameter(name="*", group=_PATIENT_GROUP)
@dataclass(frozen=True, kw_only=True)
class PatientFlags:
    """The inputs of the equations."""

    fev1: float | None = None
    """Post-bronchodilator FEV1 at baseline, in litres."""
    age: float | None = None
    """Years, at baseline."""
    sex: str | None = None
    """male or female."""
    weight: float | None = None
    """Kilograms."""
    height: float | None = None
    """Metres."""
    smoking: str | None = None
    """From baseline on: continuous (or current), intermittent, or sustained (quitter, former)."""
    oconnor: float | None = None
    """The O'Connor slope of a methacholine challenge, such as -12.73."""
    ethnicity: str | None = None
    """For grades: white (the default), black, mexican-american, or other for no grades."""
    ipratropium: Annotated[bool | None, FLAG] = None
    """Ipratropium from baseline on."""
    jump: float | None = None
    """The one-time gain from any other treatment, in litres."""


def execute_command(
    patients: Path | None = None,
    /,
    *,
    inputs: PatientFlags | None = None,
    measured: Annotated[RepeatedFlag, _INPUTS, Parameter(allow_leading_hyphen=True)] = None,
    measurements: Annotated[Path | None, _INPUTS] = None,
    decimal: Annotated[Literal[".", ","] | None, _INPUTS] = None,
    encoding: Annotated[str | None, _INPUTS] = None,
    allow_extreme: Annotated[str, _INPUTS] = "",
    years: Annotated[float, _PREDICTION] = 11,
    compare: Annotated[bool | None, _PREDICTION] = None,
    rapid: Annotated[float, _PREDICTION] = 40,
    chances_of: Annotated[Literal["latent", "measurement"], _PREDICTION] = "latent",
    level: Annotated[float, _PREDICTION] = 0.95,
    json: Annotated[Flag, _OUTPUT] = False,
    out: Annotated[Path | None, _OUTPUT] = None,
    summary: Annotated[Path | None, _OUTPUT] = None,
    plot: Annotated[Path | None, _OUTPUT] = None,
    overwrite: Annotated[Flag, _OUTPUT] = False,
) -> None:
    """Predict FEV1 in smokers with mild to moderate COPD, from Zafari et al. (CMAJ 2016).

    FEV1 alone is enough. Age, sex, weight, height and smoking together select a larger equation,
    and the O'Connor slope the full one. For research only.

    Parameters
    ----------
    patients
        A table with a row for each patient, whose columns are named like the options.
    measured
        Another FEV1 as YEAR:LITRES, such as -1:2.80 for a year before baseline. Can be repeated.
    measurements
        A table of other FEV1 values, with id, time and fev1.
    decimal
        The decimal mark, where a file is ambiguous.
    encoding
        The text encoding of files that are not UTF-8, such as cp1250.
    allow_extreme
        Accept values far outside the study's data in these, with commas: age, weight, time, years.
    years
        The last year to predict.
    compare
        Add continued smoking and sustained quitting. By default, only for a single patient.
    rapid
        The threshold of rapid decline, in mL a year.
    chances_of
        Whether probabilities are for the latent FEV1, as in the paper, or for a measurement.
    level
        The coverage of the intervals.
    json
        Print JSON in place of tables.
    out
        Write every year of every patient to this CSV file.
    summary
        Write each patient's last year, rate of change and notes to this CSV file.
    plot
        Draw one patient's fan chart in this PDF, SVG or PNG file.
    overwrite
        Replace existing files.
    """
    validate_output_paths([patients, measurements], [out, summary, plot], overwrite)
    if measured and measurements:
        raise InputError("Give other FEV1 values by --measured or by --measurements, not both.")
    prediction = predict_copd(
        patients,
        measurements=parse_measurements(" ".join(measured)) if measured else measurements,
        years=years,
        compare=patients is None if compare is None else compare,
        rapid=rapid,
        chances_of=chances_of,
        level=level,
        decimal=decimal,
        encoding=encoding,
        allow_extreme=split_comma_separated(allow_extreme),
        **asdict(inputs or PatientFlags()),
    )
    if plot:
        save_figure(prediction.plot(), plot)
    for table, path in ((prediction.years, out), (prediction.summary, summary)):
        if path:
            write_csv(table, path)
    if json:
        _print_json(prediction, is_file=patients is not None)
    elif patients is None:
        _print_patient(prediction)
    else:
        _print_file(prediction, is_saved=bool(out or summary))


def _print_json(prediction: CopdPrediction, is_file: bool) -> None:
    prefix, suffix = ('{"patients":[', "]}") if is_file else ("", "")
    for index, patient in enumerate(prediction.iterate_json_objects()):
        print(",\n" if index else prefix, patient, sep="", end="")
    print(suffix)


def _print_patient(prediction: CopdPrediction) -> None:
    behaviour, years = prediction.split_by_smoking()[0]
    print_table(prediction.format_years(years), f"{behaviour}: FEV1 in litres", labels=0)
    print()
    print_table(prediction.format_summary(), labels=1)
    print(f"\n{prediction.describe_method()}")
    if prediction.summary["outside_population"].any():
        print("Outside the model's population.")
    print_lines(*(f"- {note}" for note in prediction.list_notes()), RESEARCH_ONLY)


def _print_file(prediction: CopdPrediction, is_saved: bool) -> None:
    rows = prediction.summary
    print_table(
        _format_overview(rows.head(_MAX_ROWS_SHOWN)), f"At year {rows['year'].iloc[0]:g}", labels=3
    )
    lines = [""]
    if len(rows) > _MAX_ROWS_SHOWN:
        remedy = "" if is_saved else " Save all with --out or --summary."
        lines.append(f"These are the first {_MAX_ROWS_SHOWN} of {len(rows):,} rows.{remedy}")
    patients = rows.drop_duplicates("id")
    outside_count = patients["outside_population"].sum()
    lines.append(
        f"Outside the model's population: {outside_count:,} of {len(patients):,} patients."
    )
    lines += [f"- {count:,}: {note}" for note, count in prediction.count_notes().items()]
    if prediction.unused_columns:
        lines.append(f"Columns not used: {format_list(prediction.unused_columns)}.")
    print_lines(*lines, RESEARCH_ONLY)


def _format_overview(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[["id", "smoking", "equation"]].assign(
        FEV1=rows["mean"].map("{:.2f}".format),
        measured=format_intervals(rows["lower"], rows["upper"]),
        **{"mL/year": rows["change_ml"].map("{:z.0f}".format)},
        rapid=rows["rapid_decline"].map(format_probability),
        outside=rows["outside_population"],
    )
