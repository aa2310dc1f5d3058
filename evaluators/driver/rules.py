"""Heads that need no features: rules over the neighbour graph, and rules over labels alone."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.choosing import Chooser
from evaluators.driver.labels import Labels
from evaluators.driver.trial import Trial, checked_output, span
from evaluators.heads.interface import NONE, Neighbours
from stream import InputError
from stream.compiled import compiled
from stream.neighbours.cache import Block
from stream.neighbours.graph import BLOCK_ROWS, Graph, Join
from stream.progress import progress
from stream.view import read_only

_ROWS_PER_TASK = 16_384
_ROWS_PER_CALL = 4096  # Of a user's rule, which may well build a (rows, classes) table.


def run_label_rule(trial: Trial, labels: Labels) -> None:
    with trial.running():
        after = trial.build().after_each(labels.learned)[labels.warm_rows :]
        for start in range(0, len(trial.online), BLOCK_ROWS):
            predictions = after[trial.horizons(start, BLOCK_ROWS)]
            trial.online[start : start + len(predictions)] = predictions
            trial.score(start + len(predictions))
        if trial.test is not None:
            trial.test[:] = after[-1]


@compiled
def _gathered(labels: NDArray[np.int32], rows: NDArray[np.int32]) -> NDArray[np.int32]:
    """The labels of `rows` (n, k), and NONE for row -1."""
    found = np.empty(rows.shape, np.int32)
    flat_rows, flat = rows.reshape(-1), found.reshape(-1)
    for i in range(len(flat)):
        row = np.uint32(flat_rows[i])
        flat[i] = labels[row] if row < len(labels) else NONE
    return found


@dataclass(frozen=True)
class _Appearance:
    """Classes in order of first appearance, a numbering that later labels cannot change."""

    labels: Labels

    @cached_property
    def _firsts(self) -> NDArray[np.int64]:
        firsts = np.full(len(self.labels.classes), len(self.labels.learned))
        for start in range(0, len(self.labels.learned), BLOCK_ROWS):
            part = self.labels.learned[start : start + BLOCK_ROWS]
            np.minimum.at(firsts, part, np.arange(start, start + len(part)))
        return firsts

    @cached_property
    def classes(self) -> NDArray[np.int32]:
        return np.append(self._firsts.argsort(kind="stable"), NONE).astype(np.int32)

    @cached_property
    def codes(self) -> NDArray[np.int64]:
        return np.append(self.classes[:-1].argsort(), NONE)

    def met_by(self, horizons: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many classes have appeared within each horizon of the stream."""
        return self._firsts[self.classes[:-1]].searchsorted(self.labels.warm_rows + horizons)


class _Neighbourhood:
    """Some queries' neighbours, gathered once for all rules."""

    def __init__(self, block: Block, rows: slice, first: int, test: bool, labels: Labels) -> None:
        self.start, self.test = first + rows.start, test
        self._rows = np.ascontiguousarray(block.rows[rows])
        distances = np.ascontiguousarray(block.distances[rows])
        self.neighbours = Neighbours(
            *map(read_only, (_gathered(labels.learned, self._rows), distances))
        )
        self._labels = labels
        self._frozen: list[tuple[bytes, np.dtype[Any]]] = []
        self._frozen_k = 0

    def __len__(self) -> int:
        return len(self._rows)

    def arguments(self, k: int, order: _Appearance, cosine: bool) -> list[NDArray[Any]]:
        """Labels, similarities and ages (n, k), on immutable bytes that hold nothing else."""
        if k != self._frozen_k:
            labels, distances = self.neighbours.labels[:, :k], self.neighbours.distances[:, :k]
            rows = self._rows[:, :k]
            now = self._labels.warm_rows + self.start + np.arange(len(rows))[:, None]
            ages = np.where(
                rows < 0,
                NONE,
                (len(self._labels.learned) if self.test else now) - rows.astype(np.int64),
            )
            similarities = cosine - distances.astype(np.float64)
            self._frozen = [
                (a.tobytes(), a.dtype) for a in (order.codes.take(labels), similarities, ages)
            ]
            self._frozen_k = k
        return [np.frombuffer(*frozen).reshape(-1, k) for frozen in self._frozen]


