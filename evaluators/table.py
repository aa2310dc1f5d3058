"""A run as the terminal shows it."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import click

from evaluators.audit.verdict import warnings
from evaluators.results import Result, Run
from evaluators.search_notes import search_lines
from stream.runtime.terminal import print_table, printable


def settings_line(data: dict[str, Any], rules: dict[str, Any]) -> str:
    """From the `data` and `protocol` of `summary.json`."""
    rows = f"{rules['rows']:,} rows"
    if rules["partial"]:
        rows = f"PARTIAL, the first {rules['rows']:,} of {data['rows']['train']:,} rows"
    facts = [
        rows,
        data["synthetic"] and "synthetic",
        rules["name"]
        and f"protocol {rules['name']}" + " with departures" * bool(rules["departures"]),
        rules["metric"],
        rules["scale"] == "online" and "scaled online",
        rules["restore_norms"] and "norms restored",
        rules["warm_start"] and "warm start",
        rules["unscored"] and f"first {rules['unscored']:,} unscored",
        rules["score"] == "other-group" and "scored only on another group than was just learned",
    ]
    return f"{data['store'] or 'Arrays'}: {', '.join(filter(None, facts))}."


def _cells(run: Run, results: list[Result], spread: dict[str, Any] | None) -> dict[str, str]:
    """One line: a result, or the mean over the seeds of several."""
    one, notes = results[0], []
    cells = {"head": one.head, "delay": str(one.delay)}
    cells["batch"] = str(one.batch) + "*" * run.protocol["mixed_batches"]
    if one.error:
        return cells | {"a_T": "failed"}
    scores = {"a_T": f"{one.a_T:.4f}"} | {f"IR_{k}": f"{v:.4f}" for k, v in one.IR.items()}
    if spread:
        pairs = zip(scores, [spread["a_T"], *spread["IR"].values()], strict=True)
        scores = {name: f"{s['mean']:.4f} ± {s['deviation']:.4f}" for name, s in pairs}
        notes.append(f"{len(results)} seeds")
    else:
        assert one.intervals
        cells["correct"] = f"{one.correct:,}"
        cells["95% interval"] = "{:.4f} to {:.4f}".format(*one.intervals["a_T"])
    if one.tuned:
        chosen = ",".join(f"{key}={value}" for key, value in one.tuned["chosen"].items())
        notes.append(f"{chosen} tuned on pretrain")
    if all(result.reused for result in results):
        notes.append("reused")
    if one.kind == "imported":
        return cells | scores | {"scored": f"{one.scored:,}", "notes": "imported"}
    cells |= scores | {"scored": f"{one.scored:,}", "notes": "; ".join(notes)}
    cells["updates"] = "" if one.updates is None else f"{one.updates:,}"
    return cells | {"seconds": f"{fmean(result.seconds for result in results):.2f}"}


def _lines(run: Run) -> Iterator[dict[str, str]]:
    spreads, at = {spread["results"][0]: spread for spread in run.over_seeds}, 0
    while at < len(run.results):
        count = len(spreads[at]["results"]) if at in spreads else 1
        yield _cells(run, run.results[at : at + count], spreads.get(at))
        at += count


def show(run: Run) -> None:
    caption = [settings_line(run.data, run.protocol), *search_lines(run.search)]
    click.echo(printable("\n".join(caption)) + "\n")
    lines = list(_lines(run))
    names = [
        "head",
        "delay",
        "batch",
        "a_T",
        "95% interval",
        *(f"IR_{key}" for key in run.IR_spans),
    ]
    names += ["correct", "scored", "updates", "seconds", "notes"]
    names = [name for name in names if any(line.get(name) for line in lines)]
    left = [column for column, name in enumerate(names) if name in ("head", "notes")]
    print_table(names, [[line.get(name, "") for name in names] for line in lines], left)
    footnotes = []
    if run.protocol["mixed_batches"]:
        footnotes.append("* Mixed batches: batch size alone can move a_T by tens of points.")
    if run.IR_spans:
        spans = (f"IR_{key}: {span['test_rows']:,}" for key, span in run.IR_spans.items())
        footnotes.append(f"Test rows in {'; '.join(spans)}.")
    if footnotes := footnotes + warnings(run.audit):
        click.echo("\n" + "\n".join(footnotes))
