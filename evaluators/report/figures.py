"""Plots as PDF, PNG and inline SVG, in colours that colour-blind readers can tell apart."""

import gc
import io
import re
import tempfile
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evaluators.report.options import Limits
from evaluators.tables import one_line

if TYPE_CHECKING:  # matplotlib is slow to import, so it waits until something is drawn.
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, without its yellow, which is faint on white.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2))
_MARKERS = "os^DvPX"  # 6, 5 and 7 share no factor, so 210 styles differ.
_WIDTH, _HEIGHT, _LEGEND_LINE = 4.6, 3.0, 0.17  # Inches.
_DPI = 300
_FAMILY = "DejaVu Sans"  # It comes with matplotlib.
_MARKED_POINTS = 30
# Axis labels, on paper.
_FORMULAS = {"a_t": "$a_t$", "a_T": "$a_T$", "IR_h": "IR$_h$", "IR_all": "IR$_{all}$"}
_SAVING: dict[str, dict[str, Any]] = {
    "svg": {"metadata": dict.fromkeys(("Date", "Creator", "Format", "Type"))},
    "pdf": {"metadata": {"CreationDate": None}},
}
_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,
    "mathtext.default": "regular",  # A second font would double the time of a PDF.
    "svg.fonttype": "none",
    "svg.hashsalt": "replay-stream",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "legend.handlelength": 3,
    "legend.columnspacing": 1,
}


class Style(NamedTuple):
    colour: str
    dashes: tuple[float, ...] = ()
    marker: str = "o"


BASELINE = Style("#000000", (), "x")
REFERENCE = Style("#888888", (2, 2), "")


