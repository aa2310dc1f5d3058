"""A head on a small synthetic stream, replayed in ways that an honest head cannot tell apart."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.core import loop
from evaluators.core.graphs import Searching, plans
from evaluators.core.guard import Arrays, Call, Guard, same
from evaluators.core.machine import checked_machine
from evaluators.core.queries import ONLINE, TEST
from evaluators.core.schedule import Schedule, Storage
from evaluators.core.stream import Stream
from evaluators.core.trial import Answers, Trial
from evaluators.heads.apart import copied, seeded
from evaluators.heads.spec import Recipe, resolve
from evaluators.options import Options
from evaluators.protocol import settled
from stream import InputError, Store, from_arrays
from stream.horizon import horizon
from stream.neighbours.budget import thread_pool
from stream.neighbours.settings import Search
from stream.orders import Order, OrderSpec
from stream.runtime.progress import Task

_ROWS, _BATCH, _DELAY = 240, 8, 3
_CHANGES = "predicting changes no state: predicting other rows first changes its answers"
_DIFFERS = "same result for a seed: two runs differ. Draw random numbers from its `seed`"
_DEPENDS = "rows independent: a row's prediction depends on the other rows of its block"


def _stream(seed: int, dim: int, classes: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Overlapping classes that arrive gradually, in bursts that tempt a head to cheat."""
    rng = np.random.default_rng(seed)
    arrived = 1 + np.arange(_ROWS // 3) * classes // (_ROWS // 4)
    y = np.repeat(rng.integers(np.minimum(arrived, classes)), 3)
    centres = rng.normal(size=(classes, dim)) * 2 / dim**0.5
    return (centres[y] + rng.normal(size=(_ROWS, dim))).astype(np.float32), y


class _Strict(Guard):
    """Asks a copy about every online call's rows again: after decoys, and among them."""

    def __init__(self) -> None:
        self.faults: set[str] = set()
        self._rng = np.random.default_rng(0)

    def _scrambled(self, arrays: Arrays) -> list[NDArray[Any]]:
        """Rows of the same kind and number, but others."""
        if len(arrays) == 1:
            return [np.asarray(self._rng.permuted(arrays[0], axis=1))]
        order = self._rng.permutation(len(arrays[0]))
        return [array[order] for array in arrays]

    def probe(self, call: Call, head: Any, arrays: Arrays, *, telling: bool = True) -> None:
        with copied(head, needed=False) as own:
            usual = np.array(call(own, *arrays))
            for _ in range(3):
                call(own, *self._scrambled(arrays))
            if not same(usual, call(own, *arrays)):
                self.faults.add(_CHANGES)
                return
            groups = np.arange(len(usual)) % _BATCH
            for kept in (groups == group for group in np.unique(groups)):
                mixed = self._scrambled(arrays)
                for decoys, real in zip(mixed, arrays, strict=True):
                    decoys[kept] = real[kept]
                if not same(usual[kept], call(own, *mixed)[kept]):
                    self.faults.add(_DEPENDS)

    def scores(self, call: Call, head: Any, arrays: Arrays, *, telling: bool = True) -> Any:
        self.probe(call, head, arrays)
        return call(head, *arrays)


@dataclass(frozen=True)
class _Bench:
    head: Recipe
    x: NDArray[np.float32]
    y: NDArray[np.int64]
    options: Options
    delay: int = 0
    tested: bool = False  # Whether the stream's own rows serve as a test split too.

    def run(self, guard: Guard | None = None) -> tuple[Trial, Answers]:
        """Each run finds the head's class and globals as the one before it did."""
        store, head = from_arrays(self.x, self.y), self.head
        if self.tested:
            store = Store({"train": store["train"], "test": store["train"]})
        options = settled(store, self.options, OrderSpec())
        stream = Stream(store, options, Order(), checked_machine(store, options))
        trial = Trial(
            head, Schedule(stream, head.batch, self.delay, Storage(), head.cost), head.seed or 0
        )
        with thread_pool(1) as pool, seeded(trial.seed), copied(head.target, needed=False):
            plan = next(iter(plans([trial], Searching(Search(), head.k, None), pool)), None)
            unseen = lambda *_: nullcontext(Task(1, lambda *_: None))  # noqa: E731
            answers = loop.run([trial], 1, plan, unseen, lambda: guard or Guard())[trial]
        if answers.error:
            raise InputError(answers.error)
        return trial, answers

    def predictions(self, **changes: Any) -> list[Any]:
        """The online ones, as labels."""
        trial, answers = replace(self, **changes).run()
        return [
            None if at < 0 else trial.stream.labels.classes[at] for at in answers.arrays[ONLINE]
        ]


def _merging_shows(bench: _Bench) -> bool:
    """Whether a sampled run differs from the whole one, on its sampled rows or in the end."""
    whole = replace(bench, tested=True).run()[1].arrays
    for count in (2, _ROWS // 16, _ROWS // 4):
        trial, own = replace(bench, tested=True, options=replace(bench.options, sample=count)).run()
        if not same(own.arrays[ONLINE], whole[ONLINE][trial.queries[0].rows]):
            return True
        if not same(own.arrays[TEST], whole[TEST]):
            return True
    return False


def _leaks(bench: _Bench, usual: list[Any], classes: int) -> bool:
    other_x, other_y = _stream(1, bench.x.shape[1], classes)
    for row in range(2 * _BATCH + 1, _ROWS, 37):
        cut = bench.predictions(x=bench.x[: row + 1], y=bench.y[: row + 1])
        learned = horizon(row, bench.head.batch, bench.delay)
        x = np.concatenate([bench.x[: row + 1], other_x[row + 1 :]])
        y = np.concatenate([bench.y[:learned], classes - 1 - other_y[learned:]])
        if not cut == bench.predictions(x=x, y=y)[: row + 1] == usual[: row + 1]:
            return True
    return False


def _faults(given: _Bench, classes: int) -> Iterator[str]:
    if given.head.offline:  # It has no horizon to pass, and is asked but once.
        first, again = (replace(given, tested=True).run()[1].arrays[TEST] for _ in range(2))
        yield from [] if same(first, again) else [_DIFFERS]
        return
    for batch, delay in ((1, 0), (_BATCH, _DELAY)):
        bench = replace(given, head=replace(given.head, batch=batch), delay=delay)
        if bench.predictions() != (usual := bench.predictions()):
            yield _DIFFERS
            return  # No other comparison would mean anything.
        plain, strict = replace(bench, head=replace(bench.head, block_rows=0)), _Strict()
        if plain.run(None if bench.head.form == "labels" else strict)[1].unlearned:
            yield "no unseen class: it predicts classes that it has not learned"
        yield from sorted(strict.faults)
        if _leaks(bench, usual, classes):
            yield "no leak: a prediction changes with later rows, or with labels not yet released"
        if bench.head.block_rows and plain.predictions() != usual:
            yield "blocks: learn_between differs from learning and predicting in turn"
        if bench.head.mergeable and _merging_shows(bench):
            yield "mergeable: learning two batches at once differs from learning them in turn"


def faults(head: object, dim: int, classes: int, **rules: Any) -> Iterator[tuple[str, list[str]]]:
    """For each combination of the head's values to tune, its name and the rules that it breaks."""
    (x, y), options = _stream(0, dim, classes), Options(threads=1, **rules)
    for recipe in resolve([head], options)[0]:
        yield recipe.name, list(dict.fromkeys(_faults(_Bench(recipe, x, y, options), classes)))
