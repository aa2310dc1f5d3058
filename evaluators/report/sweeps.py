"""Heads that differ in one number, plotted as accuracy against it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from evaluators.boards import Board, Entry
from evaluators.report.curves import Looks, file_name, with_intervals
from evaluators.report.figures import Plot
from stream.runtime.specs import split_spec

_FEWEST_VALUES, _MOST_LINES, _MOST_TICKS = 3, 12, 8


@dataclass(frozen=True)
class Sweep:
    """One head at one delay, over the values of one option."""

    family: str  # The head, whatever its options.
    option: str
    entries: list[Entry]  # By ascending value.

    @property
    def values(self) -> list[float]:
        return [entry.settings[self.option] for entry in self.entries]

    @property
    def name(self) -> str:
        """That of its heads, without the option."""
        setting = rf"{re.escape(self.option)}=[^,() ]*"
        without = rf"(?<=[:,(]){setting},|[:,]{setting}(?=$|[ )])| \({setting}\)"
        return re.sub(without, "", self.entries[-1].name, count=1)


def sweeps_at(board: Board, delay: int) -> list[Sweep]:
    """A grid gives a sweep along each of its rows and columns."""
    groups: dict[tuple[str, str, str], list[Entry]] = {}
    for entry in board.at(delay):
        if entry.baseline:
            continue
        family = entry.given if entry.first.named else split_spec(entry.given)[0]
        for option, value in entry.settings.items():
            if type(value) in (int, float):
                others = sorted(pair for pair in entry.settings.items() if pair[0] != option)
                fixed = repr(
                    (others, entry.first.capacity and (entry.first.capacity, entry.first.keep))
                )
                groups.setdefault((family, option, fixed), []).append(entry)
    sweeps = []
    for (family, option, _), entries in groups.items():
        by_value = {entry.settings[option]: entry for entry in entries}
        if len(by_value) >= _FEWEST_VALUES:
            sweeps.append(Sweep(family, option, [by_value[value] for value in sorted(by_value)]))
    return sweeps


def _scale(values: list[float]) -> Literal["linear", "log", "symlog"]:
    """Logarithmic where the values crowd at the low end, as powers do."""
    if values[0] < 0 or median(values) > values[-1] / 3:
        return "linear"
    return "log" if values[0] else "symlog"


def _ticks(values: list[float]) -> list[float]:
    """For a logarithmic axis: the values themselves, unless their labels would crowd."""
    steps = np.diff(np.log(values))
    return values if steps.min() > steps.sum() / _MOST_TICKS else []


def _plot(sweeps: list[Sweep], score: str, name: str, where: str, looks: Looks) -> Plot:
    def best(sweep: Sweep) -> float:
        return max(entry.scores[score] for entry in sweep.entries)

    option = sweeps[0].option
    caption = f"{score}{where} against {option}, with 95% intervals"
    if len(sweeps) > _MOST_LINES:
        caption += f": the best {_MOST_LINES} of {len(sweeps)} sweeps"
        sweeps = sorted(sweeps, key=best, reverse=True)[:_MOST_LINES]
    lines = [with_intervals(s.name, s.values, s.entries, looks[s.name], score) for s in sweeps]
    values = sorted({value for sweep in sweeps for value in sweep.values})
    scale = _scale(values)
    ticks = _ticks(values) if scale == "log" else []
    return Plot(name, option, score, lines, scale, caption, x_ticks=ticks)


def sweep_plots(board: Board, looks: Looks) -> Iterator[Plot]:
    """For each option, a_T at each delay, and IR_all at the smallest, which does not change it."""
    tested: set[str] = set()
    for delay in board.drawn_delays:
        by_option: dict[str, list[Sweep]] = {}
        for sweep in sweeps_at(board, delay):
            by_option.setdefault(sweep.option, []).append(sweep)
        for option, sweeps in by_option.items():
            word = re.sub(r"\W", "_", option)
            name = file_name(f"sweep-{word}", board, delay)
            if online := [s for s in sweeps if all("a_T" in e.scores for e in s.entries)]:
                yield _plot(online, "a_T", name, f" at delay {delay}", looks)
            sweeps = [s for s in sweeps if all("IR_all" in e.scores for e in s.entries)]
            if sweeps and option not in tested:
                tested.add(option)
                yield _plot(sweeps, "IR_all", f"sweep_ir-{word}{board.suffix}", "", looks)
