"""Which rows and splits a replay can score, going by their labels."""

from typing import Any, NamedTuple

import numpy as np

from evaluators.core.stream import Labels
from evaluators.options import Options
from stream import InputError, Store
from stream.runtime.scratch import Scratch
from stream.store.features import row_spans
from stream.store.model import coded_column, where
from stream.store.unlabelled import (
    MINUS_ONE,
    REPLAYED,
    UNLABELLED,
    labelled_rows,
    usual_meaning,
)

_ROWS_AT_ONCE = 2**16


class Scorable(NamedTuple):
    store: Store
    labels: Labels
    warnings: list[str]  # Of what was left out.


def _without_test(store: Store, options: Options, remedy: str) -> Store:
    if options.ir or options.test_every or options.tasks:
        raise InputError(f"--ir, --test-every and --tasks need the test split. {remedy}")
    return Store({name: own for name, own in store.splits.items() if name != "test"}, store.path)


def _minus_one_is_no_label(store: Store, labels: Labels, said: str | None) -> bool:
    every: set[Any] = set(labels.classes)
    if "pretrain" in store and not labels.warm:  # Tuning may read it.
        every.update(coded_column(store["pretrain"], "labels").values.tolist())
    if every.isdisjoint(MINUS_ONE):
        return False
    if not (meaning := said or usual_meaning(every)):
        others = ", ".join(sorted(map(str, every.difference(MINUS_ONE)))[:5])
        raise InputError(
            f"In {store.path or 'the stream'}, the label -1 stands beside {others}, and may be a "
            "class or mark rows that have no label. Pass --minus-one class, or --minus-one "
            "unlabelled."
        )
    return meaning == UNLABELLED


def _learns_a_tested_class(labels: Labels) -> bool:
    tested = np.zeros(len(labels.classes), bool)
    tested[labels.test] = True
    spans = row_spans(len(labels.learned), _ROWS_AT_ONCE)
    return any(tested[labels.learned[span]].any() for span in spans)


def scorable(store: Store, options: Options, scratch: Scratch) -> Scorable:
    """The store without unlabelled rows, and without a test split that no head could get right."""

    def read() -> Labels:
        return Labels.read(store, scratch, warm_start=options.warm_start)

    if not options.test:
        store = _without_test(store, options, "Leave out --no-test.")
    labels, warnings = read(), []
    if _minus_one_is_no_label(store, labels, options.minus_one):
        whole, store = store, labelled_rows(store)
        counts = (
            f"{lost:,} of {len(split):,} in '{name}'"
            for name, split in whole.splits.items()
            if name in REPLAYED and (lost := len(split) - len(store.splits.get(name, ())))
        )
        warnings.append(
            f"Rows of the label -1 are unlabelled, and are neither learned nor scored: "
            f"{', '.join(counts)}. If -1 is a class, pass --minus-one class."
        )
        labels = read()
    if labels.test is not None and not _learns_a_tested_class(labels):
        tested, streamed = labels.classes[labels.test[0]], labels.classes[labels.stream[0]]
        cause = (
            f"No class of {where(store['test'])} occurs in the stream: it has "
            f"{tested!r}, and the stream {streamed!r}."
        )
        remedy = "Label both splits alike, or for unseen identities use score-identities."
        store = _without_test(store, options, f"{cause} {remedy}")
        warnings.append(f"{cause} So there is no IR. {remedy}")
        labels = read()
    if len(labels.classes) < 2:
        raise InputError(
            f"Every row of {where(store['train'])} has the label {labels.classes[0]!r}, so any "
            "head would be right. Check the column or the folders that gave the labels."
        )
    return Scorable(store, labels, warnings)
