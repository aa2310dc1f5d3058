"""The label -1: when it marks a row that has no label, and a store without those rows."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.store.columns import Coded
from stream.store.features import ChosenRows, Features
from stream.store.model import Pieces, Split, Store, coded_column, where

MEANINGS = UNLABELLED, CLASS = "unlabelled", "class"
MINUS_ONE = -1, "-1"  # The second is how it stands among labels of text.
REPLAYED = "pretrain", "train", "test"


def usual_meaning(labels: Collection[Any]) -> str | None:
    """What -1 is among these distinct labels, or None if it could be either.

    As in scikit-learn, it marks no label among 0, 1, 2 and so on. Beside 1 alone, or beside other
    negative numbers, it is a class. -1, 0 and 1 may be three classes, or two and no label.
    """
    others = set(labels).difference(MINUS_ONE)
    if len(others) == len(labels) or others == {1}:
        return CLASS
    if any(isinstance(label, str) for label in others):
        return None
    if min(others, default=0) < 0:
        return CLASS
    return None if others == {0, 1} or len(others) == 1 else UNLABELLED


def has_label(labels: Coded) -> NDArray[np.bool_]:
    return np.array([value not in MINUS_ONE for value in labels.values.tolist()])[labels.codes]


def _labelled(split: Split) -> Split | None:
    """None if no row has a label."""
    kept = has_label(coded_column(split, "labels"))
    if kept.all() or not kept.any():
        return split if kept.all() else None

    def pieces(name: str) -> Pieces:
        start = 0
        for piece in split._pieces(name):
            values = piece.decoded() if isinstance(piece, Coded) else piece
            if len(own := values[kept[start : start + len(values)]]):
                yield own
            start += len(values)

    rows = np.flatnonzero(kept)
    features = Features([ChosenRows(split.features, rows)])
    return replace(split, features=features, _pieces=pieces, _stored_rows=rows)


def labelled_rows(store: Store) -> Store:
    """The splits that a replay reads, without their rows of the label -1. Nothing is copied."""
    splits = {name: _labelled(store[name]) for name in REPLAYED if name in store}
    if splits["train"] is None:
        raise InputError(f"Every label in {where(store['train'])} is -1. Give it labelled rows.")
    return Store({name: split for name, split in splits.items() if split is not None}, store.path)
