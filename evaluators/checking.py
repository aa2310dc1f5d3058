"""`check_head`: replays a small synthetic stream in ways that an honest head cannot tell apart."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Replaying
from evaluators.protocol import resolve_protocol
from stream import InputError, from_arrays
from stream.errors import whole_number
from stream.runtime.progress import log

if TYPE_CHECKING:
    from evaluators.driver.trial import Trial
    from evaluators.heads.plans import Plan

_ROWS, _BATCH, _DELAY = 240, 8, 3
Call = Callable[..., Any]
Arrays = tuple[NDArray[Any], ...]


def _stream(seed: int, dim: int, classes: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Overlapping classes that arrive gradually, in bursts that tempt a head to cheat."""
    rng = np.random.default_rng(seed)
    arrived = 1 + np.arange(_ROWS // 3) * classes // (_ROWS // 4)
    y = np.repeat(rng.integers(np.minimum(arrived, classes)), 3)
    centres = rng.normal(size=(classes, dim)) * 2 / dim**0.5
    return (centres[y] + rng.normal(size=(_ROWS, dim))).astype(np.float32), y


def _scrambled(arrays: Arrays, rng: np.random.Generator) -> Arrays:
    """Rows of the same kind and number, but others."""
    if len(arrays) == 1:
        return (np.asarray(rng.permuted(arrays[0], axis=1)),)
    order = rng.permutation(len(arrays[0]))
    return tuple(array[order] for array in arrays)


def _after_decoys(predict: Call) -> Call:
    rng = np.random.default_rng(0)

    def call(*arrays: NDArray[Any]) -> Any:
        for _ in range(3):
            predict(*_scrambled(arrays, rng))
        return predict(*arrays)

    return call


def _among_decoys(predict: Call) -> Call:
    """Predicts a few rows at a time, in their own places, so that rounding stays as it was."""
    rng = np.random.default_rng(0)

    def call(*arrays: NDArray[Any]) -> Any:
        groups, output = np.arange(len(arrays[0])) % _BATCH, None
        for group in np.unique(groups):
            kept, mixed = groups == group, _scrambled(arrays, rng)
            for decoys, real in zip(mixed, arrays, strict=True):
                decoys[kept] = real[kept]
            answer = np.asarray(predict(*mixed))
            output = answer.copy() if output is None else output
            output[kept] = answer[kept]
        return output

    return call


class _Wrapped:
    """A learner whose `predict` goes through `wrap`, and which is always run batch by batch."""

    def __init__(self, head: Any, wrap: Callable[[Call], Call]) -> None:
        self._head, self.learn, self.predict = head, head.learn, wrap(head.predict)

    def use_past(self, past: Any) -> None:
        if isinstance(self._head, Replaying):
            self._head.use_past(past)


def _wrapped(plan: "Plan", wrap: Callable[[Call], Call]) -> "Plan":
    from evaluators.heads.interface import Neighbours
    from stream.rows import read_only

    def build(seed: int) -> Any:
        head = plan.build(seed)
        if plan.kind == "vote":
            vote = wrap(lambda *arrays: head.vote(Neighbours(*map(read_only, arrays))))
            return SimpleNamespace(vote=lambda neighbours: vote(*neighbours))
        if plan.kind == "learner":
            return _Wrapped(head, wrap)
        return wrap(head) if plan.kind == "rule" else head

    return replace(plan, build=build, gradient=False)


@dataclass(frozen=True)
class _Bench:
    plan: "Plan"
    x: NDArray[np.float32]
    y: NDArray[np.int64]
    metric: str

    def trial(self, batch: int, delay: int, **changes: Any) -> tuple["Trial", list[Any]]:
        """The trial, and its predictions as labels."""
        from evaluators.driver.labels import Labels
        from evaluators.driver.resources import Resources
        from evaluators.driver.running import Job
        from evaluators.driver.trial import Trial

        bench = replace(self, **changes)
        store, plan = from_arrays(bench.x, bench.y), replace(bench.plan, batch=batch)
        protocol = resolve_protocol(store, None, metric=self.metric)
        labels = Labels.read(store, protocol)
        trial = Trial(plan, delay, plan.seed or 0, protocol, labels)
        Job(store, protocol, labels, max(plan.k, 1), Resources()).run([trial])
        if trial.error:
            raise InputError(trial.error)
        return trial, [None if index < 0 else labels.classes[index] for index in trial.online]


def _leaks(bench: _Bench, batch: int, delay: int, usual: list[Any], classes: int) -> bool:
    other_x, other_y = _stream(1, bench.x.shape[1], classes)
    for row in range(2 * _BATCH + 1, _ROWS, 37):
        trial, cut = bench.trial(batch, delay, x=bench.x[: row + 1], y=bench.y[: row + 1])
        horizon = int(trial.horizons(row, 1)[0])
        x = np.concatenate([bench.x[: row + 1], other_x[row + 1 :]])
        y = np.concatenate([bench.y[:horizon], classes - 1 - other_y[horizon:]])
        if not cut == bench.trial(batch, delay, x=x, y=y)[1][: row + 1] == usual[: row + 1]:
            return True
    return False


def _faults(bench: _Bench, classes: int) -> Iterator[str]:
    for batch, delay in ((1, 0), (_BATCH, _DELAY)):
        trial, usual = bench.trial(batch, delay)
        if trial.unlearned:
            yield "no unseen class: it predicts classes that it has not learned"
        if bench.trial(batch, delay)[1] != usual:
            yield "same result for a seed: two runs differ. Draw random numbers from its `seed`"
            return  # No other comparison would mean anything.
        plain, after, among = (
            bench.trial(batch, delay, plan=_wrapped(bench.plan, wrap))[1]
            for wrap in (lambda predict: predict, _after_decoys, _among_decoys)
        )
        if after != plain:
            yield "predicting changes no state: predicting other rows first changes its answers"
        elif among != plain:
            yield "rows independent: a row's prediction depends on the other rows of its block"
        if _leaks(bench, batch, delay, usual, classes):
            yield "no leak: a prediction changes with later rows, or with labels not yet released"


@contextmanager
def _quiet() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


def check_head(head: object, *, dim: int = 16, classes: int = 6, metric: str = "cosine") -> None:
    """Raise `InputError`, naming each rule of the protocol that `head` is seen to break.

    `head` is anything that `replay` takes. It meets rows of `dim` columns in `classes` classes.

    >>> check_head("ncm")
    """
    from evaluators.heads.loading import HeadFiles
    from evaluators.heads.plans import USUAL_K, plans_for

    x, y = _stream(0, whole_number("dim", dim, 1), whole_number("classes", classes, 2))
    protocol = resolve_protocol(from_arrays(x, y), None, metric=metric)
    for plan in plans_for(head, protocol, USUAL_K, HeadFiles()):
        with _quiet():
            faults = dict.fromkeys(_faults(_Bench(plan, x, y, metric), classes))
        if faults:
            raise InputError(f"'{plan.name}' fails:" + "".join(f"\n- {fault}." for fault in faults))
