"""`sgd` at batch 1, a block at a time, in float32.

Row i of a block takes the step W <- keep W - s_i x_i', where s_i is its gradient times the rate. So
after j steps a row q scores

    keep^j W q + b - sum over i < j of keep^(j-1-i) (q . x_i) s_i.

The products with the opening W are one call to BLAS, and so are all the steps, at the end. Only the
sums are taken row by row. BLAS is always given as many rows, and only the opening classes, so later
rows and labels cannot change how a score is rounded.
"""

from typing import NamedTuple

import numpy as np

from evaluators.heads.interface import Codes, Rows, Table
from stream.kernels.scalars import bits_of, float_of, larger, smaller
from stream.runtime.compiler import compiled_loosely, inlined

_PADDED = 64
BLOCK_ROWS = (
    _PADDED - 1
)  # With no delay, a block's queries are its rows from the second on, and one more.
LEAST_EXPONENT = -60.0  # Any lower gives subnormal numbers, which CPUs multiply slowly.


class _Steps(NamedTuple):
    x: Rows  # (m, d)
    slopes: Rows  # (m, C): each step's s_i, and zero for the classes that came after it.
    biases: Rows  # (C,), which are always current.
    decays: Rows  # (m + 1,): keep^j.


@compiled_loosely
def _score(row: Rows, product: Rows, steps: _Steps, taken: int, out: Rows) -> None:
    """The scores of a row (d,) after `taken` steps, from its product with the opening weights."""
    x, slopes, biases, decays = steps
    for c in range(len(out)):
        out[c] = biases[c]
    decay = decays[taken]
    for c in range(len(product)):
        out[c] += decay * product[c]
    for first in range(0, taken, 4):  # Four at a time, which saves loads and stores of `out`.
        last = taken - 1
        a, b, e, f = (
            first,
            smaller(first + 1, last),
            smaller(first + 2, last),
            smaller(first + 3, last),
        )
        wa = wb = we = wf = np.float32(0)
        for i in range(len(row)):
            wa += row[i] * x[a, i]
            wb += row[i] * x[b, i]
            we += row[i] * x[e, i]
            wf += row[i] * x[f, i]
        wa, wb = wa * decays[last - a], wb * decays[last - b] * np.float32(b > a)
        we *= decays[last - e] * np.float32(e > b)
        wf *= decays[last - f] * np.float32(f > e)
        for c in range(len(out)):
            out[c] -= wa * slopes[a, c] + wb * slopes[b, c] + we * slopes[e, c] + wf * slopes[f, c]


@inlined
def _ordered(bits: np.int32) -> np.int32:
    """With negatives' bits flipped, floats order as integers do. It is its own inverse."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inlined
def peak(scores: Rows) -> np.float32:
    """The maximum, taken among integers, since only that vectorises."""
    top = np.int32(-(2**31))
    for c in range(len(scores)):
        top = larger(top, _ordered(bits_of(scores[c])))
    return float_of(_ordered(top))


@inlined
def _best(scores: Rows) -> np.int32:
    top, best = bits_of(peak(scores)), np.int32(len(scores))
    for c in range(len(scores)):
        best = smaller(best, np.int32(c if bits_of(scores[c]) == top else len(scores)))
    return best


@compiled_loosely
def _softmax(scores: Rows, factor: np.float32, out: Rows) -> None:
    """`factor` times the softmax. numba's exp does not vectorise, so this is 2^n times a series."""
    top, total, one = peak(scores), np.float32(0), np.float32(1)
    for c in range(len(scores)):
        power = larger(scores[c] - top, np.float32(LEAST_EXPONENT)) * np.float32(1 / np.log(2))
        whole = np.floor(power + np.float32(0.5))
        r, series = (power - whole) * np.float32(np.log(2)), one
        for term in range(7, 0, -1):
            series = one + series * r * np.float32(1 / term)
        out[c] = series * float_of(np.int32(np.int32(whole) + 127 << 23))
        total += out[c]
    for c in range(len(scores)):
        out[c] *= factor / total


@compiled_loosely
def _slope(scores: Rows, label: int, rate: np.float32, hinge: bool, out: Rows) -> None:
    """The rate times the loss's gradient, into `out`, which comes as zeros."""
    if hinge:
        true, scores[label] = scores[label], -np.inf
        rival = _best(scores)
        if not scores[rival] + np.float32(1) > true:
            return
        out[rival] = rate
    else:
        _softmax(scores, rate, out)
    out[label] -= rate


@compiled_loosely
def _walk(
    steps: _Steps,
    y: Codes,
    products: Rows,
    queries: tuple[Rows, Rows, Codes, bool],
    rates: Rows,
    hinge: bool,
    biased: bool,
    best: Codes,
    table: Rows,
) -> None:
    """Work out each row's step in turn, and answer each query after those that it may see."""
    (rows, their_products, visible, follow), met, r = queries, products.shape[1], 0
    scores = np.empty(len(steps.biases), np.float32)
    for j in range(len(y) + 1):
        while r < len(visible) and visible[r] == j:
            _score(rows[r], their_products[r], steps, j, scores[:met])
            best[r] = _best(scores[:met])
            for c in range(met if len(table) else 0):
                table[r, c] = scores[c]
            r += 1
        if j < len(y):
            if not (follow and j and y[j] < met):  # Or else it has just been scored, as a query.
                met = larger(met, y[j] + 1)
                _score(steps.x[j], products[j], steps, j, scores[:met])
            _slope(scores[:met], y[j], rates[j], hinge, steps.slopes[j])
            for c in range(met if biased else 0):
                steps.biases[c] -= steps.slopes[j, c]


def _products(rows: Rows, weights: Rows) -> Rows:
    """(n, d) and (C, d) -> (n or more, C)."""
    padded = np.zeros((-(-len(rows) // _PADDED), _PADDED, rows.shape[1]), np.float32)
    padded.reshape(-1, rows.shape[1])[: len(rows)] = rows
    return (padded @ weights.T).reshape(len(padded) * _PADDED, len(weights))


class Descent(NamedTuple):
    """A model in float32 that has room for a block's classes, and how it steps."""

    weights: Rows  # (C, d)
    biases: Rows  # (C,)
    biased: bool  # Whether those learn.
    opening: int  # The classes met before the block.
    rates: Rows  # For each row.
    keep: float
    hinge: bool


def step_through(
    model: Descent, x: Rows, y: Codes, queries: Rows, visible: Codes, scores: Table
) -> Codes:
    """As a learner's `learn_between`, for at most `BLOCK_ROWS` rows. It changes the model."""
    weights, opening = model.weights, model.weights[: model.opening]
    decays = np.float32(model.keep) ** np.arange(len(x) + 1, dtype=np.float32)
    steps = _Steps(x, np.zeros((len(x), len(weights)), np.float32), model.biases, decays)
    table = np.full((0 if scores is None else len(queries), len(weights)), -np.inf, np.float32)
    follow = np.array_equal(queries[: len(x) - 1], x[1:])
    if follow := follow and np.array_equal(visible, 1 + np.arange(len(queries))):
        products = _products(np.concatenate([x[:1], queries]), opening)
        theirs = products[1:]
    else:
        products, theirs = _products(x, opening), _products(queries, opening)
    asked, best = (queries, theirs, visible, follow), np.empty_like(visible)
    _walk(steps, y, products, asked, model.rates, model.hinge, model.biased, best, table)
    if scores is not None:
        scores[:, : len(weights)] = table
    if decays[-1] < 1:
        weights *= decays[-1]
    weights -= steps.slopes.T @ (x * decays[-2::-1, None])
    return best
