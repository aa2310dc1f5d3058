"""What a join will take, from short searches at two places in the stream.

Each place gives three times: to get ready there (an approximate join fits and fills its lists), to
start any batch (it reads the learned rows), and for each query. Each is taken to follow a power of
the horizon.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from stream.neighbours.budget import INTERPRETER
from stream.neighbours.graph import Graphs
from stream.neighbours.interface import Queries
from stream.neighbours.join import Join
from stream.neighbours.sample import sample_size

_FURTHEST = 2**21
_FEW = 192
# Lists are searched at their true pace only when many queries share each.
_FIRST_TRY = {"exact": 2048, "approx": 32_768}
_STEEPEST = {"exact": 1.0, "approx": 0.7}
_ENOUGH_SECONDS = 1.0


class Forecast(NamedTuple):
    """A join's time, and the bytes that it takes of memory, of the cache and of scratch space."""

    seconds: float
    memory: int
    cache: int
    scratch: int


def _seconds(join: Join, queries: Queries, start: int, rows: int) -> float:
    started = time.perf_counter()
    with join.searching():
        for _ in join.searcher.pieces(queries, start, start + rows, lambda _: None):
            pass
    return time.perf_counter() - started


def _times(join: Join, queries: Queries, row: int) -> list[float]:
    """Within a third past `row`: the seconds to get ready, for a batch, and for a query."""
    first, batch = (_seconds(join, queries, row + at * _FEW, _FEW) for at in range(2))
    row, end, rows = row + 2 * _FEW, row + row // 3, _FIRST_TRY[join.search.mode]
    while True:
        rows = min(rows, end - row)
        taken = _seconds(join, queries, row, rows)
        row += rows
        if taken > max(_ENOUGH_SECONDS, 3 * batch) or end - row < 2 * rows:
            break
        rows *= 4
    each = max(taken - batch, taken / 4) / (rows - _FEW)
    return [max(first - batch, 1e-4), max(batch - _FEW * each, 1e-4), each]


def _audit_seconds(join: Join, graphs: Graphs, row: int) -> float:
    """The audit's time, from an exact search of as many rows as it samples among a few rows."""
    memory, started = join.inputs.learned, time.perf_counter()
    values = memory.read(0, min(sample_size(graphs), row))
    with join.searching():
        join.exact.engine(values, np.linspace(0, row, len(values)).astype(np.int64), join.k)
    return (time.perf_counter() - started) / row * (join.inputs.warm_rows + graphs.wanted.rows)


def _total_seconds(join: Join, passes: list[Graphs]) -> float:
    stream, warm = passes[0], join.inputs.warm_rows
    queries = stream.queries(tuple(range(len(stream.each))))
    _seconds(join, queries, 0, min(stream.rows, _FEW))  # It loads the compiled code.
    if stream.rows < 2**14:
        return _seconds(join, queries, 0, stream.rows) * len(passes)
    # Lists are fitted at about the powers of two, and are of their mean length halfway between.
    far = 3 * 2 ** int(math.log2(min(stream.rows, _FURTHEST))) // 4
    total, mode = 0.0, join.search.mode
    if mode == "approx":
        _seconds(join, queries, far // 2, _FEW)
    near, measured = (np.array(_times(join, queries, row)) for row in (far // 4, far))
    powers = np.log(measured / near) / np.log((warm + far) / (warm + far // 4))
    steepest = [1, 1, _STEEPEST[mode]]

    def at(rows: float) -> list[float]:
        linear = mode == "exact" and rows > warm + far
        return list(measured * (rows / (warm + far)) ** (1 if linear else powers.clip(0, steepest)))

    for graphs in passes:
        if not (gaps := join.gaps(graphs)):
            continue
        learned = warm + graphs.wanted.rows
        for gap in gaps:
            rows = gap.stop - gap.start
            middle = learned if graphs.held_out else warm + (gap.start + gap.stop) / 2
            ready, batch, each = at(middle)
            batches = rows / join.searcher.batch_rows(int(middle), len(gap.lacking))
            epochs = 0 if graphs.held_out else rows / middle / math.log(2)
            total += rows * each + (batches + epochs) * batch + epochs * ready
        if mode == "approx":
            total += _audit_seconds(join, graphs, far // 4)
    return total


def estimate(join: Join, passes: list[Graphs]) -> Forecast:
    """What searching the blocks that are not cached yet will take. Nothing is saved."""
    blocks, working = join.disk(passes)
    learned, graphs = join.inputs.warm_rows + passes[0].rows, len(passes[0].each)
    seconds = _total_seconds(join, passes) if blocks else 0.0
    memory = INTERPRETER + (join.searcher.bytes_held(learned, graphs) if blocks else 0)
    return Forecast(seconds, min(memory, join.place.memory), blocks if join.cache else 0, working)
