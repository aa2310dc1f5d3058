"""A table as CSV, Markdown, LaTeX and HTML. A `str` in it stays text in all four."""

import csv
import html
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

from stream.runtime.formats import as_text_cell
from stream.runtime.terminal import printable


@dataclass(frozen=True)
class Estimate:
    """A number with its interval, or a mean with its deviation over seeds."""

    value: float
    interval: Sequence[float] | None = None
    deviation: float | None = None
    best: bool = False  # It is set in bold, where a format can do that.


Cell = str | int | float | Estimate | None
Heading = str | tuple[str, str]  # A pair is (group of columns, column).

_LATEX = {c: f"\\{c}" for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # After \\, LaTeX would take this and the star for its arguments.
    "*": "{*}",
}
_SYMBOLS = {"a_T": "$a_T$", "a_t": "$a_t$"}
_SYMBOLS |= {name: name.replace("_", " ") for name in ("class_forgetting", "backward_transfer")}


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def as_html(text: str) -> str:
    return html.escape(one_line(text))


def _as_html_cell(text: str) -> str:
    """A head's name may break between its options."""
    return re.sub(r",(?=\S)", ",<wbr>", as_html(text))


def _as_markdown(text: str) -> str:
    # An underscore between letters or digits marks nothing, and a_T is easier to read bare.
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return html.escape(text, quote=False)


def _as_latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in one_line(text)))


def _latex_heading(name: str) -> str:
    if top := re.fullmatch(r"(top-[0-9]+) (.*)", name):
        return f"{top[1]} {_latex_heading(top[2])}"
    if name.startswith(("IR_", "A_")):
        symbol, _, index = name.partition("_")
        return f"{symbol}\\textsubscript{{{_as_latex(index)}}}"
    return _SYMBOLS.get(name) or _as_latex(name)


@dataclass(frozen=True)
class Table:
    """`name` is the stem of its files. CSV holds every digit; the others show `digits` decimals."""

    name: str
    header: Sequence[Heading]
    rows: Sequence[Sequence[Cell]]
    digits: int = 4

    def _column(self, at: int) -> list[Cell]:
        return [row[at] for row in self.rows]

    @property
    def _names(self) -> list[str]:
        return [h if isinstance(h, str) else " ".join(h) for h in self.header]

    @cached_property
    def _left(self) -> list[bool]:
        columns = map(self._column, range(len(self.header)))
        return [all(isinstance(cell, str | None) for cell in column) for column in columns]

    @property
    def _levels(self) -> tuple[list[tuple[str, int]], list[str]]:
        """The groups with their widths, if any column is in one, and the columns' own names."""
        pairs = [("", h) if isinstance(h, str) else h for h in self.header]
        groups = [(group, len(list(own))) for group, own in groupby(g for g, _ in pairs)]
        return groups if any(group for group, _ in groups) else [], [name for _, name in pairs]

    def _shown(
        self,
        text: Callable[[str], str],
        pm: str = "±",
        minus: str = "-",
        aside: str = "{}",
        bold: str = "{}",
    ) -> list[list[str]]:
        def number(value: float) -> str:
            shown = f"{value:,}" if isinstance(value, int) else f"{value:z.{self.digits}f}"
            return shown.replace("-", minus)

        def shown(cell: Cell) -> str:
            if cell is None or isinstance(cell, str):
                return text(cell or "")
            if not isinstance(cell, Estimate):
                return number(cell)
            parts = [(bold if cell.best else "{}").format(number(cell.value))]
            if cell.deviation is not None:
                parts.append(aside.format(f"{pm} {number(cell.deviation)}"))
            if cell.interval is not None:
                parts.append(aside.format(f"[{', '.join(map(number, cell.interval))}]"))
            return " ".join(parts)

        return [list(map(shown, row)) for row in self.rows]

    def plain(self) -> tuple[list[str], list[list[str]], list[int]]:
        """The arguments of `print_table`."""
        return self._names, self._shown(one_line), [at for at, x in enumerate(self._left) if x]

    def csv(self) -> str:
        """An interval or a deviation gets columns of its own."""
        columns: list[list[object]] = []
        for at, name in enumerate(self._names):
            cells = self._column(at)
            columns.append([name, *(c.value if isinstance(c, Estimate) else c for c in cells)])
            deviations = [getattr(cell, "deviation", None) for cell in cells]
            intervals = [getattr(cell, "interval", None) or (None, None) for cell in cells]
            more = {"deviation": deviations}
            more |= {"low": [i[0] for i in intervals], "high": [i[1] for i in intervals]}
            columns += [[f"{name} {k}", *v] for k, v in more.items() if set(v) - {None}]
        file = io.StringIO()
        csv.writer(file).writerows(
            [as_text_cell(c) if isinstance(c, str) else c for c in row]
            for row in zip(*columns, strict=True)
        )
        return file.getvalue()

    def markdown(self) -> str:
        rule = [":--" if left else "--:" for left in self._left]
        rows = self._shown(_as_markdown, bold="**{}**")
        lines = [list(map(_as_markdown, self._names)), rule, *rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        """A `tabular`, which needs the package booktabs."""
        groups, names = self._levels
        above = [f"\\multicolumn{{{width}}}{{c}}{{{_as_latex(g)}}}" for g, width in groups]
        headings = list(map(_latex_heading, names))
        ends = accumulate(width for _, width in groups)
        rules = [
            f"\\cmidrule(lr){{{end - width + 1}-{end}}}"
            for (group, width), end in zip(groups, ends, strict=True)
            if group
        ]
        rows = self._shown(_as_latex, r"$\pm$", "$-$", bold=r"\textbf{{{}}}")
        lines = [
            f"\\begin{{tabular}}{{{''.join('l' if left else 'r' for left in self._left)}}}",
            r"\toprule",
            *([" & ".join(above) + r" \\", " ".join(rules)] if above else []),
            " & ".join(headings) + r" \\",
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            kinds = [' class="text"' if left else "" for left in self._left]
            inner = (f"<{tag}{kind}>{c}</{tag}>" for kind, c in zip(kinds, cells, strict=True))
            return f"<tr>{''.join(inner)}</tr>\n"

        groups, names = self._levels
        above = "".join(f'<th class="group" colspan="{n}">{as_html(g)}</th>' for g, n in groups)
        rows = self._shown(
            _as_html_cell,
            minus="\N{MINUS SIGN}",
            aside="<small>{}</small>",
            bold="<strong>{}</strong>",
        )
        return (
            f'<table id="{as_html(self.name)}">\n<thead>{above and f"<tr>{above}</tr>"}'
            f"{line('th', list(map(as_html, names)))}</thead>\n"
            f"<tbody>\n{''.join(line('td', row) for row in rows)}</tbody></table>"
        )


def without_empty_columns(name: str, header: list[str], rows: list[list[Cell]]) -> Table:
    kept = [at for at in range(len(header)) if any(row[at] not in (None, "") for row in rows)]
    return Table(name, [header[at] for at in kept], [[row[at] for at in kept] for row in rows])
