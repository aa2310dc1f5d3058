"""What stands between a head and its queries: the checks of its output, and those for leaks.

A head is handed no label before its horizon. So it can leak only within one call, where later rows
come with earlier ones, or by learning the test rows that it is asked about. Both are looked for on
the run's own rows, by asking a copy again with some of the rows replaced. The call keeps its shape,
so that rounding stays as it was.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.apart import CannotCopy, copied
from evaluators.heads.making import own_traceback
from stream import InputError
from stream.store.features import InputChanged

Arrays = Sequence[NDArray[Any]]  # Each has a row for each query.
Call = Callable[..., NDArray[Any]]  # Of a head and such arrays, which it leaves as they are.
_ALWAYS_PROBED, _MOST_CUTS = 8, 48
_SECONDS, _SHARE_OF_TIME = 0.5, 0.02
_LEAKS = (
    "It leaks: its answer for a row changes with later rows of the same call, which can give the "
    "row's label away. Let each answer depend on its own row alone."
)
_UNREPEATABLE = (
    "A copy of it gives other answers to the same rows, so it cannot be checked for leaks. Draw "
    "its random numbers from its `seed`."
)


class HeadFailure(Exception):
    """A head has failed. The message is for its result, and the other heads go on."""


def blamed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a head's own code. Whatever goes wrong in there is the head's failure."""
    try:
        return function(*arguments, **keywords)
    except InputChanged:  # It came from the rows that the head asked for.
        raise
    except (Exception, SystemExit) as error:
        raise HeadFailure(own_traceback(error)) from error


def checked_classes(output: Any, rows: int, *, candidates: bool = False) -> NDArray[Any]:
    """A head's predictions (rows,), or (rows, c) where `candidates` are allowed, as integers."""
    codes = np.asarray(output)
    if codes.shape[:1] != (rows,) or codes.ndim > (2 if candidates else 1) or not codes.size:
        wanted = f"({rows},) or ({rows}, candidates)" if candidates else f"({rows},)"
        got = "None" if output is None else f"shape {codes.shape}"
        raise InputError(f"It returned {got}, and should return a class for each row: {wanted}.")
    if (kind := codes.dtype.kind) != "i":
        whole = kind == "f" and ((codes == np.rint(codes)) & (abs(codes) < 2**53)).all()
        if kind not in "ub" and not whole:
            raise InputError(
                f"It returned {codes.dtype} values, and should return whole class numbers."
            )
        codes = codes.astype(np.int64)
    return codes.reshape(rows, -1) if candidates else codes


def among_decoys(arrays: Arrays, kept: NDArray[np.bool_]) -> list[NDArray[Any]]:
    """With the first row in place of each that is not kept."""
    return [array[np.arange(len(array)) * kept] for array in arrays]


def same(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    return np.array_equal(ours, theirs, equal_nan=True)


@contextmanager
def copy_of(head: Any, why: str) -> Iterator[Any]:
    try:
        with copied(head) as own:
            yield own
    except CannotCopy as error:
        raise HeadFailure(f"{why} Give it a __deepcopy__, since copying fails: {error}") from None


class Guard:
    """For heads that are known to keep the rules, as the tests know of the built-in ones."""

    seconds = 0.0  # Spent on checks, which is no part of the head's own time.

    def probe(self, call: Call, head: Any, arrays: Arrays, *, telling: bool = True) -> None:
        """Before an online call. It is not `telling` while the head knows a single class."""

    def scores(self, call: Call, head: Any, arrays: Arrays, *, telling: bool = True) -> Any:
        """Ask for scores, so that no later answer changes."""
        return call(head, *arrays)

    def aside(self, call: Call, head: Any, parts: Callable[[], Iterable[Arrays]]) -> NDArray[Any]:
        """Ask about rows that must not be learned, each as if it were the only one."""
        return np.concatenate([call(head, *arrays) for arrays in parts()])


class Wary(Guard):
    """For users' heads. It probes ever fewer of the calls, and within a share of the time."""

    def __init__(self) -> None:
        self._began, self._calls = perf_counter(), {"probe": count(1), "scores": count(1)}
        self._next = dict.fromkeys(self._calls, 1)
        self._scores_change = self._scored_itself = False

    def _due(self, what: str) -> bool:
        if (number := next(self._calls[what])) < self._next[what]:
            return False
        self._next[what] = number + 1 + number // _ALWAYS_PROBED
        allowed = _SECONDS + _SHARE_OF_TIME * (perf_counter() - self._began)
        return number <= _ALWAYS_PROBED or self.seconds < allowed

    @contextmanager
    def _checking(self) -> Iterator[None]:
        started = perf_counter()
        with np.errstate(all="ignore"):
            yield
        self.seconds += perf_counter() - started

    @staticmethod
    def _of_copy(call: Call, head: Any, arrays: Arrays) -> NDArray[Any]:
        with copied(head, needed=False) as own:
            return np.array(call(own, *arrays))

    def probe(self, call: Call, head: Any, arrays: Arrays, *, telling: bool = True) -> None:
        if (rows := len(arrays[0])) < 2 or not telling or not self._due("probe"):
            return

        def asked(kept: NDArray[np.bool_]) -> NDArray[Any]:
            return self._of_copy(call, head, among_decoys(arrays, kept))[kept]

        with self._checking():
            places, rng = np.arange(rows), np.random.default_rng(self._next["probe"])
            every, scattered = places >= 0, (rng.random(rows) < 0.5) | (places == 0)
            if same((usual := asked(every))[scattered], asked(scattered)):
                return
            # To adapt to earlier rows is no leak, so now only later ones are replaced. A GPU may
            # differ by chance, so a difference must show twice.
            for cut in np.unique(np.linspace(1, rows - 1, _MOST_CUTS).astype(int)):
                early = places < cut
                if not same(usual[:cut], asked(early)) and not same(
                    asked(every)[:cut], asked(early)
                ):
                    repeatable = all(same(usual, asked(every)) for _ in range(_ALWAYS_PROBED))
                    raise HeadFailure(_LEAKS if repeatable else _UNREPEATABLE)

    def scores(self, call: Call, head: Any, arrays: Arrays, *, telling: bool = True) -> Any:
        if self._scores_change:
            with copy_of(head, "Its scores change it, so --top asks a copy for them.") as own:
                return call(own, *arrays)
        if telling and not self._due("scores"):
            self._scored_itself = True
            return call(head, *arrays)
        with self._checking(), copied(head, needed=False) as own:
            first, again = (np.array(call(own, *arrays)) for _ in range(2))
        self._scores_change = not np.allclose(first, again, 1e-5, 0, equal_nan=True)
        if self._scores_change and self._scored_itself:
            raise HeadFailure("Its scores have begun to change it. Leave out --top.")
        return first

    def aside(self, call: Call, head: Any, parts: Callable[[], Iterable[Arrays]]) -> NDArray[Any]:
        with copied(head, needed=False) as own:
            found, first = super().aside(call, own, parts), next(iter(parts()))
            kept = np.arange(len(first[0])) % 2 == 0
            with self._checking():
                again = call(own, *among_decoys(first, kept))
        if same(found[: len(kept)][kept], again[kept]):
            return found

        def alone(arrays: Arrays, row: int) -> NDArray[Any]:
            with copy_of(head, "Its answers change with the other test rows.") as own:
                return call(own, *(array[row : row + 1] for array in arrays))

        return np.concatenate([alone(a, row) for a in parts() for row in range(len(a[0]))])
