"""The label -1: when it marks a row that has no label, and a store without those rows."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.store.columns import Coded
from stream.store.model import Store, coded_column, part_of, where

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


def labelled_rows(store: Store) -> Store:
    """The splits that a replay reads, without their rows of the label -1. Nothing is copied."""
    kept = {n: has_label(coded_column(store[n], "labels")) for n in REPLAYED if n in store}
    if not kept["train"].any():
        raise InputError(f"Every label in {where(store['train'])} is -1. Give it labelled rows.")
    return Store({n: part_of(store[n], own) for n, own in kept.items() if own.any()}, store.path)
