"""How often the 95% intervals hold the truth, on synthetic bursty streams.

Each stream is a fresh draw from one world, and real heads replay it. The truth is the mean score
over all the draws. An interval that a run would leave out is worked out too, and is in brackets.
"""

import logging
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from evaluators import Run, replay
from evaluators.estimates import doubt, rows_minus
from evaluators.intervals import accuracy, interval
from stream import Store, from_arrays
from stream.runtime.progress import log
from stream.runtime.terminal import print_table

_CLASSES, _DIM = 10, 8
_CENTRES = np.random.default_rng(0).normal(size=(_CLASSES, _DIM))
HEADS = "knn:k=1", "ncm", "sgd"
COLUMNS = [(score, head) for score in ("a_T", "IR_all") for head in (*HEADS, "ncm minus knn")]


class Case(NamedTuple):
    burst: int
    rows: int
    options: dict[str, Any]
    tasks: int = 1  # One task is the stream as it is drawn.
    sorted_test: bool = False

    def __str__(self) -> str:
        words = [f"{key} {value}" for key, value in self.options.items()]
        words += [f"{self.tasks} tasks"] * (self.tasks > 1) + ["sorted test"] * self.sorted_test
        return ", ".join(words)


CASES = [
    Case(1, 4000, {}),
    Case(1, 40_000, {}),
    Case(1, 4000, {"delays": 1000}),
    Case(10, 4000, {"delays": 30}),
    Case(10, 16_000, {"delays": 30}),
    Case(100, 4000, {"delays": 300}),
    Case(1, 4000, {}, tasks=5, sorted_test=True),
    Case(1, 4000, {"capacity": 50}),
    Case(1, 4000, {"capacity": 50, "keep": "reservoir"}),
    Case(1, 4000, {"labelled": 0.02}),
]


def bursty_stream(seed: int, case: Case) -> Store:
    """A burst has one class and one offset, so its rows are right or wrong together.

    With several `tasks`, the classes come in that many groups, one after another.
    """
    rng = np.random.default_rng(seed)

    def split(count: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        which = (rng.random(count) < 1 / case.burst).cumsum()
        labels = rng.integers(_CLASSES, size=count + 1)
        places = _CENTRES[labels] + rng.normal(size=(count + 1, _DIM))
        return places[which] + 0.3 * rng.normal(size=(count, _DIM)), labels[which]

    (x, y), (test_x, test_y) = split(case.rows), split(case.rows // 4)
    order = (y * case.tasks // _CLASSES).argsort(kind="stable")
    tested = (test_y * case.sorted_test).argsort(kind="stable")
    return from_arrays(x[order], y[order], test=(test_x[tested], test_y[tested]))


def _estimates(run: Run) -> list[tuple[float, ...]]:
    """For each of COLUMNS: its value, its interval, and whether the run shows that."""
    found: list[tuple[float, ...]] = []
    for score in "a_T", "IR_all":
        blocks = [result._counts.scores[score] for result in run.results if result._counts]
        shown = [not doubt(result, score, run.protocol, run.data) for result in run.results]
        found += [(accuracy(b), *interval(b), own) for b, own in zip(blocks, shown, strict=True)]
        change = rows_minus(blocks[1], blocks[0], None)
        found.append((change.value, *(change.interval or ()), all(shown[:2])))
    return found


def coverage(draws: int, case: Case) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each of COLUMNS: the share of intervals that hold the mean, and whether it is shown."""
    options = {"threads": 1, "audit": False, **case.options}
    runs = (replay(bursty_stream(seed, case), HEADS, **options) for seed in range(draws))
    value, low, high, shown = np.moveaxis(np.array(list(map(_estimates, runs))), 2, 0)
    truth = value.mean(axis=0)
    return ((low <= truth) & (truth <= high)).mean(axis=0), shown.mean(axis=0) > 0.5


@click.command(help=__doc__)
@click.option("--draws", default=400, show_default=True)
def main(draws: int) -> None:
    log.setLevel(logging.ERROR)
    lines = []
    for case in CASES:
        cells = zip(*coverage(draws, case), strict=True)
        shares = [f"{100 * held:.1f}" if shown else f"({100 * held:.1f})" for held, shown in cells]
        lines.append([f"{case.burst}", f"{case.rows:,}", str(case), *shares])
    print_table(["mean burst", "rows", "setting", *map(" ".join, COLUMNS)], lines, left=[2])


if __name__ == "__main__":
    main()
