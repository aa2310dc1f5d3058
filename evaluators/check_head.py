"""`check_head`: replays a small synthetic stream in ways that an honest head cannot tell apart."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import Neighbours, Replaying, is_mergeable, takes_neighbours
from evaluators.heads.spec import ResolvedHead, resolve
from evaluators.options import ProtocolOptions
from evaluators.protocol import Protocol, resolve_protocol
from stream import InputError, Store, from_arrays
from stream.errors import whole_number
from stream.horizon import horizon
from stream.neighbours.settings import Search
from stream.orders import Order, OrderSpec
from stream.runtime.progress import log

if TYPE_CHECKING:  # The driver imports numba, which `--help` must not wait for.
    from evaluators.driver.trial import Predictions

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


def _through(wrap: Callable[[Call], Call], method: Call) -> Call:
    """A learner's `predict` or `scores`. A hybrid's neighbours go wherever their rows go."""
    if not takes_neighbours(method):
        return wrap(method)
    call = wrap(lambda x, *near: method(x, neighbours=near))
    return lambda x, neighbours: call(x, *neighbours)


class _Wrapped:
    """A learner whose answers go through `wrap`, and which is always run batch by batch."""

    def __init__(self, head: Any, wrap: Callable[[Call], Call], *, scored: bool) -> None:
        self._head, self.learn, self.predict = head, head.learn, _through(wrap, head.predict)
        self.scores = _through(wrap, head.scores) if scored else None

    def use_past(self, past: Any, capacity: int | None) -> None:
        if isinstance(self._head, Replaying):
            self._head.use_past(past, capacity)


def _wrapped(resolved: ResolvedHead, wrap: Callable[[Call], Call], *, scored: bool) -> ResolvedHead:
    """The same head, but with every prediction made through `wrap`, and its scores if `scored`."""
    from evaluators.driver.voter import scores_of_rule
    from stream.rows import read_only

    def build(seed: int) -> Any:
        head = resolved.build(seed)
        if resolved.kind == "vote":
            vote = wrap(lambda *arrays: head.vote(Neighbours(*map(read_only, arrays))))
            return SimpleNamespace(vote=lambda neighbours: vote(*neighbours), ranking=head.ranking)
        if resolved.kind == "rule":
            rule: Any = partial(wrap(head))
            rule.scores = wrap(own) if scored and (own := scores_of_rule(head)) else None
            return rule
        return head if resolved.kind == "labels" else _Wrapped(head, wrap, scored=scored)

    return replace(resolved, build=build, gradient=False)


@dataclass(frozen=True)
class _Bench:
    """A head on one small stream, at one batch and delay."""

    head: ResolvedHead
    x: NDArray[np.float32]
    y: NDArray[np.int64]
    protocol: Protocol
    delay: int
    tested: bool = False  # Whether the stream's own rows serve as a test split too.

    def run(self) -> tuple["Predictions", list[Any]]:
        """What the driver returns, and the online predictions as labels."""
        from evaluators.driver.ordered_stream import OrderedStream
        from evaluators.driver.passes import driving
        from evaluators.driver.resources import Resources
        from evaluators.driver.trial import Trial

        store, resources = from_arrays(self.x, self.y), Resources()
        if self.tested:
            store = Store({"train": store["train"], "test": store["train"]})
        protocol = replace(self.protocol, rows=len(self.x))
        stream = OrderedStream.read(store, protocol, Order(), resources.scratch)
        trial = Trial(self.head, self.delay, self.head.seed or 0)
        with driving(store, resources, Search(), max(self.head.k, 1)) as driver:
            made = driver.run(stream, [trial]).predictions[trial]
        if made.error:
            raise InputError(made.error)
        return made, [None if index < 0 else stream.labels.classes[index] for index in made.online]

    def predictions(self, **changes: Any) -> list[Any]:
        return replace(self, **changes).run()[1]

    def answers(self, head: ResolvedHead) -> tuple[list[Any], list[bool] | None]:
        """That head's predictions, and which rows it has among its highest if it has scores."""
        made, predictions = replace(self, head=head).run()
        return predictions, None if made.top_online is None else made.top_online.tolist()


def _merging_shows(bench: _Bench) -> bool:
    """Whether a sampled run differs from the whole one, on its sampled rows or in the end."""
    from evaluators.driver.places import Places

    whole = replace(bench, tested=True).run()[0]
    for count in (2, _ROWS // 16, _ROWS // 4):
        protocol = replace(bench.protocol, sample=count)
        made = replace(bench, tested=True, protocol=protocol).run()[0]
        expected = whole.online[Places.of(protocol).sample], whole.test
        if not all(map(np.array_equal, (made.online, made.test), expected)):  # type: ignore[arg-type]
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
    for batch, delay in ((1, 0), (_BATCH, _DELAY)):
        bench = replace(given, head=replace(given.head, batch=batch), delay=delay)
        made, usual = bench.run()
        if made.unlearned:
            yield "no unseen class: it predicts classes that it has not learned"
        if bench.predictions() != usual:
            yield "same result for a seed: two runs differ. Draw random numbers from its `seed`"
            return  # No other comparison would mean anything.
        plain, after, among = (
            bench.answers(_wrapped(bench.head, wrap, scored=made.top_online is not None))
            for wrap in (lambda predict: predict, _after_decoys, _among_decoys)
        )
        if after != plain:
            yield "predicting changes no state: predicting other rows first changes its answers"
        elif among != plain:
            yield "rows independent: a row's prediction depends on the other rows of its block"
        if _leaks(bench, usual, classes):
            yield "no leak: a prediction changes with later rows, or with labels not yet released"
        if is_mergeable(bench.head.build(bench.head.seed or 0)) and _merging_shows(bench):
            yield "mergeable: learning two batches at once differs from learning them in turn"


@contextmanager
def _quiet() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


def check_head(
    head: object, *, dim: int = 16, classes: int = 6, metric: str = "cosine", top: int | None = None
) -> None:
    """Raise `InputError`, naming each rule of the protocol that `head` is seen to break.

    `head` is anything that `replay` takes. It meets rows of `dim` columns in `classes` classes.
    With `top`, its scores are checked too.

    >>> check_head("ncm")
    """
    x, y = _stream(0, whole_number("dim", dim, 1), whole_number("classes", classes, 2))
    protocol = resolve_protocol(
        from_arrays(x, y), ProtocolOptions(metric=metric, top=top), OrderSpec()
    )
    for resolved in resolve(head, protocol):
        with _quiet():
            faults = dict.fromkeys(_faults(_Bench(resolved, x, y, protocol, 0), classes))
        if faults:
            listed = "".join(f"\n- {fault}." for fault in faults)
            raise InputError(f"'{resolved.name}' fails:{listed}")
