"""a_t and IR_h, from integer counts."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from stream import InputError, Store

CURVE_POINTS = 10_000
_IR = re.compile(r"([0-9]{1,18})|([0-9]{1,9}(?:\.[0-9]{1,9})?)%|stream:([0-9]{1,18})")


def curve_points(first: int, last: int) -> NDArray[np.int64]:
    """Every count from `first` to `last`, or as many evenly spread ones as a curve holds."""
    points = min(last - first + 1, CURVE_POINTS)
    return first + np.arange(points) * (last - first) // max(points - 1, 1)


class OnlineAccuracy:
    """a_t, kept as rows arrive: the share of the scored rows among the first t that were right."""

    def __init__(self, rows: int, unscored: int) -> None:
        self.t = curve_points(unscored + 1, rows)
        self.correct_at = np.zeros(len(self.t), np.int64)
        self.scored_at = np.zeros(len(self.t), np.int64)
        self.correct = self.scored = self._seen = 0

    def add(self, hits: NDArray[np.bool_], scored: NDArray[np.bool_] | None) -> None:
        """The next rows: which were right, and which count, unless all do."""
        start, self._seen = self._seen, self._seen + len(hits)
        inside = slice(*np.searchsorted(self.t, [start, self._seen], side="right"))
        points = self.t[inside] - start - 1
        running = (hits if scored is None else hits & scored).cumsum(dtype=np.int32)
        self.correct_at[inside] = self.correct + running[points]
        self.correct += int(running[-1])
        if scored is None:
            self.scored_at[inside] = self.scored + points + 1
            self.scored += len(hits)
        else:
            running = scored.cumsum(dtype=np.int32)
            self.scored_at[inside] = self.scored + running[points]
            self.scored += int(running[-1])


def retention_curve(hits: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Values of h, and how many of the last h test rows were right."""
    h = curve_points(1, len(hits))
    return h, hits[::-1].cumsum()[h - 1]


@dataclass(frozen=True)
class RetentionSpan:
    """The test rows that one --ir stands for."""

    key: str
    unit: str
    rows: NDArray[np.int64]


def _in_period(store: Store, text: str, last: int, replayed: int) -> NDArray[np.int64]:
    if not 0 < last <= replayed:
        raise InputError(f"--ir {text} is beyond the stream: H runs from 1 to {replayed:,}.")
    period, times = (
        store["train"].column("times")[replayed - last : replayed],
        store["test"].column("times"),
    )
    rows = np.flatnonzero((times >= period.min()) & (times <= period.max()))
    if not len(rows):
        raise InputError(f"--ir {text}: no test row has a time in that period. Take a larger H.")
    return rows


def _span(store: Store, text: str, replayed: int) -> RetentionSpan:
    total = len(store["test"])
    if text == "all":
        return RetentionSpan(text, "test rows", np.arange(total))
    if not (match := _IR.fullmatch(text)):
        raise InputError(
            f"--ir {text} is not understood. Give test rows (100), a share of them (10%), "
            "or the period of the stream's last H rows (stream:H)."
        )
    count, share, last = match.groups()
    if last:
        return RetentionSpan(text, "stream rows", _in_period(store, text, int(last), replayed))
    h = int(count) if count else math.ceil(Fraction(share) * total / 100)
    if not 0 < h <= total:
        raise InputError(
            f"--ir {text} is outside the test split, which has {total:,} rows. "
            f"Give an h from 1 to {total}, or a share up to 100%."
        )
    return RetentionSpan(
        text, "test rows" if count else "share of test rows", np.arange(total - h, total)
    )


def retention_spans(store: Store, asked: list[str], replayed: int) -> list[RetentionSpan]:
    """What was asked for, then `all`. Nothing, for a store with no test split."""
    if not asked and "test" not in store:
        return []
    return [_span(store, text, replayed) for text in dict.fromkeys([*asked, "all"])]
