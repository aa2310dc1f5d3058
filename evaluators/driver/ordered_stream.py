"""The stream in one order: its rows, their labels, and what is scored of them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.labels import Labels, Released, arrival_codes
from evaluators.driver.places import Places
from evaluators.driver.scored_rows import ScoredRows
from evaluators.driver.storage import Storage
from evaluators.protocol import Protocol
from evaluators.retention import RetentionPoints, retention_points
from stream import Store
from stream.orders import Order
from stream.rows import RowOptions, StreamRows
from stream.runtime.scratch import Scratch
from stream.store.features import check_unchanged
from stream.views import StoreAddress, stream_rows

_CLASS_ORDERED = 0.6  # Two tasks give 0.75, and a shuffled stream 0.
_ROWS_TO_JUDGE = 2**16


class OrderedStream:
    """Making one checks its settings. The features are not touched until a pass needs `rows`."""

    def __init__(
        self, store: Store, protocol: Protocol, order: Order, stored: Labels, scratch: Scratch
    ) -> None:
        self.store, self.protocol, self.order, self.scratch = store, protocol, order, scratch
        self.labels = stored.arranged(order, protocol.rows)
        self.places = Places.of(protocol)
        self.scored = ScoredRows.read(store, protocol, order, scratch)
        self.points: RetentionPoints | None = None
        if protocol.test_every is not None:
            first_rows = arrival_codes(self.labels.stream, len(stored.classes)).first_rows()
            self.points = retention_points(store, protocol, order, stored.test, first_rows)
        self._released: dict[Storage, Released] = {}

    @classmethod
    def read(
        cls, store: Store, protocol: Protocol, order: Order, scratch: Scratch
    ) -> "OrderedStream":
        stored = Labels.read(store, scratch, warm_start=protocol.warm_start)
        return cls(store, protocol, order, stored, scratch)

    @cached_property
    def rows(self) -> StreamRows:
        """The features alone. This is all that the search is given."""
        rules = self.protocol
        options = RowOptions(
            warm_start=rules.warm_start,
            restore_norms=rules.restore_norms,
            scale=rules.scale == "online",
        )
        order = None if self.order.rows is None else self.order.rows[: rules.rows]
        return stream_rows(self.store, options, self.scratch, order)

    @cached_property
    def short_labels(self) -> Labels:
        """`labels`, in 16 bits if they fit, which are quicker to fetch and to vote on."""
        if len(self.labels.classes) > np.iinfo(np.int16).max:
            return self.labels
        short = self.scratch.empty(self.labels.learned.shape, np.int16)
        short[:] = self.labels.learned
        return replace(self.labels, learned=short)

    def released(self, storage: Storage) -> Released:
        which = Storage(labelled=storage.labelled).with_seed(storage.seed)
        if which not in self._released:
            self._released[which] = which.released(self.labels)
        return self._released[which]

    @cached_property
    def class_ordered(self) -> bool:
        """Whether the rows come class by class: a row's class tells most of where it lies."""
        labels = self.labels.stream[:: -(-self.protocol.rows // _ROWS_TO_JUDGE)]
        sizes, places = np.bincount(labels), np.arange(float(len(labels)))
        classes = np.count_nonzero(sizes)
        if not 1 < classes <= len(labels) // 2:
            return False
        middles = np.bincount(labels, places) / sizes.clip(1)
        within = np.square(places - middles[labels]).sum() / (len(labels) - classes)
        return bool(1 - within / places.var(ddof=1) > _CLASS_ORDERED)

    @cached_property
    def first_rows(self) -> NDArray[np.int64]:
        """By class, its first learned row."""
        return self.released(Storage()).arrival.first_rows()

    def check_unchanged(self) -> None:
        """Raise if the stored features have changed since the run began."""
        for name in (
            ("pretrain", "train", "test") if self.protocol.warm_start else ("train", "test")
        ):
            if name in self.store:
                check_unchanged(self.store[name].features)

    def address(self) -> "StreamAddress":
        return StreamAddress(StoreAddress.of(self.store), self.protocol, self.order)


@dataclass(frozen=True)
class StreamAddress:
    """How a cluster's worker opens the same stream."""

    store: StoreAddress
    protocol: Protocol
    order: Order

    def open(self, scratch: Scratch) -> OrderedStream:
        return OrderedStream.read(self.store.open(), self.protocol, self.order, scratch)

    def rows(self, scratch: Scratch) -> StreamRows:
        return self.open(scratch).rows
