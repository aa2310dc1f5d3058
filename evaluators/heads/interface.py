"""The four forms of a head, and the optional members that make one quicker or serve more.

Built-in heads have no other members than these, and a user's head may have any of them. Two are for
every form:

- `grid` is a `Grid`, or a method that makes one for rows of a mean squared length.
- `state_bytes` is what it must keep to go on, for a head that also holds working copies.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream.store.codes import NONE as NONE  # No neighbour, or no prediction.

Rows = NDArray[np.float32]
Codes = NDArray[np.int64]
Table = NDArray[np.float64] | None  # For scores, if they are wanted.
Past = Callable[..., tuple[Rows, Codes]]  # The rows in some slots of a memory, or in all.
Grid = Mapping[str, Sequence[Any]]  # The values that --tune tries, each option's default first.
# A rule is a function of (labels, similarities, ages), and the others are below.
Form = Literal["learner", "rule", "vote", "labels", "imported"]


@runtime_checkable
class Learner(Protocol):
    """Classes are numbered 0, 1, 2, ... in the order in which the learner first meets them.

    A hybrid is a learner whose `predict` has a parameter named `neighbours`. These are optional:

    - `scores(x)` gives (n, classes met), for --top and --test-scores.
    - `mergeable = True` promises that learning two batches at once equals learning them in turn.
    - `updates` counts its gradient steps.
    - `use_past(past, capacity)` is called first. `past(slots)` then gives the rows and classes in
      those slots of its memory, which holds all learned rows until there are `capacity`.
    - `settle()` does any work that it puts off while it learns. It is called before test rows are
      asked about, and on a copy unless the stream has ended.
    - `offline = True` has it asked about the final test alone.
    - `idle_options()` gives the options that have had no effect so far, each with the reason.
    """

    def learn(self, x: Rows, y: Codes) -> object:
        """Learn rows x (n, d) with classes y (n,)."""

    def predict(self, x: Rows) -> ArrayLike:
        """(n, d) -> (n,) classes, or -1 for none. Output r may depend on row r alone."""


@runtime_checkable
class BlockLearner(Learner, Protocol):
    """A learner that is exact row by row, yet works a block at a time.

    One that counts `updates` takes a step for each row, so its blocks serve batch 1 alone.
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


@runtime_checkable
class Resumable(Protocol):
    """A learner that can be checkpointed."""

    def state_dict(self) -> Mapping[str, ArrayLike]: ...

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> object: ...


def takes_neighbours(method: Callable[..., Any]) -> bool:
    try:
        return "neighbours" in inspect.signature(method).parameters
    except (TypeError, ValueError):  # Compiled methods may have no signature.
        return False


class Neighbours(NamedTuple):
    """Each query's learned neighbours, nearest first. Labels index the sorted classes."""

    labels: NDArray[np.int16 | np.int32]  # (n, k)
    distances: NDArray[np.float32]  # (n, k)


class Choice(NamedTuple):
    """How one of a rule's candidates is picked: see `evaluators.core.choice`."""

    first: int
    period: int
    window: int


@runtime_checkable
class Vote(Protocol):
    """A neighbour rule on the graph's own arrays. It has no state, so threads may share it.

    With several candidates it has a `choice`. For --top, `ranking(neighbours, chosen, top)` gives
    (n, up to top): the best classes of each row's `chosen` candidate, and then NONE. For
    --test-scores, `weights_of(neighbours, chosen)` gives (n, up to k): each neighbour's vote.
    """

    @property
    def k(self) -> int: ...

    def vote(self, neighbours: Neighbours) -> NDArray[np.int32]:
        """(n, candidates). Output row r depends on input row r alone."""


@runtime_checkable
class LabelRule(Protocol):
    """A head that sees no feature. Labels index the sorted classes.

    For --top, `ranking(labels, counts, top)` gives (len(counts), top): its best classes after each
    ascending count of the labels.
    """

    @property
    def window(self) -> int:
        """It reads only this many of the last learned labels."""

    def after_each(self, labels: NDArray[np.int32]) -> NDArray[np.int32]:
        """(n,) -> (n + 1,): element h is the prediction after learning the first h labels."""
