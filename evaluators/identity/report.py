"""Each protocol's scores as a table and plots, for the terminal and for an --out folder."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from evaluators.identity.embeddings import Scores
from evaluators.out_folder import check_folder, check_ours, check_page
from evaluators.report.figures import REFERENCE, Line, Plot, Style, styles
from evaluators.report.page import Alert, Code, Folded, Part, Section, write_report
from evaluators.tables import Cell, Estimate, Heading, Table
from stream.errors import InputError
from stream.importers.experiment import UNTRAINED
from stream.runtime.atomic import claimed
from stream.runtime.machine import project_version
from stream.runtime.progress import log
from stream.runtime.terminal import print_table

FORMAT = 1
SCORES = "scores.json"
_PAGE_TITLES = {
    "retrieval": "Retrieval of unseen identities",
    "centres": "Nearest class centre",
    "pairs": "Verification of pairs",
    "distractors": "Identification among distractors",
    "steps": "Unseen identities, step by step",
}
_TITLES = {"top1": "Top-1", "top5": "Top-5", "top10": "Top-10", "centre_top1": "Centre Top-1"}
_FIGURES = {"retrieval": "cmc", "centres": "cmc", "pairs": "roc", "distractors": "distractors|cmc"}
_STEP_SCORES = r"top1|mAP|centre_top1|accuracy|TAR@0\.001"  # `steps` plots these for each set.
_COUNTS = ("queries", "skipped", "gallery", "junk", "centres")


def _title(key: str) -> str:
    return _TITLES.get(key) or (key.capitalize() if key.islower() else key)


def _curve(name: str, x: Any, y: Any) -> list[Line]:
    return [Line(name, x, y, styles([name])[name])]


def _ranked(scores: Scores) -> list[Part]:
    keys = [key for key in ("top1", "top5", "top10", "mAP", "mINP", *_COUNTS) if key in scores]
    table = Table("scores", list(map(_title, keys)), [[scores[key] for key in keys]], digits=2)
    rules = [f"{scores['metric'].capitalize()} distance"]
    if "ap" in scores:
        rules += [
            f"{scores['ap']} AP",
            "camera rule" if scores["camera_rule"] else "no camera rule",
        ]
    curve = _curve("CMC", np.arange(1, len(scores["cmc"]) + 1), scores["cmc"])
    return [table, f"In percent. {', '.join(rules)}.", Plot("cmc", "Rank", "Found (%)", curve)]


def _pairs(scores: Scores) -> list[Part]:
    rates, roc = scores["at_far"], scores["roc"]
    header = ["Accuracy", *(f"TAR at FAR {far}" for far in rates), "Pairs", "Folds"]
    accuracy = Estimate(scores["accuracy"], None, scores["deviation"]) if scores["folds"] else None
    row = [accuracy, *(rate["TAR"] for rate in rates.values())]
    table = Table("scores", header, [[*row, scores["pairs"], len(scores["folds"]) or 1]], digits=2)
    far, tar = np.array(roc["FAR"]), np.array(roc["TAR"])
    curve = _curve("ROC", far[far > 0], tar[far > 0])
    plot = Plot("roc", "False accepts (%)", "True accepts (%)", curve, "log")
    return [table, "In percent, with the deviation over folds.", plot]


def _distractors(scores: Scores) -> list[Part]:
    by_size = {int(size): ranks for size, ranks in scores["by_distractors"].items()}
    names = {key: f"Rank-{key.removeprefix('rank')}" for key in by_size[scores["distractors"]]}
    rows = [[size, *ranks.values()] for size, ranks in by_size.items()]
    looks = styles(names)
    lines = [
        Line(name, list(by_size), [ranks[key] for ranks in by_size.values()], looks[key])
        for key, name in names.items()
    ]
    curve = _curve(f"{scores['distractors']:,} distractors", scores["cmc_ranks"], scores["cmc"])
    return [
        Table("scores", ["Distractors", *names.values()], rows, digits=2),
        f"In percent of {scores['trials']:,} trials. {scores['metric'].capitalize()} distance.",
        Plot("distractors", "Distractors", "Found (%)", lines, "log"),
        Plot("cmc", "Rank", "Found (%)", curve, "log"),
    ]


def _estimate(point: Scores | None) -> Cell:
    return Estimate(point["mean"], None, point["deviation"]) if point else None


def _banded(name: str, steps: list[int], points: list[Scores], style: Style) -> Line:
    means = np.array([point["mean"] for point in points])
    deviations = np.array([point["deviation"] or 0 for point in points])
    return Line(name, steps, means, style, means - deviations, means + deviations)


def _step_line(result: Scores, curve: list[Scores], last: int, style: Style) -> Line:
    if "reference, trained once" in result["marks"]:
        level = style._replace(dashes=(4, 2), marker="")
        return _banded(result["method"], [1, last], [curve[0], curve[0]], level)
    return _banded(result["method"], [point["step"] for point in curve], curve, style)


def _columns(results: list[Scores]) -> list[tuple[str, str]]:
    found = ((name, key) for r in results for name, own in r["final"].items() for key in own)
    return list(dict.fromkeys(found))


def _untrained(scores: Scores, name: str, key: str) -> Scores | None:
    """One score of the set `name` before any training, if the experiment has it."""
    levels: dict[str, dict[str, Scores]] = scores.get("untrained", {}).get("scores", {})
    return levels.get(name, {}).get(key)


def _steps(scores: Scores) -> list[Part]:
    results, columns = scores["results"], _columns(scores["results"])
    header: list[Heading] = ["Method", *((name, _title(key)) for name, key in columns)]
    rows: list[list[Cell]] = [
        [
            result["method"],
            *(_estimate(result["final"].get(name, {}).get(key)) for name, key in columns),
            *(result["steps"], len(result["seeds"]), "; ".join(result["marks"])),
        ]
        for result in results
    ]
    if "untrained" in scores:
        levels = [_estimate(_untrained(scores, *column)) for column in columns]
        seeds = len(scores["untrained"]["seeds"])
        rows.append([UNTRAINED, *levels, 0, seeds, "the backbone before any training"])
    looks, last = styles(r["method"] for r in results), max(r["steps"] for r in results)
    parts: list[Part] = [
        Table("final", [*header, "Steps", "Seeds", "Note"], rows, digits=2),
        "After the last step, in percent, as mean ± deviation over seeds. "
        f"{scores['metric'].capitalize()} distance, {scores['ap']} AP.",
    ]
    for name, key in columns:
        curves = [(result, result["curves"].get(name, {}).get(key)) for result in results]
        lines = [_step_line(r, curve, last, looks[r["method"]]) for r, curve in curves if curve]
        if level := _untrained(scores, name, key):
            lines.append(_banded(UNTRAINED, [0, last], [level, level], REFERENCE))
        caption = f"{_title(key)} on {name}, with a band of one deviation."
        parts.append(Plot(f"{name}-{key}", "Step", f"{_title(key)} (%)", lines, caption=caption))
    return parts


def step_details(scores: Scores, record: dict[str, Any]) -> list[Section]:
    """The page's sections on every step, and on how the experiment was trained."""
    results, columns, rows = scores["results"], _columns(scores["results"]), []
    for result in results:
        points = {
            (name, key, point["step"]): point
            for name, own in result["curves"].items()
            for key, curve in own.items()
            for point in curve
        }
        for step in sorted({step for *_, step in points}):
            cells = (_estimate(points.get((*column, step))) for column in columns)
            rows.append([result["method"], step, *cells])
    if "untrained" in scores:
        rows.append([UNTRAINED, 0, *(_estimate(_untrained(scores, *column)) for column in columns)])
    header: list[Heading] = ["Method", "Step", *((name, _title(key)) for name, key in columns)]
    made = [part for key in ("recipe", "methods") if isinstance(part := record.get(key), dict)]
    lines = [f"{name}: {json.dumps(value)}" for part in made for name, value in part.items()]
    return [
        Section("", [Folded("Every step", Table("steps", header, rows, digits=2))]),
        Section("Training", [Code("\n".join(lines))] if lines else []),
    ]


