"""The running mean of the learned rows and their spread, by which `lr=auto` sees every row.

`moments` (d + 2,) is float64: the mean, the number of rows, and their summed squared distance from
the mean. A row is seen as its difference from the mean, over the root-mean-square distance.

Incoming rows are seen through the moments before them, as they were when they were predicted. So a
row far from all others would take a huge step. Its damping, the old spread over the new, bars it.
"""

import numpy as np

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.prototypes import Doubles
from stream.kernels.scalars import larger, smaller
from stream.runtime.compiler import compiled_loosely, inlined

_FARTHEST = 1e15  # So that the product of two such values fits float32.


@inlined
def _spread(moments: Doubles) -> float:
    """The mean squared distance."""
    return float(moments[-1] / larger(moments[-2], 1.0))


@compiled_loosely
def centre(x: Rows, moments: Doubles, out: Rows) -> None:
    """Rows (n, d) as they are seen, which is as zeros until two different ones are learned."""
    factor = 1 / np.sqrt(_spread(moments)) if moments[-1] > 0 else 0.0
    for r in range(len(x)):
        row, seen = x[r], out[r]
        for i in range(len(row)):
            seen[i] = larger(smaller((row[i] - moments[i]) * factor, _FARTHEST), -_FARTHEST)


@compiled_loosely
def admit(x: Rows, before: Doubles, after: Doubles, out: Rows) -> float:
    """Fill `after` with the moments once x is added, and `out` with x as seen. Returns the damping.

    Moments with no spread show nothing, so they give way to the new ones at once.
    """
    for i in range(len(before)):
        after[i] = before[i]
    for r in range(len(x)):
        row, share, squared = x[r], 1 / (after[-2] + 1), 0.0
        for i in range(len(row)):
            step = row[i] - after[i]
            after[i] += step * share
            squared += step * step
        after[-1] += squared * (1 - share)
        after[-2] += 1
    for i in range(0 if before[-1] > 0 else len(before)):
        before[i] = after[i]
    centre(x, before, out)
    return _spread(before) / _spread(after) if after[-1] > 0 else 1.0


@compiled_loosely
def admit_each(
    x: Rows, queries: Rows, visible: Codes, moments: Doubles
) -> tuple[Rows, Rows, Doubles]:
    """Add rows one by one. Returns them and the queries as each is seen, and the rows' dampings."""
    rows, asked, dampings = np.empty_like(x), np.empty_like(queries), np.empty(len(x))
    after, r = np.empty_like(moments), 0
    for j in range(len(x)):
        dampings[j] = admit(x[j : j + 1], moments, after, rows[j : j + 1])
        for i in range(len(after)):
            moments[i] = after[i]
        while r < len(visible) and visible[r] == j + 1:
            centre(queries[r : r + 1], moments, asked[r : r + 1])
            r += 1
    return rows, asked, dampings