class _Voter:
    """A neighbour rule's trial, with its choice among candidates."""

    def __init__(self, trial: Trial, order: _Appearance, cosine: bool) -> None:
        self.trial, self._order, self._cosine = trial, order, cosine
        self._chooser: Chooser | None = None
        self._candidates = 0
        with trial.running():
            self._rule = trial.build()

    def _horizons(self, near: _Neighbourhood) -> NDArray[np.int64]:
        if near.test:
            return np.full(len(near), len(self.trial.online))
        return self.trial.horizons(near.start, len(near))

    def _users(self, near: _Neighbourhood) -> NDArray[np.int32]:
        trial, order = self.trial, self._order
        met = order.met_by(self._horizons(near))
        try:
            output = self._rule(*near.arguments(trial.plan.k, order, self._cosine))
            codes = checked_output(output, len(near), candidates=True).reshape(len(near), -1)
            if self._candidates not in (0, codes.shape[1]):
                raise InputError(
                    f"It returned {codes.shape[1]} candidates, after {self._candidates}."
                )
        except (Exception, SystemExit) as error:
            rows = span("test row" if near.test else "row", near.start, len(near))
            raise trial.failure(error, f"on {rows}") from None
        self._candidates = codes.shape[1]
        codes = np.where(met[:, None] > 0, codes, NONE)  # With nothing learned, any output is none.
        return trial.as_classes(codes, met[:, None], order.classes)

    def _keep(self, near: _Neighbourhood, candidates: NDArray[np.int32]) -> None:
        trial, rows = self.trial, slice(near.start, near.start + len(near))
        predictions = candidates[:, 0]
        if trial.plan.choice and candidates.shape[1] > 1:
            self._chooser = self._chooser or Chooser(trial.plan.choice, candidates.shape[1])
            if not near.test:
                self._chooser.record(candidates, self._order.labels.stream[rows])
            predictions = self._chooser.pick(candidates, self._horizons(near))
        if near.test and trial.test is not None:
            trial.test[rows] = predictions
        else:
            trial.online[rows] = predictions
            trial.score(rows.stop)

    def vote(self, parts: list[_Neighbourhood], pool: Executor) -> None:
        if self.trial.error:
            return
        with self.trial.running():
            if self.trial.plan.built_in:
                votes: Iterator[Any] = pool.map(
                    self._rule.vote, [part.neighbours for part in parts]
                )
            else:
                votes = map(self._users, parts)
            for part, candidates in zip(parts, votes, strict=True):
                self._keep(part, candidates)


def run_neighbour_rules(
    trials: list[Trial], join: Join, labels: Labels, cosine: bool, pool: Executor
) -> None:
    """One pass over each graph serves all the heads that use it."""
    order, rows = _Appearance(labels), len(labels.stream)
    voters = [_Voter(trial, order, cosine) for trial in sorted(trials, key=lambda t: t.plan.k)]
    groups: dict[tuple[int, int], list[_Voter]] = {}
    for voter in voters:
        groups.setdefault((voter.trial.plan.batch, voter.trial.delay), []).append(voter)
    passes = [
        (f"Neighbours, delay {d}", join.of_stream(rows, b, d), g) for (b, d), g in groups.items()
    ]
    held_out = None if labels.test is None else join.of_test(rows)
    passes += [("Neighbours, test", held_out, voters)] if held_out else []
    join.reserve([graph for _, graph, _ in passes])
    step = _ROWS_PER_TASK if all(trial.plan.built_in for trial in trials) else _ROWS_PER_CALL

    def gathered(graph: Graph, first: int, block: Block) -> list[_Neighbourhood]:
        cuts = [slice(start, start + step) for start in range(0, len(block.rows), step)]
        return list(
            pool.map(lambda cut: _Neighbourhood(block, cut, first, graph is held_out, labels), cuts)
        )

    for label, graph, active in passes:
        if all(voter.trial.error for voter in active):
            continue
        with progress(label, join.work(graph)) as task:
            for first, block in join.blocks(graph, task):
                parts = gathered(graph, first, block)
                for voter in active:
                    voter.vote(parts, pool)
                task.status = "" if graph is held_out else active[0].trial.status