def _parts(scores: Scores) -> list[Part]:
    """The main table first, and then a line on how to read it."""
    shown = {"pairs": _pairs, "distractors": _distractors, "steps": _steps}
    return shown.get(scores["protocol"], _ranked)(scores)


def _check_page_and_scores(out: Path) -> None:
    check_page(out, identities=True)
    check_ours(out / SCORES, FORMAT, "protocol", "score-identities")


def check_out(out: Path | None, protocol: str, sets: Iterable[str] = ()) -> None:
    """Before any work: raise if saving in `out` could replace one of the user's files.

    `sets` are the names of an experiment's sets, after which `steps` names its figures.
    """
    if out is None:
        return
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, not a folder. Choose another name.")
    _check_page_and_scores(out)
    if protocol == "steps":
        figures, tables = f"({'|'.join(map(re.escape, sets))})-({_STEP_SCORES})", "final|steps"
    else:
        figures, tables = _FIGURES[protocol], "scores"
    names = rf"figures/({figures})\.(pdf|png)|tables/({tables})\.(csv|md|tex)"
    check_folder(out, re.compile(names))


def hand_over(
    protocol: str, scores: Scores, out: Path | None, more: Sequence[Section] = (), *, as_json: bool
) -> None:
    """Print the scores, and save them in `out` with a page that also has the sections `more`."""
    scores = {"format": FORMAT, "protocol": protocol, **scores}
    parts = _parts(scores)
    table, legend = parts[:2]
    for warning in scores["warnings"]:
        log.warning("%s", warning)
    if as_json:
        click.echo(json.dumps(scores))
    else:
        assert isinstance(table, Table)
        print_table(*table.plain())
        click.echo(legend)
    if out:
        command = shlex.join(["score-identities", *sys.argv[1:]])
        sections = [
            Section("", [*map(Alert, scores["warnings"]), *parts]),
            *more,
            Section("Scoring", [Code(f"{command}\n# replay-stream {project_version()}")]),
        ]
        content = json.dumps(scores, indent=1).encode() + b"\n"
        with claimed(out, wait=True):
            _check_page_and_scores(out)  # Again, now that no other command can write there.
            page = write_report(out, _PAGE_TITLES[protocol], sections, {SCORES: content})
        log.info("Report: %s", page)
