"""The kinds of head, as the driver sees them. Users write learners and rule functions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream.store.codes import NONE as NONE  # No neighbour, or no prediction.

Rows = NDArray[np.float32]
Codes = NDArray[np.int64]
Table = NDArray[np.float64] | None  # For scores, if they are wanted.


@runtime_checkable
class Learner(Protocol):
    """Classes are numbered 0, 1, 2, ... in the order in which the learner first meets them.

    A learner may also have `scores(x)`, which gives (n, classes met), for --top. With
    `mergeable = True` it promises that learning two batches at once equals learning them in turn.
    A hybrid is a learner whose `predict` has a parameter named `neighbours`.
    """

    def learn(self, x: Rows, y: Codes) -> object:
        """Learn rows x (n, d) with classes y (n,)."""

    def predict(self, x: Rows) -> ArrayLike:
        """(n, d) -> (n,) classes, or -1 for none. Output r may depend on row r alone."""


@runtime_checkable
class BlockLearner(Learner, Protocol):
    """A built-in learner that is exact row by row, yet works a block at a time.

    One that takes gradient steps takes one for each row, so its blocks serve batch 1 alone.
    """

    @property
    def block_rows(self) -> int: ...

    def learn_between(
        self, x: Rows, y: Codes, queries: Rows, visible: Codes, scores: Table = None
    ) -> Codes:
        """Learn x, and predict query r as if just the first visible[r] rows had been learned.

        `visible` ascends from 1 or more. `scores` (n, classes met by the block's end) comes full
        of -inf, and gets each query's scores for the classes that it has seen.
        """


def is_mergeable(learner: object) -> bool:
    return getattr(learner, "mergeable", False) is True


def takes_neighbours(method: Callable[..., Any]) -> bool:
    try:
        return "neighbours" in inspect.signature(method).parameters
    except (TypeError, ValueError):  # Compiled methods may have no signature.
        return False


@runtime_checkable
class Replaying(Protocol):
    """A built-in learner that reads its past from the store, and so need not keep it."""

    def use_past(self, past: Callable[[Codes], tuple[Rows, Codes]], capacity: int | None) -> None:
        """`past` gives the rows and classes at positions among those held.

        All learned rows are held, until there are `capacity` of them.
        """


@runtime_checkable
class WithIdleOptions(Protocol):
    """A built-in learner with options that may not come into play on a short stream."""

    def idle_options(self) -> dict[str, str]:
        """The options that have had no effect so far, each with a clause that says why."""


@runtime_checkable
class Resumable(Protocol):
    """A learner that can be checkpointed."""

    def state_dict(self) -> Mapping[str, ArrayLike]: ...

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> object: ...


class Neighbours(NamedTuple):
    """Each query's learned neighbours, nearest first. Labels index the sorted classes."""

    labels: NDArray[np.int16 | np.int32]  # (n, k)
    distances: NDArray[np.float32]  # (n, k)


class Choice(NamedTuple):
    """How the driver picks among a rule's candidates: see `evaluators.driver.choice`."""

    first: int
    period: int
    window: int


@runtime_checkable
class Vote(Protocol):
    """A built-in neighbour rule. It has no state, so threads may share it."""

    @property
    def k(self) -> int: ...

    @property
    def choice(self) -> Choice | None:
        """None for a rule with one candidate."""

    def vote(self, neighbours: Neighbours) -> NDArray[np.int32]:
        """(n, candidates). Output row r depends on input row r alone."""

    def ranking(
        self, neighbours: Neighbours, chosen: NDArray[np.int32], top: int
    ) -> NDArray[np.int32]:
        """(n, up to top): the best classes of each row's `chosen` candidate, and then NONE."""


@runtime_checkable
class LabelRule(Protocol):
    @property
    def window(self) -> int:
        """It reads only this many of the last learned labels."""

    def after_each(self, labels: NDArray[np.int32]) -> NDArray[np.int32]:
        """(n,) -> (n + 1,): element h is the prediction after learning the first h labels."""

    def ranking(
        self, labels: NDArray[np.int32], counts: NDArray[np.int64], top: int
    ) -> NDArray[np.int32]:
        """(len(counts), top): its best classes after each ascending count of the labels."""
