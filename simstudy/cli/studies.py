"""`simstudy studies`."""

from pathlib import Path
lazy import shutil
lazy import textwrap
lazy import tomllib

from simstudy.cli.flags import Flag
lazy from simstudy.core.errors import InputError, suggest_choice
lazy from simstudy.core.shell import format_command
lazy from simstudy.io.files import check_overwrite, write_atomically
lazy from simstudy.study.shipped import list_shipped_studies


def execute_command(
    name: str | None = None, /, *, out: Path | None = None, overwrite: Flag = False
) -> None:
    """List the shipped studies, or copy one for editing.

    Parameters
    ----------
    name
        The study to copy.
    out
        The copy's file or directory. By default, NAME.toml in the working directory.
    overwrite
        Replace a file that exists.
    """
    shipped = list_shipped_studies()
    if name is None:
        _print_studies(shipped)
        return
    if (source := shipped.get(name.lower().removesuffix(".toml"))) is None:
        raise InputError(f"There is no shipped study '{name}'. {suggest_choice(name, shipped)}")
    destination = out if out and out.suffix and not out.is_dir() else Path(out or "", source.name)
    check_overwrite(destination, overwrite=overwrite)
    with write_atomically(destination) as temporary:
        temporary.write_bytes(source.read_bytes())
    command = format_command(["simstudy", "run", destination])
    print(f"Wrote {destination}. Edit it, and then: {command}")


def _print_studies(shipped: dict[str, Path]) -> None:
    indent, width = max(map(len, shipped)) + 2, min(shutil.get_terminal_size().columns, 120)
    for name, path in shipped.items():
        study = tomllib.loads(path.read_text(encoding="utf-8"))
        text = " ".join((study.get("question") or study.get("title", "")).split())
        label, margin = name.ljust(indent), " " * indent
        print(textwrap.fill(text, width, initial_indent=label, subsequent_indent=margin))
    print("\nRun one with `simstudy run NAME`, or copy it with `simstudy studies NAME`.")
