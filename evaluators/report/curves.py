"""The plots of a report. Long curves are thinned, never smoothed: each point is an exact value."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.boards import Board, Entry
from evaluators.intervals import in_blocks
from evaluators.report.figures import BASELINE, REFERENCE, Line, Plot, Style, styles

POINTS = 400
_BLIND = {
    1: BASELINE,
    5: Style("#000000", (4, 1.5), "x"),
    25: Style("#000000", (1, 1.2), "x"),
    100: Style("#000000", (5, 1.2, 1, 1.2), "x"),
}
Looks = Mapping[str, Style]


def looks_of(boards: list[Board], sweeps: Iterable[str]) -> Looks:
    """Colours are for sweeps, and the heads that see features. Blind ones are black or grey."""
    entries = [entry for board in boards for entry in board.entries]
    windows = {e.name: e.first.options.get("window", 0) for e in entries if e.first.kind == "blind"}
    looks = styles([*(entry.name for entry in entries if entry.name not in windows), *sweeps])
    for at, (head, window) in enumerate(windows.items()):
        other = Style("#666666", (2 + 2 * at, 1.5), "x")
        usual = _BLIND.get(window, other)
        looks[head] = other if usual in looks.values() else usual
    return looks


def _thinned(entry: Entry, x: NDArray[Any], counts: NDArray[Any], looks: Looks) -> Line:
    some = np.flatnonzero(counts[1])
    kept = some[np.linspace(0, len(some) - 1, min(len(some), POINTS)).round().astype(int)]
    return Line(entry.name, x[kept], counts[0, kept] / counts[1, kept], looks[entry.name])


def file_name(stem: str, board: Board, delay: int) -> str:
    return stem + board.suffix + (f"-delay{delay}" if len(board.delays) > 1 else "")


def online(board: Board, delay: int, looks: Looks) -> Plot:
    lines = [_thinned(e, e.counts.t, e.counts.online, looks) for e in board.at(delay)]
    caption = f"a_t at delay {delay}: the accuracy so far"
    return Plot(file_name("a_t", board, delay), "rows seen, t", "a_t", lines, caption=caption)


def windowed(board: Board, delay: int, looks: Looks) -> Plot:
    t = board.at(delay)[0].counts.t
    rows = int(t[-1] - t[0]) + 1
    count = min(max(board.rules.get("sample", rows) // 100, 5), 100, len(t))
    ends = t[np.arange(1, count + 1) * len(t) // count - 1]
    lines = [
        _thinned(entry, ends, in_blocks(entry.counts.online, count), looks)
        for entry in board.at(delay)
    ]
    caption = f"Accuracy at delay {delay}, in windows of about {round(rows / count):,} rows"
    name = file_name("windowed", board, delay)
    return Plot(name, "rows seen at the window's end", "accuracy", lines, caption=caption)


def retention(board: Board, looks: Looks) -> list[Plot]:
    """A head has learned every row by then, so its curve is that of its smallest delay."""
    lines: dict[str, Line] = {}
    for entry in sorted(board.entries, key=lambda entry: entry.first.delay):
        if (test := entry.counts.test) is not None:
            lines.setdefault(entry.name, _thinned(entry, test[1], test, looks))
    caption = "IR_h: accuracy on the last h test rows, after the whole stream"
    plot = Plot(f"ir_h{board.suffix}", "test rows, h", "IR_h", [*lines.values()], caption=caption)
    return [plot] if lines else []


def with_intervals(
    name: str, x: list[Any], entries: list[Entry], style: Style, score: str = "a_T"
) -> Line:
    """A point for each entry, in a band of the intervals that they have."""
    estimates = [estimate for entry in entries if (estimate := entry.estimate(score))]
    low, high = zip(*(e.interval or (e.value, e.value) for e in estimates), strict=True)
    return Line(name, x, [estimate.value for estimate in estimates], style, low, high)


def _chance(audit: dict[str, Any]) -> Line:
    return Line("chance", [0, audit["delays"][-1]], [audit["chance"]] * 2, REFERENCE)


def over_delay(board: Board, looks: Looks) -> Plot:
    """With an audit, its curve over all delays stands for the blind baselines."""
    by_head: dict[str, list[Entry]] = {}
    for entry in (e for delay in board.delays for e in board.at(delay)):
        if not (board.audits and entry.first.kind == "blind"):
            by_head.setdefault(entry.name, []).append(entry)
    lines = [
        with_intervals(h, [e.first.delay for e in own], own, looks[h]) for h, own in by_head.items()
    ]
    for audit in board.audits[:1]:
        best = np.max(audit["blind"], axis=0)
        lines.append(
            Line("blind (best window)", audit["delays"], best, BASELINE._replace(marker=""))
        )
        lines.append(_chance(audit))
    caption = "a_T over delay, with 95% intervals"
    return Plot(f"delay{board.suffix}", "delay in rows", "a_T", lines, "symlog", caption)


def blind(board: Board) -> Plot:
    audit = board.audits[0]
    lines = [
        Line(f"blind:window={window}", audit["delays"], scores, _BLIND[window]._replace(marker=""))
        for window, scores in zip(audit["windows"], audit["blind"], strict=True)
    ]
    caption = "The blind classifier over windows and delays"
    lines.append(_chance(audit))
    return Plot(f"blind{board.suffix}", "delay in rows", "a_T", lines, "symlog", caption)


def against_cost(board: Board, delay: int, looks: Looks) -> list[Plot]:
    timed = [entry for entry in board.at(delay) if entry.seconds]
    lines = [with_intervals(e.name, [e.seconds], [e], looks[e.name]) for e in timed]
    caption = f"a_T at delay {delay} against time, with 95% intervals"
    plot = Plot(file_name("cost", board, delay), "seconds", "a_T", lines, "log", caption)
    return [plot] if lines else []
