"""A run as the terminal shows it."""

from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

import click

from evaluators.audit.verdict import class_order_warning, warnings
from evaluators.captions import (
    differing_options,
    seeds_and_orders,
    settings_line,
    top_heading,
    tuning_note,
)
from evaluators.results import MEASURES, Result, Run
from stream.runtime.terminal import print_table, printable


def _within(value: float, interval: list[float], sign: str = "") -> str:
    return f"{value:{sign}.4f} ({interval[0]:{sign}.4f} to {interval[1]:{sign}.4f})"


def _audit_lines(audit: dict[str, Any], k: int) -> list[str]:
    recall = f"Recall@{k} is {_within(audit['recall'], audit['interval'])}"
    recall += f" on {audit['rows']:,} sampled rows"
    if test := audit["test"]:
        recall += f", and {test['recall']:.4f} on {test['rows']:,} test rows"
    return [f"{recall}; {audit['wanted']:g} was asked for."] + [
        f"Accuracy of {head['head']} at delay {head['delay']}, minus that with exact search: "
        f"{_within(head['change'], head['interval'], '+')}."
        for head in audit["heads"]
    ]


def _search_lines(search: dict[str, Any]) -> list[str]:
    """From the `search` of `summary.json`. There are none where no head needed a graph."""
    if "k" not in search:
        return []
    kind = "Exact" if search["mode"] == "exact" else "Approximate"
    how = "read from the cache" if search["cached"] else f"computed ({search['kernel']})"
    lines = [f"{kind} {search['k']}-neighbour graph {how} in {search['seconds']:.2f} s."]
    return lines + (_audit_lines(search["audit"], search["k"]) if search.get("audit") else [])


def _scores(result: Result, spread: dict[str, Any] | None) -> dict[str, str]:
    """By column: a result's scores, or their mean and deviation if it is one of several."""
    if spread is None:
        values = {"a_T": result.a_T} | {f"IR_{key}": value for key, value in result.IR.items()}
        values |= {name: result.retention[name] for name in MEASURES} if result.retention else {}
        return {name: f"{value:z.4f}" for name, value in values.items() if value is not None}
    spreads = {"a_T": spread["a_T"]} | {f"IR_{key}": one for key, one in spread["IR"].items()}
    spreads |= spread.get("retention", {})
    return {name: f"{s['mean']:z.4f} ± {s['deviation']:.4f}" for name, s in spreads.items() if s}


def _top_scores(results: list[Result]) -> dict[str, str]:
    """By column, as `_scores`. A head with no scores has none."""
    tops, cells = [result.top for result in results if result.top], {}
    for score in ("a_T", "IR_all") if len(tops) == len(results) else ():
        if values := [top[score] for top in tops if top.get(score) is not None]:
            spread = f" ± {stdev(values):.4f}" if len(values) > 1 else ""
            cells[top_heading(tops[0]["k"], score)] = f"{fmean(values):.4f}{spread}"
    return cells


def _notes(results: list[Result]) -> str:
    one = results[0]
    notes = seeds_and_orders([(result.seed, result.order_seed) for result in results])
    if one.tuned:
        notes.append(tuning_note(one.tuned))
    if all(result.reused for result in results):
        notes.append("reused")
    return "; ".join([*notes, "imported"] if one.kind == "imported" else notes)


def _cells(run: Run, results: list[Result], spread: dict[str, Any] | None) -> dict[str, str]:
    """One line: a result, or the mean over the orders and seeds of several."""
    one = results[0]
    cells = {"head": one.head, "delay": str(one.delay)}
    cells["batch"] = f"{one.batch}*" if run.protocol["mixed_batches"] else str(one.batch)
    cells["capacity"] = f"{one.capacity:,} {one.keep}" if one.capacity else ""
    cells["sample"] = f"{run.protocol['sample']:,}" if "sample" in run.protocol else ""
    if one.intervals is None:
        return cells | {"a_T": "failed"}
    if spread is None:
        cells["correct"] = f"{one.correct:,}"
        cells["95% interval"] = "{:.4f} to {:.4f}".format(*one.intervals["a_T"])
    cells |= _scores(one, spread) | {"scored": f"{one.scored:,}", "notes": _notes(results)}
    cells |= _top_scores(results)
    cells["updates"] = "" if one.updates is None else f"{one.updates:,}"
    if one.kind != "imported":
        cells["seconds"] = f"{fmean(result.seconds for result in results):.2f}"
    return cells


def _lines(run: Run) -> Iterator[tuple[list[Result], dict[str, str]]]:
    spreads, at = {spread["results"][0]: spread for spread in run.over_seeds}, 0
    while at < len(run.results):
        results = run.results[at : at + (len(spreads[at]["results"]) if at in spreads else 1)]
        yield results, _cells(run, results, spreads.get(at))
        at += len(results)


def _tell_apart(lines: list[tuple[list[Result], dict[str, str]]]) -> None:
    """Heads under one name, as shell braces after NAME= give them, get their own options added."""
    namesakes: dict[tuple[str, ...], list[tuple[Result, dict[str, str]]]] = {}
    for (one, *_), cells in lines:
        key = cells["head"], cells["delay"], cells["capacity"]
        namesakes.setdefault(key, []).append((one, cells))
    for own in namesakes.values():
        differing = differing_options([one.options for one, _ in own])
        for (_, cells), options in zip(own, differing, strict=True):
            cells["head"] += f" ({options})" if options else ""


def _print_columns(lines: list[dict[str, str]], wanted: list[str]) -> None:
    names = [name for name in wanted if any(line.get(name) for line in lines)]
    left = [column for column, name in enumerate(names) if name in ("head", "notes")]
    print_table(names, [[line.get(name, "") for name in names] for line in lines], left)


def _footnotes(run: Run) -> Iterator[str]:
    if run.protocol["mixed_batches"]:
        yield "* Mixed batches: batch size alone can move a_T by tens of points."
    if run.IR_spans:
        spans = (f"IR_{key}: {span['test_rows']:,}" for key, span in run.IR_spans.items())
        yield f"Test rows in {'; '.join(spans)}."
    if run.data["class_ordered"]:
        yield class_order_warning(tested=bool(run.IR_spans))
    yield from warnings(run.audit, class_ordered=run.data["class_ordered"])


def show(run: Run) -> None:
    """The lines come in the order given, or by retention where a_T would mislead."""
    caption = [settings_line(run.data, run.protocol), *_search_lines(run.search)]
    click.echo(printable("\n".join(caption)) + "\n")
    every = list(_lines(run))
    _tell_apart(every)
    if run.data["class_ordered"]:
        every.sort(key=lambda line: -fmean(result.IR.get("all", -1) for result in line[0]))
    lines = [cells for _, cells in every]
    scores = ["a_T", "95% interval", *(f"IR_{key}" for key in run.IR_spans)]
    if "top" in run.protocol:
        scores += [top_heading(run.protocol["top"], score) for score in ("a_T", "IR_all")]
    counts = ["correct", "scored", "updates", "seconds", "notes"]
    _print_columns(lines, ["head", "delay", "batch", "capacity", "sample", *scores, *counts])
    if tested := [line for line in lines if line.get("A_auc")]:
        click.echo()
        _print_columns(tested, ["head", "delay", "capacity", "sample", *MEASURES])
    if footnotes := list(_footnotes(run)):
        click.echo("\n" + "\n".join(footnotes))
