"""`simstudy preview`."""

from pathlib import Path

from simstudy.cli.flags import Flag, SetFlag, apply_settings
from simstudy.core.errors import InputError
lazy from simstudy.cli.terminal import print_lines
lazy from simstudy.io.files import check_overwrite, write_atomically
lazy from simstudy.rendering.style import FIGURE_FORMATS, save_figure
lazy from simstudy.study.preview import draw_preview
lazy from simstudy.study.simulate import resolve_scenario


def execute_command(
    study: str = "cf",
    /,
    *,
    out: Path = Path("preview.png"),
    scenario: str | None = None,
    seed: int | None = None,
    settings: SetFlag = None,
    overwrite: Flag = False,
) -> None:
    """Describe a scenario, and plot its trajectories, event curves and missingness.

    Parameters
    ----------
    study
        A study file, a shipped study such as cf-quick, or a generator: cf or lhs.
    out
        The figure's file: .png, .pdf or .svg.
    scenario
        Its number from 1, or parts of its name such as sigma=12. By default, the first.
    seed
        Overrides the study's seed.
    settings
        Any key of the scenario, such as dropout.share=0.2. Can be repeated.
    overwrite
        Replace the file if it exists.
    """
    if out.suffix.lower().removeprefix(".") not in FIGURE_FORMATS:
        raise InputError(f"--out must end in .png, .pdf or .svg, which '{out}' does not.")
    check_overwrite(out, overwrite=overwrite)
    selected, seed = resolve_scenario(study, scenario, seed, apply_settings({}, settings))
    print_lines(*selected.generator.describe())
    figure = draw_preview(selected, seed)
    with write_atomically(out) as temporary:
        save_figure(figure, temporary)
    print_lines(figure.get_suptitle(), f"Wrote {out}.")
