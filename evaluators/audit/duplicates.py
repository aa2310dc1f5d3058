"""Rows whose stored features are those of a row that was learned before them.

Rows are compared by a 64-bit hash. The first few values of a row rule most rows out, so that the
rest of it is never read.
"""

from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.rows import read_only
from stream.runtime.compiler import compiled
from stream.store.features import Features

_FIRST_VALUES, _TABLE_BITS, _VALUES_AT_ONCE = 16, 24, 2**23
Rows = NDArray[np.int64]


@compiled
def _hashed(words: NDArray[Any], factors: NDArray[np.uint64], sign: int) -> NDArray[np.uint64]:
    hashes = np.empty(len(words), np.uint64)
    for i in range(len(words)):
        total = np.uint64(0)
        for j in range(len(factors)):
            total += factors[j] * np.uint64(0 if words[i, j] == sign else words[i, j])  # -0 is 0.
        hashes[i] = total
    return hashes


def _hashes(rows: NDArray[Any], factors: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Of the first len(factors) values of each row (n, d)."""
    words = read_only(np.require(rows, requirements="A").view(f"u{rows.itemsize}"))
    return _hashed(words, factors, 1 << (8 * rows.itemsize - 1))


def shared_rows(few: Features, many: Features, rows: int, pool: Executor) -> tuple[Rows, Rows]:
    """The rows of `few` that are among the first `rows` of `many`, and those rows of `many`.

    Only the hashes of `few` are held.
    """
    factors = np.random.default_rng(0).integers(2**64, size=few.shape[1], dtype=np.uint64)
    step = max(1, _VALUES_AT_ONCE // few.shape[1])

    def slots(block: NDArray[Any]) -> Rows:
        return (_hashes(block, factors[:_FIRST_VALUES]) >> (64 - _TABLE_BITS)).view(np.int64)

    table, hashes, numbers = np.zeros(2**_TABLE_BITS, bool), [], []
    for start in range(0, len(few), step):
        with np.errstate(over="ignore"):
            block = (given := few[start : start + step]).astype(many.dtype, copy=False)
        storable = (
            np.arange(len(block)) if block is given else np.flatnonzero((block == given).all(1))
        )
        table[slots(block)] = True
        hashes.append(_hashes(block, factors)[storable])
        numbers.append(start + storable)
    wanted, which = np.unique(np.concatenate(hashes), return_inverse=True)
    found = np.zeros(len(wanted), bool)

    def search(start: int) -> Rows:
        block = many[start : min(start + step, rows)]
        likely = np.flatnonzero(table[slots(block)])
        ours = _hashes(block[likely], factors)
        places = wanted.searchsorted(ours).clip(max=len(wanted) - 1)
        found[places[same := wanted[places] == ours]] = True
        return np.asarray(start + likely[same])

    of_many = list(pool.map(search, range(0, rows, step))) if len(wanted) else [numbers[0]]
    return np.concatenate(numbers)[found[which]], np.concatenate(of_many)
