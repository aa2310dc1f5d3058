"""How often the 95% intervals hold the truth, on synthetic bursty streams.

Each stream is a fresh draw from one world, and real heads replay it. The truth is the mean score
over all the draws. Beside our intervals stand those that take rows for independent.
"""

import click
import numpy as np
from numpy.typing import NDArray

from evaluators import Run, replay
from evaluators.intervals import difference
from stream import Store, from_arrays
from stream.runtime.terminal import print_table

_CLASSES, _DIM = 10, 8
_CENTRES = np.random.default_rng(0).normal(size=(_CLASSES, _DIM))
_CASES = [  # Mean burst, rows, delay and tasks. One task is the stream as it is drawn.
    *((burst, 4000, 3 * burst, 1) for burst in (1, 10, 30, 100)),
    (10, 16_000, 30, 1),
    *((1, 4000, delay, 1) for delay in (100, 1000)),
    (10, 4000, 1000, 1),
    *((1, 4000, delay, 5) for delay in (0, 100)),
    (10, 4000, 30, 5),
]
SCORES = "a_T", "IR_all", "a_T minus a_T", "IR minus IR"


def bursty_stream(seed: int, rows: int, burst: float, tasks: int) -> Store:
    """A burst has one class and one offset, so its rows are right or wrong together.

    With several `tasks`, the classes come in that many groups, one after another.
    """
    rng = np.random.default_rng(seed)

    def split(count: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        which = (rng.random(count) < 1 / burst).cumsum()
        labels = rng.integers(_CLASSES, size=count + 1)
        places = _CENTRES[labels] + rng.normal(size=(count + 1, _DIM))
        return places[which] + 0.3 * rng.normal(size=(count, _DIM)), labels[which]

    x, y = split(rows)
    order = (y * tasks // _CLASSES).argsort(kind="stable")
    return from_arrays(x[order], y[order], test=split(rows // 4))


def _estimates(run: Run, store: Store) -> list[tuple[float, float, float, float]]:
    """For each of SCORES: its value, its interval, and the reach of the naive interval."""
    ours, theirs = run.results
    assert ours._counts
    assert theirs._counts
    assert ours.intervals
    truth = store["train"].column("labels")
    online = 1.0 * np.array([r.online == truth for r in run.results])
    test = 1.0 * np.array([r.test == store["test"].column("labels") for r in run.results])
    bounds = [ours.intervals["a_T"], ours.intervals["IR"]["all"]]
    bounds += [difference(ours._counts.scores[s], theirs._counts.scores[s])[1] for s in SCORES[:2]]
    by_row = [online[0], test[0], online[0] - online[1], test[0] - test[1]]
    return [
        (rows.mean(), low, high, 1.96 * rows.std() / len(rows) ** 0.5)
        for rows, (low, high) in zip(by_row, bounds, strict=True)
    ]


def coverage(
    draws: int, burst: int, rows: int, delay: int, tasks: int
) -> tuple[NDArray[np.float64], ...]:
    """For each of SCORES: our coverage, the naive coverage, and our width over the ideal one."""
    found = []
    for seed in range(draws):
        store = bursty_stream(seed, rows, burst, tasks)
        run = replay(store, ["knn:k=1", "ncm"], delays=delay, threads=1, audit=False)
        found.append(_estimates(run, store))
    value, low, high, naive = np.moveaxis(np.array(found), 2, 0)
    truth = value.mean(axis=0)
    held, naively = (low <= truth) & (truth <= high), abs(value - truth) <= naive
    return held.mean(axis=0), naively.mean(axis=0), (high - low).mean(0) / (3.92 * value.std(0))


@click.command()
@click.option("--draws", default=400, show_default=True)
@click.option(
    "--case",
    "cases",
    type=(int,) * 4,
    multiple=True,
    metavar="BURST ROWS DELAY TASKS",
    default=_CASES,
)
def main(draws: int, cases: list[tuple[int, int, int, int]]) -> None:
    """Cells are: coverage (naive coverage), width over the ideal width."""
    lines = []
    for case in cases:
        scores = zip(*coverage(draws, *case), strict=True)
        lines.append(
            [*map("{:,}".format, case), *("{:.1%} ({:.0%}), {:.2f}".format(*s) for s in scores)]
        )
    print_table(["mean burst", "rows", "delay", "tasks", *SCORES], lines, left=[])


if __name__ == "__main__":
    main()