def styles(names: Iterable[str]) -> dict[str, Style]:
    """A style for each name. Make them once a page, so that a name looks the same in every plot."""
    return {
        name: Style(_COLOURS[i % 6], _DASHES[i // 6 % 5], _MARKERS[i % 7])
        for i, name in enumerate(dict.fromkeys(names))
    }


@dataclass(frozen=True)
class Line:
    """Points (n,), with a band from `low` to `high` if given. A few points get markers."""

    name: str
    x: ArrayLike
    y: ArrayLike
    style: Style
    low: ArrayLike | None = None
    high: ArrayLike | None = None

    @property
    def marker(self) -> str:
        return self.style.marker if np.size(self.x) <= _MARKED_POINTS else ""


@dataclass(frozen=True)
class Plot:
    """`name` is the stem of its files. The scale `symlog` is logarithmic, with a place for 0."""

    name: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    x_scale: Literal["linear", "log", "symlog"] = "linear"
    caption: str = ""
    x_ticks: Sequence[float] = ()  # With none, round numbers are found.
    x_limits: Limits | None = None
    y_limits: Limits | None = None
    note: str = ""  # Unlike the caption, it is printed in the files too.


@dataclass(frozen=True)
class Matrices:
    """A square of shares for each name, with a row and a column for each task."""

    name: str
    panels: Mapping[str, ArrayLike]
    caption: str = ""
    note: str = ""
    x_label: str = "on task"
    y_label: str = "after task"


class Drawn(NamedTuple):
    svg: str  # With no legend, as a page sets its own. Line i is in the class `line-i`.
    pdf: bytes
    png: bytes


def _tick(value: float, _position: object) -> str:
    for least, unit, suffix in ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / unit:zg}{suffix}"
    return f"{value:zg}"


@contextmanager
def _without_collecting() -> Iterator[None]:
    """matplotlib makes so many objects that looking for garbage takes a fifth of its time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _own_settings() -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # A user's matplotlibrc may send text through TeX.
        matplotlib.rcParams.update(_SETTINGS)
        yield


def _in_font(text: str) -> str:
    """Characters that the font lacks are spelled out: as empty boxes, they would all look alike."""
    from matplotlib.font_manager import findfont, get_font

    font = get_font(findfont(_FAMILY))
    return "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in one_line(text))


@cache
def _ascii_font() -> bytes:
    """A TrueType file. It keeps the kerning, but not the large tables for other scripts.

    A PDF embeds the part of the font that it uses. Cutting that from the whole font takes as long
    as all the drawing, so the ASCII letters are cut out once, and most figures are set in those.
    """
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
def _in_small_font(figure: "Figure") -> Iterator[None]:
    """Save the figure within this block. One with other letters than ASCII keeps the whole font."""
    from matplotlib.text import Text

    texts = figure.findobj(Text)
    with tempfile.TemporaryDirectory() as folder:
        if all(text.get_text().isascii() for text in texts):
            (path := Path(folder, "font.ttf")).write_bytes(_ascii_font())
            for text in texts:
                text.get_fontproperties().set_file(path)
        yield


def _draw_line(axes: "Axes", line: Line, group: str) -> Any:
    x, (colour, dashes, _) = np.asarray(line.x), line.style
    if line.low is not None and line.high is not None:
        band = np.asarray(line.low, float), np.asarray(line.high, float)
        if len(x) > 1:
            axes.fill_between(x, *band, color=colour, alpha=0.15, lw=0, gid=group)
        else:
            axes.vlines(x, *band, color=colour, lw=1, gid=group)
    shape = {"linestyle": (0, dashes) if dashes else "-", "marker": line.marker, "markersize": 4}
    return axes.plot(x, line.y, color=colour, lw=1.3, gid=group, **shape)[0]  # type: ignore[arg-type]


def _axes(figure: "Figure", plot: Plot) -> "Axes":
    from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator

    axes = figure.add_axes((0.145, 0.16, 0.82, 0.81))
    xs = np.concatenate([np.asarray(line.x, float) for line in plot.lines] or [np.ones(1)])
    if plot.x_scale == "symlog":
        first_power = 10 ** np.floor(np.log10(xs[xs > 0].min(initial=1)))
        axes.set_xscale("symlog", linthresh=first_power, linscale=0.4)
    else:
        axes.set_xscale(plot.x_scale)
    if plot.x_scale == "linear":
        axes.xaxis.set_major_locator(
            MaxNLocator(6, steps=[1, 2, 5, 10], integer=bool((xs == xs.round()).all()))
        )
    elif plot.x_scale == "log" and xs.max() < 100 * xs.min():
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        if xs.max() < 4 * xs.min():  # Left alone, the axis has too few ticks, or even no width.
            axes.set_xlim(xs.min() / 2, xs.max() * 2)
    if plot.x_ticks:
        axes.xaxis.set_major_locator(FixedLocator(plot.x_ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(_tick)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(_tick)
    axes.set(xlabel=_in_font(plot.x_label), ylabel=_in_font(plot.y_label))
    # Fixed places for the labels save a layout pass for each format.
    axes.xaxis.set_label_coords(0.5, -0.115)
    axes.yaxis.set_label_coords(-0.125, 0.5)
    return axes


def _limit(axes: "Axes", plot: Plot) -> None:
    """Where only x is limited, y follows the points that are left in view."""
    if plot.x_limits:
        low, high = axes.set_xlim(*plot.x_limits)
        points = np.hstack([np.array([line.x, line.y], float) for line in plot.lines])
        y = points[1, (low <= points[0]) & (points[0] <= high) & ~np.isnan(points[1])]
        if len(y) and (margin := 0.1 * np.ptp(y)):
            axes.set_ylim(y.min() - margin, y.max() + margin)
    if plot.y_limits:
        axes.set_ylim(*plot.y_limits)


def _add_legend(figure: "Figure", handles: list[Any], names: list[str], note: str) -> None:
    """Below the axes, on paper added for it."""
    names = [textwrap.fill(_in_font(name), 58) for name in names]
    columns = max(1, min(len(names), 4, 68 // (max(map(len, names)) + 9)))
    lines = -(-sum(name.count("\n") + 1 for name in names) // columns) + bool(note)
    height = _HEIGHT + 0.1 + lines * _LEGEND_LINE
    left, bottom, width, tall = figure.axes[0].get_position().bounds
    share = _HEIGHT / height
    figure.set_size_inches(_WIDTH, height)
    figure.axes[0].set_position((left, 1 - share + bottom * share, width, tall * share))
    legend = figure.legend(handles, ["-"] * len(names), loc="lower center", ncols=columns)
    legend.set_title(note)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # `legend` itself may drop a name that starts with an underscore.


def _inline(svg: str, name: str) -> str:
    """Without its size, its page-wide style, or an id that another plot could have."""
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r' (width|height)="[0-9.]+pt"', "", svg, count=2)
    svg = re.sub(r'<g id="(line-[0-9]+)"', r'<g class="line \1"', svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    stem = re.sub(r"\W", "-", name)

    def renamed(tag: re.Match[str]) -> str:
        return re.sub(r'( id="|href="#|url\(#)', rf"\g<0>{stem}-", tag[0])

    return re.sub(r"\s+", " ", re.sub(r"<[^>]*>", renamed, svg))


def _saved(figure: "Figure", kind: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=kind, **_SAVING[kind])
    return file.getvalue()


def _pixels(figure: "Figure") -> NDArray[np.uint8]:
    """(height, width, 4), at the resolution for print."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure.set_dpi(_DPI)
    canvas: Any = FigureCanvasAgg(figure)  # Its methods have no types.
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


def _png(pixels: NDArray[np.uint8]) -> bytes:
    from matplotlib.image import imsave

    imsave(file := io.BytesIO(), pixels, format="png", dpi=_DPI, pil_kwargs={"compress_level": 3})
    return file.getvalue()


def _draw_lines(figure: "Figure", plot: Plot) -> bytes:
    """Returns the SVG for a page, and then adds what the files for a paper need."""
    axes = _axes(figure, plot)
    handles = [_draw_line(axes, line, f"line-{i}") for i, line in enumerate(plot.lines)]
    _limit(axes, plot)
    svg = _saved(figure, "svg")
    for label in axes.xaxis.label, axes.yaxis.label:
        if formula := _FORMULAS.get(label.get_text()):
            label.set(text=formula, parse_math=True)
    if handles:
        _add_legend(figure, handles, [line.name for line in plot.lines], plot.note)
    return svg


def _draw_matrices(figure: "Figure", plot: Matrices) -> bytes:
    columns = min(len(plot.panels), 3)
    rows = -(-len(plot.panels) // columns)
    figure.set_size_inches(_WIDTH, 0.5 + rows * min(2.8, 4.0 / columns + 0.3))
    figure.set_layout_engine("constrained")
    every = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes, (name, matrix) in zip(every, plot.panels.items(), strict=False):
        count = len(np.asarray(matrix))
        edges = 0.5, count + 0.5, count + 0.5, 0.5
        image = axes.imshow(matrix, "cividis", vmin=0, vmax=1, extent=edges, interpolation="none")
        axes.set_title(textwrap.fill(_in_font(name), 66 // columns), fontsize=7)
        axes.set(xticks=[1, count], yticks=[1, count])
        axes.tick_params(labelsize=7, length=2)
        axes.grid(visible=False)
    for axes in every[len(plot.panels) :]:
        axes.set_axis_off()
    if plot.note:
        figure.suptitle(plot.note, fontsize=8)
    figure.supxlabel(plot.x_label, fontsize=10)
    figure.supylabel(plot.y_label, fontsize=10)
    figure.colorbar(image, ax=list(every), shrink=0.8, aspect=12 * rows + 8)
    svg = _saved(figure, "svg")
    figure.set_layout_engine("none")  # It is laid out now, and need not be again for each format.
    return svg


def _drawn(plot: Plot | Matrices) -> Drawn:
    from matplotlib.figure import Figure

    figure = Figure((_WIDTH, _HEIGHT))
    svg = _draw_lines(figure, plot) if isinstance(plot, Plot) else _draw_matrices(figure, plot)
    with _in_small_font(figure), ThreadPoolExecutor(1) as pool:
        png = pool.submit(_png, _pixels(figure))  # It is compressed while the PDF is drawn.
        pdf = _saved(figure, "pdf")
        return Drawn(_inline(svg.decode(), plot.name), pdf, png.result())


def draw(plot: Plot | Matrices) -> Drawn:
    with _without_collecting(), _own_settings():
        return _drawn(plot)
