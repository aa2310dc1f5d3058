"""What a report says of a run's neighbour search."""

from typing import Any

from evaluators.report.figures import REFERENCE, Line, Plot, Style
from evaluators.report.page import Alert, Part
from evaluators.report.tables import Cell, Estimate, without_empty_columns


def _recall(found: dict[str, Any]) -> str:
    low, high = found["interval"]
    return f"{found['recall']:.4f} [{low:.4f}, {high:.4f}] on {found['rows']:,} sampled"


def _change(found: dict[str, Any] | None) -> Estimate | None:
    return Estimate(found["change"], found["interval"]) if found else None


def missed_recall(search: dict[str, Any], run: str) -> list[Alert]:
    if not (audit := search.get("audit")):
        return []
    splits = {"the stream": audit, "the test split": audit["test"]}
    return [
        Alert(
            f"In {run}, the search missed its recall of {audit['wanted']:g} on {name}: it found "
            f"{found['recall']:.4f} of the true neighbours. Raise --recall, or --search exact."
        )
        for name, found in splits.items()
        if found and found["recall"] < audit["wanted"]
    ]


def search_parts(search: dict[str, Any], run: str, suffix: str) -> list[Part]:
    if "k" not in search:
        return []
    how = "read from the cache" if search["cached"] else "computed"
    graph = f"{search['k']}-neighbour graph, {how} in {search['seconds']:,.2f} s"
    if search["mode"] == "exact":
        return [f"{run}: an exact {graph}. Its recall is 1."]
    if not (audit := search.get("audit")):
        return [f"{run}: an approximate {graph}. Its recall was not audited."]
    test = f", and {_recall(audit['test'])} test rows" if audit["test"] else ""
    parts: list[Part] = [
        f"{run}: an approximate {graph}. Against exact search, its recall is {_recall(audit)} "
        f"rows of the stream{test}. The recall asked for was {audit['wanted']:g}."
    ]
    if spans := audit["over_time"]:
        middles = [(span["first"] + span["last"]) // 2 for span in spans]
        lines = [
            Line("audited", middles, [span["recall"] for span in spans], Style("#332288")),
            Line("asked for", [0, spans[-1]["last"]], [audit["wanted"]] * 2, REFERENCE),
        ]
        caption = f"Recall over the stream, in {run}"
        parts.append(
            Plot(f"recall{suffix}", "row", f"recall@{search['k']}", lines, caption=caption)
        )
    rows: list[list[Cell]] = [
        [h["head"], h["delay"], h["batch"], h["seed"], _change(h), _change(h.get("test"))]
        for h in audit["heads"]
    ]
    header = ["head", "delay", "batch", "seed", "change in a_T", "change in IR_all"]
    note = "A change is the accuracy on the sampled rows, minus that with exact search."
    return [*parts, without_empty_columns(f"search{suffix}", header, rows), note]
