"""The stream in one order: its labels, its features, and what can be told from them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from evaluators.core.machine import Machine
from evaluators.core.scored_rows import ScoredRows
from evaluators.options import Options
from evaluators.retention import RetentionPoints, retention_points
from stream import Store
from stream.neighbours.digests import Digests
from stream.neighbours.graph import BLOCK_ROWS
from stream.orders import Order
from stream.rows import RowOptions, Segment, StreamRows
from stream.runtime.hashing import array_digest, digest_of
from stream.runtime.limits import MAX_CLASSES, check_limit
from stream.runtime.scratch import Scratch
from stream.store.features import Features, check_unchanged, row_spans
from stream.store.model import coded_into
from stream.views import StoreAddress, stream_rows

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Labels:
    """Labels as indices into the sorted `classes`: the smaller index is the smaller label."""

    classes: list[int] | list[str]
    learned: NDArray[np.int32]  # Of the warm-start rows, and then the stream's.
    warm: int
    test: NDArray[np.int32] | None

    @classmethod
    def read(cls, store: Store, scratch: Scratch, *, warm_start: bool) -> "Labels":
        """Of the whole stream, as it is stored."""
        splits = [store["pretrain"], store["train"]] if warm_start else [store["train"]]
        learned = sum(map(len, splits))
        if "test" in store:
            splits.append(store["test"])
        codes = scratch.empty((sum(map(len, splits)),), np.int32)
        values = coded_into(codes, splits, "labels")
        where, remedy = str(store.path or "The stream"), "Check that the labels are not ids."
        check_limit(where, len(values), "classes", MAX_CLASSES, remedy)
        test = codes[learned:] if "test" in store else None
        return cls(values.tolist(), codes[:learned], learned - len(store["train"]), test)

    @property
    def stream(self) -> NDArray[np.int32]:
        return self.learned[self.warm :]

    def of(self, split: str) -> NDArray[np.int32]:
        labels = self.test if split == "test" else self.stream
        assert labels is not None
        return labels

    def arranged(self, order: Order, rows: int) -> "Labels":
        """With the stream in that order, and cut after so many rows."""
        learned = self.learned[: self.warm + rows]
        if order.rows is not None:
            learned = np.append(learned[: self.warm], order.arranged(self.stream, rows))
        return Labels(self.classes, learned, self.warm, self.test)


def repeats(labels: NDArray[np.int32], lag: int) -> int:
    """How many rows have the label of the row `lag` before."""
    later, earlier = labels[lag:], labels[:-lag]
    steps = row_spans(len(later), 2**16)
    return sum(int(np.count_nonzero(later[step] == earlier[step])) for step in steps)


def mean_burst(labels: NDArray[np.int32] | None) -> float | None:
    """The mean length of a run of one label."""
    return None if labels is None else len(labels) / (len(labels) - repeats(labels, 1))


class Stream:
    """What the trials of one order share. The features are not touched until one needs them.

    `options` are settled. Another process gets a stream by opening the same store.
    """

    def __init__(
        self,
        store: Store,
        options: Options,
        order: Order,
        machine: Machine,
        stored: Labels | None = None,
    ) -> None:
        assert options.rows
        self.store, self.options, self.order, self.machine = store, options, order, machine
        stored = stored or Labels.read(store, machine.scratch, warm_start=options.warm_start)
        self.labels = stored.arranged(order, options.rows)
        self.rows, self.warm, self.total = options.rows, stored.warm, len(self.labels.learned)
        self.scored = ScoredRows.read(store, options, order, machine.scratch)
        self.points: RetentionPoints | None = None
        if options.test_every is not None:
            labels = self.labels.stream, stored.test
            self.points = retention_points(store, options, order, *labels)
        self._made: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        store = StoreAddress.of(self.store) if self.store.path else self.store
        return _reopened, (store, self.options, self.order, self.machine)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave the first trial that asked under this key."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    @cached_property
    def features(self) -> StreamRows:
        """They hold no label, and are all that the search is given."""
        options = RowOptions(
            warm_start=self.options.warm_start,
            restore_norms=bool(self.options.restore_norms),
            scale=self.options.scale == "online",
        )
        order = None if self.order.rows is None else self.order.rows[: self.rows]
        return stream_rows(self.store, options, self.machine.scratch, order)

    def test_on(self, x: NDArray[np.float32]) -> None:
        """Put these rows, whose labels are not known, in place of the test split."""
        segments = {**self.features.segments, "test": Segment(Features([x]), None, "The rows")}
        self.features = StreamRows(segments, self.features.options)
        self.labels = replace(self.labels, test=np.zeros(len(x), np.int32))

    @property
    def tasks(self) -> tuple[NDArray[np.int64], NDArray[np.int64] | None] | None:
        """Where its tasks end, and each test row's task if that can be told."""
        if self.points and len(self.points.task_ends):
            return self.points.task_ends, self.points.tasks
        return self.order.tasks_within(self.rows)

    @cached_property
    def digests(self) -> Digests:
        """Digests hold on to the rows that they have hashed, and an order's copy must not last."""
        machine = self.machine
        return (
            machine.digests if self.order.rows is None else Digests(machine.cache, machine.threads)
        )

    @cached_property
    def digest(self) -> str:
        """Of the features, the labels and the rules."""
        segments, points = self.features.segments.values(), self.points
        features = [self.digests.chain(one, len(one), BLOCK_ROWS)[-1] for one in segments]
        arrays: list[Any] = [self.labels.learned, self.labels.test]
        if points:
            arrays += [points.every, points.task_ends, points.tasks]
        rules = self.options.rules | {"batch": None, "score": None}  # Neither changes an answer.
        return digest_of(features, [*map(array_digest, arrays)], len(self.labels.classes), rules)

    def check_unchanged(self) -> None:
        """Raise if the stored features have changed since the run began."""
        for name, split in self.store.splits.items():
            if name in ("train", "test") or (name == "pretrain" and self.warm):
                check_unchanged(split.features)


def _reopened(
    store: Store | StoreAddress, options: Options, order: Order, machine: Machine
) -> Stream:
    return Stream(
        store.open() if isinstance(store, StoreAddress) else store, options, order, machine
    )
