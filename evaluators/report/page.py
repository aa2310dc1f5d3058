"""One page that needs no script and no other file, with its plots and tables saved beside it."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from evaluators.out_folder import GENERATOR, PAGE, write_files
from evaluators.report.figures import Line, Matrices, Plot, draw
from evaluators.tables import Table, as_html
from stream.runtime.terminal import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MARKERS = {
    "o": "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
    "s": "M-3-3H3V3H-3z",
    "^": "M0-4 4 3H-4z",
    "D": "M0-4 4 0 0 4-4 0z",
    "v": "M0 4 4-3H-4z",
    "P": "M-1-4H1V-1H4V1H1V4H-1V1H-4V-1H-1z",
    "X": "M-4-2-2-4 4 2 2 4zM2-4 4-2-2 4-4 2z",
    "x": "M-3-3 3 3M-3 3 3-3",
    "": "",
}


@dataclass(frozen=True)
class Alert:
    text: str


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Folded:
    """A long table, shown on a click."""

    title: str
    table: Table


Part = str | Alert | Code | Table | Folded | Plot | Matrices  # A `str` is a paragraph.


@dataclass(frozen=True)
class Section:
    """One with no parts is left out, and one with no title gets no heading."""

    title: str
    parts: Sequence[Part]


def _key(at: int, line: Line) -> str:
    colour, dashes, _ = line.style
    pattern = " ".join(f"{2 * length:g}" for length in dashes) or "none"
    return (
        f'<li class="key-{at}" tabindex="0"><svg viewBox="-17 -5 34 10" stroke="{colour}">'
        f'<path d="M-17 0H17" stroke-width="2" stroke-dasharray="{pattern}"/>'
        f'<path d="{_MARKERS[line.marker]}" fill="{colour}"/></svg>{as_html(line.name)}</li>'
    )


def _part(part: Part, made: dict[str, bytes]) -> str:
    """Its HTML. Its files are added to `made`."""
    if isinstance(part, Plot | Matrices):
        drawn = draw(part)
        made |= {f"figures/{part.name}.pdf": drawn.pdf, f"figures/{part.name}.png": drawn.png}
        lines = part.lines if isinstance(part, Plot) else []
        keys = "".join(_key(*numbered) for numbered in enumerate(lines))
        text = f"{part.caption.rstrip('.')}. {part.note}." if part.note else part.caption
        caption = text and f"<figcaption>{as_html(text)}</figcaption>"
        return (
            f'<figure id="plot-{as_html(part.name)}">{caption}{drawn.svg}<ul>{keys}</ul></figure>'
        )
    if isinstance(part, Table):
        for kind, text in {"csv": part.csv(), "md": part.markdown(), "tex": part.latex()}.items():
            made[f"tables/{part.name}.{kind}"] = text.encode(errors="backslashreplace")
        return f'<div class="table">{part.html()}</div>'
    if isinstance(part, Folded):
        return (
            f"<details><summary>{as_html(part.title)}</summary>{_part(part.table, made)}</details>"
        )
    if isinstance(part, Alert):
        return f'<p class="alert" role="alert">{as_html(part.text)}</p>'
    if isinstance(part, Code):
        return f"<pre>{html.escape(printable(part.text))}</pre>"
    return f"<p>{as_html(part)}</p>"


def _style(sections: Sequence[Section]) -> str:
    """Pointing at a name in a legend fades the other lines."""
    plots = [part for section in sections for part in section.parts if isinstance(part, Plot)]
    fading = (
        f"figure:has(.key-{at}:is(:hover,:focus)) .line:not(.line-{at}){{opacity:.1}}\n"
        for at in range(max((len(plot.lines) for plot in plots), default=0))
    )
    return files(__package__).joinpath("page.css").read_text() + "".join(fading)


def report_files(title: str, sections: Sequence[Section]) -> dict[str, bytes]:
    """By relative path: `figures/NAME.{pdf,png}`, `tables/NAME.{csv,md,tex}`, and last the page."""
    made: dict[str, bytes] = {}
    lines = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        GENERATOR,
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f'<title>{as_html(title)}</title><link rel="icon" href="data:,">',
        f"<style>{_style(sections)}</style></head>",
        f"<body><h1>{as_html(title)}</h1>",
    ]
    for section in filter(lambda section: section.parts, sections):
        lines.append("<section>" + (section.title and f"<h2>{as_html(section.title)}</h2>"))
        lines += [*(_part(part, made) for part in section.parts), "</section>"]
    return made | {PAGE: "\n".join([*lines, "</body></html>\n"]).encode()}


def write_report(
    folder: Path, title: str, sections: Sequence[Section], more: dict[str, bytes] | None = None
) -> Path:
    """Write `more` and all of `report_files` under `folder`, and return the page's path.

    The caller has checked that any files named as in `more` are its own.
    """
    write_files(folder, (more or {}) | report_files(title, sections), checked=more or ())
    return folder / PAGE
