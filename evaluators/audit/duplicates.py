"""Test rows whose stored features are those of a learned row.

Rows are compared by a 64-bit hash. The first few values of a row rule most rows out, so that the
rest of it is never read.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.rows import read_only
from stream.runtime.compiler import compiled
from stream.store.features import Features

_FIRST_VALUES, _TABLE_BITS, _VALUES_AT_ONCE = 16, 24, 2**23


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


def _found_in(learned: Features, rows: int, test: Features, pool: Executor) -> NDArray[np.bool_]:
    factors = np.random.default_rng(0).integers(2**64, size=test.shape[1], dtype=np.uint64)
    step = max(1, _VALUES_AT_ONCE // test.shape[1])

    def slots(block: NDArray[Any]) -> NDArray[np.int64]:
        return (_hashes(block, factors[:_FIRST_VALUES]) >> (64 - _TABLE_BITS)).view(np.int64)

    table, hashes, storable = np.zeros(2**_TABLE_BITS, bool), [], []
    for start in range(0, len(test), step):
        with np.errstate(over="ignore"):
            block = (given := test[start : start + step]).astype(learned.dtype, copy=False)
        storable.append(np.full(len(block), True) if block is given else (block == given).all(1))
        table[slots(block)] = True
        hashes.append(_hashes(block, factors))
    wanted, which = np.unique(np.concatenate(hashes), return_inverse=True)
    found = np.zeros(len(wanted), bool)

    def search(start: int) -> None:
        block = learned[start : min(start + step, rows)]
        ours = _hashes(block[table[slots(block)]], factors)
        places = wanted.searchsorted(ours).clip(max=len(wanted) - 1)
        found[places[wanted[places] == ours]] = True

    list(pool.map(search, range(0, rows, step)))
    return np.asarray(found[which] & np.concatenate(storable))


def count_duplicates(
    learned: Sequence[tuple[Features, int]], test: Features, pool: Executor
) -> int:
    """`learned` gives each split that is learned, and how many of its rows."""
    return int(np.any([_found_in(*split, test, pool) for split in learned], axis=0).sum())
