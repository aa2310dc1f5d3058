"""Runs heads over the stream and the test split. Only this file pairs labels with neighbours."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluators.choosing import Chooser
from evaluators.heads.interface import NONE, LabelRule, NeighbourRule, Neighbours
from evaluators.heads.specs import Head
from evaluators.metrics import OnlineAccuracy
from evaluators.protocol import Protocol
from stream import Store
from stream.compiled import compiled
from stream.horizon import horizons
from stream.neighbours.graph import BLOCK_ROWS, Graph, Join
from stream.progress import Task, progress
from stream.store.columns import joined
from stream.store.model import coded_column
from stream.view import read_only


@dataclass(frozen=True)
class Labels:
    """Labels as indices into the sorted `classes`: the smaller index is the smaller label."""

    classes: list[int] | list[str]
    learned: NDArray[np.int32]  # Warm-start rows, then the replayed rows of the stream.
    stream: NDArray[np.int32]
    test: NDArray[np.int32] | None

    @classmethod
    def read(cls, store: Store, protocol: Protocol) -> "Labels":
        names = ["pretrain"] * protocol.warm_start + ["train"] + ["test"] * ("test" in store)
        values, codes = joined(coded_column(store[name], "labels") for name in names)
        warm = len(store["pretrain"]) if protocol.warm_start else 0
        learned = codes[: warm + protocol.rows]
        test = codes[warm + len(store["train"]) :] if "test" in store else None
        return cls(values.tolist(), learned, learned[warm:], test)

    @property
    def warm_rows(self) -> int:
        return len(self.learned) - len(self.stream)


class Trial:
    """One head at one delay: its predictions, and its accuracy so far."""

    def __init__(self, head: Head, delay: int, protocol: Protocol, labels: Labels) -> None:
        self.head, self.delay, self.batch = head, delay, protocol.batch
        self.online = np.empty(protocol.rows, np.int32)
        self.test = None if labels.test is None else np.empty(len(labels.test), np.int32)
        self.accuracy = OnlineAccuracy(protocol.rows, protocol.unscored)
        self.seconds = 0.0
        self._truth = labels.stream

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started

    def horizons(self, start: int, rows: int) -> NDArray[np.int64]:
        return horizons(start, min(start + rows, len(self.online)), self.batch, self.delay)

    def record(self, start: int, predictions: NDArray[np.int32]) -> None:
        rows = slice(start, start + len(predictions))
        self.online[rows] = predictions
        self.accuracy.add(predictions == self._truth[rows])


def run_label_rule(trial: Trial, rule: LabelRule, labels: Labels) -> None:
    with trial.timed():
        after = rule.after_each(labels.learned)[labels.warm_rows :]
        for start in range(0, len(trial.online), BLOCK_ROWS):
            trial.record(start, after[trial.horizons(start, BLOCK_ROWS)])
        if trial.test is not None:
            trial.test[:] = after[-1]


class _Voter:
    """A neighbour rule's trial, with its choice among candidates."""

    def __init__(self, trial: Trial, rule: NeighbourRule) -> None:
        self.trial, self._rule = trial, rule
        self._chooser = Chooser(rule.choice) if rule.choice else None

    def on_stream(self, start: int, neighbours: Neighbours, truth: NDArray[np.int32]) -> None:
        candidates = self._rule.vote(neighbours)
        predictions = candidates[:, 0]
        if self._chooser:
            self._chooser.record(candidates, truth[start : start + len(candidates)])
            predictions = self._chooser.pick(
                candidates, self.trial.horizons(start, len(candidates))
            )
        self.trial.record(start, predictions)

    def on_test(self, start: int, neighbours: Neighbours) -> None:
        candidates = self._rule.vote(neighbours)
        predictions = candidates[:, 0]
        if self._chooser:
            everything = np.full(len(candidates), len(self.trial.online))
            predictions = self._chooser.pick(candidates, everything)
        assert self.trial.test is not None
        self.trial.test[start : start + len(predictions)] = predictions


@compiled
def _gathered(labels: NDArray[np.int32], rows: NDArray[np.int32]) -> NDArray[np.int32]:
    """The labels of `rows` (n, k), and NONE for row -1."""
    found = np.empty(rows.shape, np.int32)
    flat_rows, flat = rows.reshape(-1), found.reshape(-1)
    for i in range(len(flat)):
        row = np.uint32(flat_rows[i])
        flat[i] = labels[row] if row < len(labels) else NONE
    return found


def run_neighbour_rules(trials: list[Trial], join: Join, labels: Labels, batch: int) -> None:
    """One pass over each graph serves all the heads that use it."""
    voters = [_Voter(t, t.head.rule) for t in trials if isinstance(t.head.rule, NeighbourRule)]
    rows = len(labels.stream)
    delays = dict.fromkeys(voter.trial.delay for voter in voters)
    stream_graphs = {delay: join.of_stream(rows, batch, delay) for delay in delays}
    test_graphs = [] if labels.test is None else [join.of_test(rows)]
    join.reserve([*stream_graphs.values(), *test_graphs])

    def neighbourhoods(graph: Graph, task: Task) -> Iterator[tuple[int, Neighbours]]:
        for start, block in join.blocks(graph, task):
            found = (
                _gathered(labels.learned, np.ascontiguousarray(block.rows)),
                np.ascontiguousarray(block.distances),
            )
            yield start, Neighbours(*map(read_only, found))

    for delay, graph in stream_graphs.items():
        active = [voter for voter in voters if voter.trial.delay == delay]
        with progress(f"Delay {delay}", join.work(graph)) as task:
            for start, neighbours in neighbourhoods(graph, task):
                for voter in active:
                    with voter.trial.timed():
                        voter.on_stream(start, neighbours, labels.stream)
                if (first := active[0].trial).accuracy.scored:
                    a_t = first.accuracy.correct / first.accuracy.scored
                    task.status = f"{first.head.name} a_t {a_t:.4f}"
    for graph in test_graphs:
        with progress("Test", join.work(graph)) as task:
            for start, neighbours in neighbourhoods(graph, task):
                for voter in voters:
                    with voter.trial.timed():
                        voter.on_test(start, neighbours)
