"""A reduced copy of the figures' font, which a PDF embeds ten times faster than the original."""

import atexit
from functools import cache
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

import matplotlib
from fontTools import subset
from matplotlib.figure import Figure
from matplotlib.text import Text

_CHARACTERS = frozenset([*map(chr, range(32, 127)), "\n", "\N{MINUS SIGN}"])


def apply_reduced_font(figure: Figure) -> None:
    """Give the reduced font to each text in the regular style that needs no other character."""
    for text in figure.findobj(Text):
        font = text.get_fontproperties()
        if (
            font.get_weight() == font.get_style() == "normal"
            and set(text.get_text()) <= _CHARACTERS
        ):
            font.set_file(_write_reduced_font())


@cache
def _write_reduced_font() -> Path:
    """Return a temporary file that lasts as long as the process."""
    directory = mkdtemp(prefix="simstudy-font-")
    atexit.register(rmtree, directory, ignore_errors=True)
    # Parsing the layout tables is most of the cost. Kerning is also in the table `kern`.
    options = subset.Options(legacy_kern=True, notdef_outline=True, name_IDs=["*"])
    options.drop_tables += ["GSUB", "GPOS", "GDEF", "MATH", "FFTM"]
    original_path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    path = Path(directory, original_path.name)
    with subset.load_font(original_path, options) as font:
        subsetter = subset.Subsetter(options)
        subsetter.populate(text="".join(_CHARACTERS))
        subsetter.subset(font)
        font.save(path)
    return path
