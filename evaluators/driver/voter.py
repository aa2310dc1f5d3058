"""From a query's neighbours to its prediction: their labels, a head's vote, and its choice."""

from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.choice import Chooser
from evaluators.driver.labels import Labels
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.trial import Predictions, Trial, checked_output, row_range
from evaluators.heads.interface import NONE, Neighbours
from stream import InputError
from stream.horizon import horizon
from stream.neighbours.cache import Block
from stream.rows import read_only
from stream.runtime.compiler import compiled
from stream.store.codes import ArrivalCodes


@compiled
def _gathered(labels: NDArray[np.int32], rows: NDArray[np.int32]) -> NDArray[np.int32]:
    """The labels of `rows` (n, k), and NONE for row -1."""
    found = np.empty(rows.shape, np.int32)
    flat_rows, flat = rows.reshape(-1), found.reshape(-1)
    for i in range(len(flat)):
        row = np.uint32(flat_rows[i])
        flat[i] = labels[row] if row < len(labels) else NONE
    return found


class Neighbourhood:
    """Some queries' neighbours as rules see them: with their labels, and without row numbers.

    It is gathered once for all rules.
    """

    def __init__(
        self, block: Block, queries: NDArray[np.int64], tested_at: int | None, labels: Labels
    ) -> None:
        """`queries` are their rows in the split, ascending. Test rows have `tested_at`: how many
        rows of the stream are learned by then."""
        self.queries, self.tested_at, self._warm = queries, tested_at, labels.warm_rows
        self._rows = np.ascontiguousarray(block.rows)
        found, distances = _gathered(labels.learned, self._rows), block.distances
        self.neighbours = Neighbours(read_only(found), read_only(np.ascontiguousarray(distances)))
        self._frozen: list[tuple[bytes, np.dtype[Any]]] = []
        self._frozen_k = 0

    def __len__(self) -> int:
        return len(self._rows)

    def arguments(self, k: int, arrival: ArrivalCodes, *, cosine: bool) -> list[NDArray[Any]]:
        """A user's labels, similarities and ages (n, k), on immutable bytes that hold no more."""
        if k != self._frozen_k:
            labels, distances = self.neighbours.labels[:, :k], self.neighbours.distances[:, :k]
            rows = self._rows[:, :k].astype(np.int64)
            now = self.queries[:, None] if self.tested_at is None else self.tested_at
            ages = np.where(rows < 0, NONE, self._warm + now - rows)
            similarities = (1 if cosine else 0) - distances.astype(np.float64)
            arrays = arrival.code_of.take(labels), similarities, ages
            self._frozen, self._frozen_k = [(a.tobytes(), a.dtype) for a in arrays], k
        return [np.frombuffer(*frozen).reshape(-1, k) for frozen in self._frozen]


class Voter:
    """The trial of a neighbour head. It is shown the stream's rows in order, then test rows."""

    def __init__(self, trial: Trial, stream: OrderedStream) -> None:
        self.trial, self.out = trial, Predictions.blank(stream)
        self._stream, self._released = stream, stream.released(trial.storage)
        self._chooser: Chooser | None = None
        self._candidate_count = 0
        with self.out.running():
            self._rule = trial.build()

    def _labelled_before(self, near: Neighbourhood) -> NDArray[np.int64]:
        """For each query, how many labels are released by its horizon, warm-start rows included."""
        if near.tested_at is None:
            learned = horizon(near.queries, self.trial.head.batch, self.trial.delay)
        else:
            learned = np.full(len(near), near.tested_at)
        return self._released.before(self._stream.labels.warm_rows + learned)

    def _users_candidates(self, rule: Any, near: Neighbourhood) -> NDArray[np.int32]:
        arrival, cosine = self._released.arrival, self._stream.protocol.metric == "cosine"
        met = arrival.met_within(self._labelled_before(near))[:, None]
        try:
            output = rule(*near.arguments(self.trial.head.k, arrival, cosine=cosine))
            codes = checked_output(output, len(near), candidates=True).reshape(len(near), -1)
            if self._candidate_count not in (0, codes.shape[1]):
                raise InputError(
                    f"It returned {codes.shape[1]} candidates, after {self._candidate_count}."
                )
        except (Exception, SystemExit) as error:
            first, last = near.queries[[0, -1]].tolist()
            what = "row" if near.tested_at is None else "test row"
            raise self.trial.failure(
                error, f"on {row_range(what, first, last - first + 1)}"
            ) from None
        self._candidate_count = codes.shape[1]
        codes = np.where(met > 0, codes, NONE)  # With nothing learned, any output is none.
        return self.out.as_labels(codes, met, arrival.label_of)

    def _candidates(
        self, rule: Any, parts: list[Neighbourhood], pool: Executor
    ) -> Iterator[tuple[Neighbourhood, NDArray[np.int32]]]:
        """Each part with its candidates (n, c). Only built-in rules are shared among threads."""
        if self.trial.head.built_in:
            return zip(parts, pool.map(rule.vote, [part.neighbours for part in parts]), strict=True)
        return ((part, self._users_candidates(rule, part)) for part in parts)

    def _chosen(self, near: Neighbourhood, candidates: NDArray[np.int32]) -> NDArray[np.int32]:
        if self._chooser is None:
            return candidates[:, 0]
        learned = self._labelled_before(near) - self._stream.labels.warm_rows
        return self._chooser.pick(candidates, learned)

    def _record(self, rows: slice, candidates: NDArray[np.int32]) -> None:
        """Note how each candidate did. The horizons keep that unread until the labels are out."""
        labels, choice = self._stream.labels, self.trial.head.choice
        if choice and candidates.shape[1] > 1:
            if self._chooser is None:
                self._chooser = Chooser(choice, candidates.shape[1], len(labels.stream))
            labelled = self._released.among(
                labels.warm_rows + rows.start, labels.warm_rows + rows.stop
            )
            self._chooser.record(candidates[labelled], labels.stream[rows][labelled])

    def predict(self, parts: list[Neighbourhood], pool: Executor) -> None:
        """Predict these runs of consecutive rows: of the stream, or of the final test."""
        with self.out.running():
            for near, candidates in self._candidates(self._rule, parts, pool):
                rows = slice(int(near.queries[0]), int(near.queries[-1]) + 1)
                if near.tested_at is None:
                    self._record(rows, candidates)
                    self.out.online[rows] = self._chosen(near, candidates)
                else:
                    assert self.out.test is not None
                    self.out.test[rows] = self._chosen(near, candidates)

    def aside(self, parts: list[Neighbourhood], pool: Executor) -> NDArray[np.int32] | None:
        """What these neighbours would give, by the choices made on the stream. None if it fails.

        A fresh copy of the rule answers, so that one with a memory learns nothing from it.
        """
        unlearned, predictions = self.out.unlearned, None
        if not self.out.error:
            with self.out.running(), self.out.off_the_clock():
                votes = self._candidates(self.trial.build(), parts, pool)
                predictions = np.concatenate([self._chosen(*vote) for vote in votes])
        self.out.unlearned = unlearned
        return predictions

    def idle_options(self) -> dict[str, str]:
        """The options of a choice among candidates, if no online prediction came after one."""
        head, labels = self.trial.head, self._stream.labels
        last = horizon(len(labels.stream) - 1, head.batch, self.trial.delay)
        learned = self._released.before(labels.warm_rows + last) - labels.warm_rows
        if self._chooser is None or head.choice is None or learned >= head.choice.period:
            return {}
        why = f"its first choice is made after {head.choice.period:,} learned rows"
        return dict.fromkeys(("period", "window", "max_k"), why)
