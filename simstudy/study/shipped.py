"""The studies that come with the package."""

from pathlib import Path

from simstudy.core.errors import InputError, suggest_choice

_PACKAGE = Path(__file__).parents[1]


def list_shipped_studies() -> dict[str, Path]:
    """Return the files by name, from inside an installed package or beside it in a checkout."""
    installed = _PACKAGE / "scenarios"
    directory = installed if installed.is_dir() else _PACKAGE.parent / "scenarios"
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def find_study(name: str | Path) -> Path:
    """Return the user's file called `name`, or else the shipped study's."""
    path, shipped = Path(name).expanduser(), list_shipped_studies()
    if path.is_file():
        return path
    if str(name).lower() in shipped:
        return shipped[str(name).lower()]
    if (toml_path := Path(f"{path}.toml")).is_file():
        return toml_path
    siblings = [str(file) for file in sorted(path.parent.glob("*.toml"))]
    hint = suggest_choice(str(name), [*shipped, *siblings])
    raise InputError(f"'{name}' is neither a study file nor a shipped study. {hint}")
