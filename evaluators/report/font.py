"""The font of the figures' files, DejaVu Sans, which comes with matplotlib.

A PDF embeds the part of the font that it uses. Cutting that from the whole font takes as long as
all the drawing, so the ASCII letters are cut out once, and most figures are set in those.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from evaluators.tables import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FAMILY = "DejaVu Sans"


def in_font(text: str) -> str:
    """Characters that the font lacks are spelled out: as empty boxes, they would all look alike."""
    from matplotlib.font_manager import findfont, get_font

    font = get_font(findfont(_FAMILY))
    return "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in one_line(text))


@cache
def _ascii_font() -> bytes:
    """A TrueType file. It keeps the kerning, but not the large tables for other scripts."""
    from fontTools import subset
    from matplotlib.font_manager import findfont

    options = subset.Options(legacy_kern=True, glyph_names=True, notdef_outline=True)
    options.drop_tables += ["GDEF", "GPOS", "GSUB", "MATH", "FFTM"]
    cutter = subset.Subsetter(options)
    cutter.populate(unicodes=range(ord(" "), ord("~") + 1))
    with subset.load_font(str(findfont(_FAMILY)), options) as font:
        cutter.subset(font)
        font.save(file := io.BytesIO())
    return file.getvalue()


@contextmanager
def in_small_font(figure: "Figure") -> Iterator[None]:
    """Save the figure within this block. One with other letters than ASCII keeps the whole font."""
    from matplotlib.text import Text

    texts = figure.findobj(Text)
    with tempfile.TemporaryDirectory() as folder:
        if all(text.get_text().isascii() for text in texts):
            (path := Path(folder, "font.ttf")).write_bytes(_ascii_font())
            for text in texts:
                text.get_fontproperties().set_file(path)
        yield
