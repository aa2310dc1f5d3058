"""What a report says of a run's neighbour search."""

from typing import Any

from evaluators.captions import search_lines
from evaluators.report.figures import REFERENCE, Line, Plot, Style
from evaluators.report.page import Part
from evaluators.tables import Cell, Estimate, without_empty_columns


def _change(found: dict[str, Any] | None) -> Estimate | None:
    return Estimate(found["change"], found["interval"]) if found else None


def search_parts(search: dict[str, Any], run: str, suffix: str) -> list[Part]:
    lines = search_lines(search, effects=False)
    parts: list[Part] = [f"{run}: {' '.join(lines)}"] if lines else []
    if not (audit := search.get("audit")):
        return parts
    if spans := audit["over_time"]:
        middles = [(span["first"] + span["last"]) // 2 for span in spans]
        drawn = [
            Line("audited", middles, [span["recall"] for span in spans], Style("#332288")),
            Line("asked for", [0, spans[-1]["last"]], [audit["wanted"]] * 2, REFERENCE),
        ]
        caption = f"Recall over the stream, in {run}"
        parts.append(
            Plot(f"recall{suffix}", "row", f"recall@{search['k']}", drawn, caption=caption)
        )
    rows: list[list[Cell]] = [
        [h["head"], h["delay"], h["batch"], h["seed"], _change(h), _change(h.get("test"))]
        for h in audit["heads"]
    ]
    header = ["head", "delay", "batch", "seed", "change in a_T", "change in IR_all"]
    note = "A change is the accuracy on the sampled rows, minus that with exact search."
    return [*parts, without_empty_columns(f"search{suffix}", header, rows), note]
