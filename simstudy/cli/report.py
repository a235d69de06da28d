"""`simstudy report`."""

from pathlib import Path

from simstudy.cli.flags import Flag, split_comma_separated
from simstudy.cli.summarize import ScoringFlags
lazy from simstudy.core.errors import InputError
lazy from simstudy.io.files import check_overwrite
lazy from simstudy.report.page import export_report, find_cited_summary, write_report


def execute_command(
    run: Path,
    /,
    *,
    out: Path | None = None,
    export: Path | None = None,
    formats: str | None = None,
    scoring: ScoringFlags | None = None,
    overwrite: Flag = False,
) -> None:
    """Rebuild a run's report, and export its tables and figures.

    Parameters
    ----------
    run
        A run's directory, finished or not, or a table of estimates.
    out
        The page to write. By default, report.html in the run's directory.
    export
        Write each table and figure to this directory, in place of the page unless --out is given.
    formats
        What to export, such as tex,pdf. By default csv, md, tex, docx, pdf, svg and png.
    overwrite
        Replace existing files.
    """
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html, which '{out}' does not.")
    if formats and not export:
        raise InputError("--formats needs a directory to write to. Add --export DIRECTORY.")
    check_overwrite(out, overwrite=overwrite)
    results = (scoring or ScoringFlags()).score_estimates(run)
    if export:
        suffixes = split_comma_separated(formats or "")
        paths = export_report(results, export, suffixes, overwrite=overwrite)
        print(f"Wrote {len(paths)} files in {export}")
    if out or not export:
        page_path = write_report(results, out)
        summary_path = find_cited_summary(results, page_path)
        print(f"Wrote {page_path}" + f", and {summary_path} to match" * bool(summary_path))
