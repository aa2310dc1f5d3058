"""A run's records as the HTML table that a notebook shows."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evaluators.captions import top_heading
from stream.runtime.terminal import printable

Record = Mapping[str, Any]
_USUAL = {"batch": 1, "seed": 0}  # A column that holds only this value is left out.
_SETTINGS = "head", "delay", "batch", "capacity", "keep", "order_seed", "seed", "sample"


def _escaped(text: str) -> str:
    """Notebooks typeset what lies between two dollar signs, unless a tag parts them."""
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def _shown(value: object) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:z.4f}"  # A failed head's a_T is NaN.
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)


def _cells(record: Record, scores: Sequence[str]) -> dict[str, object]:
    cells = {name: record[name] for name in (*_SETTINGS, "a_T")}
    low, high = record["a_T_low"], record["a_T_high"]
    cells["95% interval"] = None if low is None else f"{low:.4f} to {high:.4f}"
    cells |= {name: record.get(name) for name in scores}
    for score in ("a_T", "IR_all") if "top_k" in record else ():
        cells[top_heading(record["top_k"], score)] = record[f"top_{score}"]
    cells |= {"seconds": f"{record['seconds']:.2f}", "tuned": record["tuned"]}
    return cells | {"error": record["error"] and record["error"].strip().splitlines()[-1]}


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_escaped(_shown(cell))}</{tag}>' for cell in cells)}</tr>\n"


def records_html(
    caption: str, records: Sequence[Record], scores: Sequence[str], notes: Iterable[str]
) -> str:
    """`scores` are the keys to show beside a_T. Columns that say nothing are left out."""
    rows = [_cells(record, scores) for record in records]
    names = [name for name in rows[0] if {row[name] for row in rows} - {None, _USUAL.get(name)}]
    body = "".join(_row("td", (row[name] for name in names)) for row in rows)
    return (
        f"<p>{_escaped(caption)}</p>\n<table>\n<thead>{_row('th', names)}</thead>\n"
        f"<tbody>\n{body}</tbody></table>\n{''.join(f'<p>{_escaped(note)}</p>' for note in notes)}"
    )
