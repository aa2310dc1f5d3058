"""How a head of each form answers a piece of its queries, and how a learner learns up to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluators.core.choice import Chooser
from evaluators.core.guard import Arrays, Guard, HeadFailure, blamed, checked_classes, copy_of
from evaluators.core.neighbourhood import rule_arguments
from evaluators.core.queries import Piece, steps_of
from evaluators.core.ranking import among_top, checked_scores, scores_of_voted
from evaluators.core.reader import Reader
from evaluators.core.schedule import Memory
from evaluators.core.trial import Answers, Trial
from evaluators.heads.interface import NONE, Codes, Neighbours, Rows, takes_neighbours
from stream.rows import read_only
from stream.store.codes import by_first_appearance
from stream.store.features import row_spans

PREDICTED_AT_ONCE, MERGED_AT_ONCE = 2048, 8192
_ROWS_PER_RULE = 4096  # A user's rule may well build a (rows, classes) table.
Hits = NDArray[np.bool_]
Said = tuple[NDArray[Any], Hits | None]  # Labels, and under --top which rows are among the highest.


class Reached(NamedTuple):
    """A head at the end of its trial, from which another asker can go on."""

    head: Any
    learned: int
    chooser: Chooser | None


class Asker:
    """A trial's head, once it is made."""

    learned = 0  # The rows that it has passed. A head that does not learn stays at 0.
    _chooser: Chooser | None = None  # For a head with candidates.
    _settled = False  # Whether it has done all that it does before the final test.

    def __init__(self, trial: Trial, out: Answers, guard: Guard) -> None:
        self.trial, self.out, self.guard = trial, out, guard
        self._given, self._top = trial.schedule.given, trial.stream.options.top
        self._doing: tuple[str, int, int] | None = None  # With the first and last of its rows.
        self.head: Any = None

    def begin(self, earlier: Reached | None = None) -> None:
        if earlier:
            (self.head, self.learned, self._chooser), self._settled = earlier, True
        else:
            capacity = self.trial.schedule.storage.capacity
            self.head = blamed(self.trial.head.make, self.trial.seed, capacity)

    @property
    def reached(self) -> Reached:
        return Reached(self.head, self.learned, self._chooser)

    @property
    def doing(self) -> str:
        """For the message of a failure."""
        if self._doing is None:
            return "while it was made"
        what, first, last = self._doing
        return f"while {what} {first}" if first == last else f"while {what}s {first} to {last}"

    def _predicting(self, piece: Piece, span: slice) -> None:
        what = "predicting row" if piece.queries.at is None else "predicting test row"
        rows, first = piece.queries.rows, piece.span.start
        self._doing = what, rows[first + span.start], rows[first + span.stop - 1]

    def _ranks(self, piece: Piece, method: object) -> bool:
        """Whether these queries are wanted for --top, and the head has that method."""
        self.out.unranked |= bool(self._top) and not callable(method)
        return bool(self._top) and piece.queries.main and not self.out.unranked

    def _as_labels(self, codes: NDArray[Any], piece: Piece) -> NDArray[np.int32]:
        """From the head's own class numbers (n,) or (n, c). One not yet learned becomes NONE."""
        met = self._given.arrival.met_within(piece.counts).reshape(-1, *[1] * (codes.ndim - 1))
        wrong = (codes >= met) | (codes < NONE)
        self.out.unlearned += int(np.count_nonzero(wrong & (met > 0))) * piece.queries.main
        return self._given.arrival.label_of.take(np.where(wrong, NONE, codes))

    def _learned_only(self, labels: NDArray[Any], piece: Piece) -> NDArray[Any]:
        """As `_as_labels`, for a user's head that answers in the sorted classes."""
        if not self.trial.head.own:
            return labels
        code_of = self._given.arrival.code_of
        codes = code_of.take(labels, mode="wrap")
        outside = (labels < NONE) | (labels >= len(code_of) - 1) | ((codes == NONE) & (labels >= 0))
        return self._as_labels(np.where(outside, len(code_of), codes), piece)

    def learn_towards(self, stop: int, rows: int) -> None:
        """Learn whole steps, about so many rows of them, and no further than `stop`."""

    def answer(self, piece: Piece) -> Said:
        raise NotImplementedError

    def test_scores(self, piece: Piece) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Spans of the final test, with a score for each of the sorted classes, if it has any."""
        return iter(())

    def _by_label(self, scores: NDArray[Any]) -> NDArray[Any]:
        """From columns in the head's own class numbers. A class that has none gets -inf."""
        table = np.full((len(scores), self._given.classes), -np.inf)
        table[:, self._given.arrival.label_of[: scores.shape[1]]] = scores
        return table

    def idle_options(self, piece: Piece) -> dict[str, str]:
        """Those that have had no effect on the online predictions, which end with this piece."""
        return dict(blamed(self.head.idle_options)) if hasattr(self.head, "idle_options") else {}


class Learning(Asker):
    """A learner. Its steps never depend on its queries, except where it is mergeable."""

    def __init__(self, trial: Trial, out: Answers, guard: Guard, reader: Reader) -> None:
        super().__init__(trial, out, guard)
        self.steps, gait = steps_of(trial.head, trial.schedule)
        self.in_blocks, self.merges = gait == "blocks", gait == "merged"
        self._reader, self._arrival = reader, self._given.arrival

    def begin(self, earlier: Reached | None = None) -> None:
        super().begin(earlier)
        if self.trial.head.replays:
            self._memory = Memory(self.trial.schedule)
            past = lambda slots=None: self._past(slots)  # noqa: E731  A copy must not copy `self`.
            blamed(self.head.use_past, past, self.trial.schedule.storage.capacity)

    def _past(self, slots: Codes | None) -> tuple[Rows, Codes]:
        given, count = self._given, self._given.before(self.learned)
        held = min(count, self.trial.schedule.storage.capacity or count)
        if not len(slots := np.arange(held) if slots is None else np.asarray(slots, np.int64)):
            return self._reader.rows(0, 0), slots
        if slots.view(np.uint64).max() >= held:
            raise IndexError(f"Of the slots asked for, only those from 0 to {held - 1} are held.")
        numbers = self._memory.at(slots, count)
        return self._reader.take(given.at(numbers)), self._arrival.code_of[given.labels[numbers]]

    def starts(self, piece: Piece) -> Codes:
        """For each query, where learning must stand when it is asked.

        A block's queries are asked at its start. Those that come before any row have -1.
        """
        if not self.in_blocks or piece.queries.aside:
            return self.steps.starts(piece.horizons)
        return np.where(piece.horizons, self.steps.starts(piece.horizons - 1), -1)

    def start(self, piece: Piece) -> int:
        """For its first query."""
        return int(self.starts(piece.part(slice(0, 1)))[0])

    def _given_until(self, stop: int) -> tuple[Rows, Codes]:
        """The next given rows, as the head's own copies."""
        given, start, warm = self._given, self.learned, self.steps.warm
        what, first = ("learning pretrain row", 0) if start < warm else ("learning row", warm)
        self._doing = what, start - first, stop - first - 1
        if given.rows is None:
            return self._reader.rows(start, stop), self._arrival.code_of[given.labels[start:stop]]
        span = slice(given.before(start), given.before(stop))
        return self._reader.at(0, given.rows[span]), self._arrival.code_of[given.labels[span]]

    def _teach(self, head: Any, stop: int) -> None:
        x, y = self._given_until(stop)
        if len(y) and self.in_blocks:
            blamed(head.learn_between, x, y, x[:0], y[:0])
        elif len(y):
            blamed(head.learn, x, y)

    def _passed(self, stop: int) -> None:
        if self.trial.head.gradient:
            updates = int(self.head.updates)
            if updates > (self.out.updates or 0) + (stop - self.learned if self.in_blocks else 1):
                raise HeadFailure("It counts more than one update a batch, and the budget is one.")
            self.out.updates = updates
        self.learned = stop

    def learn_towards(self, stop: int, rows: int) -> None:
        self._learn_until(min(stop, self.learned + (MERGED_AT_ONCE if self.merges else rows)))

    def _learn_until(self, stop: int) -> None:
        while (start := self.learned) < stop:
            end = min(stop, start + MERGED_AT_ONCE) if self.merges else self.steps.end(start)
            self._teach(self.head, end)
            self._passed(end)

    def _predict(self, head: Any, x: Rows, *near: NDArray[Any]) -> Codes:
        own = {"neighbours": tuple(array.copy() for array in near)} if near else {}
        return blamed(lambda: checked_classes(head.predict(x.copy(), **own), len(x)))  # type: ignore[no-any-return]

    def _scores(self, met: int, head: Any, x: Rows, *near: NDArray[Any]) -> NDArray[Any]:
        """With no columns, from a head that turns out to have none."""
        takes = near and takes_neighbours(head.scores)
        own = {"neighbours": tuple(array.copy() for array in near)} if takes else {}
        if (output := blamed(head.scores, x.copy(), **own)) is None:
            self.out.unranked = True
            return np.zeros((len(x), 0))
        return np.array(blamed(checked_scores, output, len(x), met))

    def _arrays(self, piece: Piece, span: slice) -> list[NDArray[Any]]:
        """The rows of some of its queries, and for a hybrid their neighbours."""
        if (at := piece.queries.at) is None:
            x = self._reader.at(self.steps.warm, piece.rows[span])
        else:
            x = self._reader.test(at, span.start, span.stop)
        return [x, *(rule_arguments(piece, span, self.trial.head.k) if piece.block else ())]

    def _hits(self, scores: NDArray[Any], codes: Codes, met: Any, truth: NDArray[Any]) -> Any:
        assert self._top
        own = np.where((codes >= 0) & (codes < met), codes, NONE)
        truth = self._arrival.code_of[truth]
        return scores.shape[1] and among_top(scores, own, truth, self._top)

    def _met(self, row: int) -> int:
        """How many classes are given before that row."""
        return int(self._arrival.met_within(np.array(self._given.before(row))))

    def _between(self, queries: Rows, visible: Codes, ranks: bool) -> tuple[Codes, Any]:
        """Learn the next block, and predict each query after so many of its given rows."""
        x, y = self._given_until(stop := self.steps.end(self.learned))
        met = self._met(stop)
        scores = np.full((len(queries), met), -np.inf) if ranks else None

        def of_next_rows(head: Any, x: Rows, y: Codes, following: Rows) -> Any:
            """For the guard. Query j has seen rows 0 to j. New classes stay in their order."""
            new, y = y >= known, y.copy()
            y[new] = known + by_first_appearance(y[new])[1]
            return blamed(head.learn_between, x.copy(), y, following.copy(), 1 + np.arange(len(y)))

        if self.trial.head.own:
            known = self._met(self.learned)
            self.guard.probe(of_next_rows, self.head, [x, y, np.roll(x, -1, 0)], telling=met > 1)
        found = blamed(self.head.learn_between, x, y, queries.copy(), visible, scores)
        self._passed(stop)
        return blamed(checked_classes, found, len(queries)), scores

    def _online(self, piece: Piece, codes: Codes, hits: Hits | None) -> None:
        """For each run of queries that share a start: learn up to it, and then predict."""
        arrays, starts = self._arrays(piece, slice(None)), self.starts(piece)
        met, counts = self._arrival.met_within(piece.counts), piece.counts
        edges = [0, *(1 + np.flatnonzero(np.diff(starts))).tolist(), len(piece)]
        for (first, last), start in zip(pairwise(edges), starts[edges[:-1]].tolist(), strict=True):
            self._learn_until(start)
            ready = last  # The queries up to here need no row of the next block.
            if self.in_blocks:
                count = self._given.before(self.learned)
                ready = first + int(counts[first:last].searchsorted(count, "right"))
            if first < ready and (known := met[first]):
                span, own = slice(first, ready), [array[first:ready] for array in arrays]
                self._predicting(piece, span)
                self.guard.probe(self._predict, self.head, own, telling=known > 1)
                if hits is not None:
                    call = partial(self._scores, known)
                    scores = self.guard.scores(call, self.head, own, telling=known > 1)
                codes[span] = self._predict(self.head, *own)
                if hits is not None:
                    hits[span] = self._hits(scores, codes[span], known, piece.truth[span])
            if ready < last:
                span = slice(ready, last)
                codes[span], scores = self._between(
                    arrays[0][span], counts[span] - count, hits is not None
                )
                if hits is not None:
                    hits[span] = self._hits(scores, codes[span], met[span], piece.truth[span])

    def _aside(self, piece: Piece, codes: Codes, hits: Hits | None) -> None:
        """Queries of one horizon. Until the end, a copy learns any part of a step, and settles."""
        horizon, spans = int(piece.horizons[0]), row_spans(len(piece), PREDICTED_AT_ONCE)
        if not (met := self._met(horizon)):
            return

        def parts(spans: list[slice] = spans) -> Iterator[Arrays]:
            for span in spans:
                self._predicting(piece, span)
                yield self._arrays(piece, span)

        within = piece.counts[0] > self._given.before(self.learned)
        settles = callable(getattr(self.head, "settle", None)) and not self._settled
        why = "A test point falls within one of its batches, or it settles, so a copy is tested."
        copies = within or (settles and not piece.queries.main)
        with copy_of(self.head, why) if copies else nullcontext(self.head) as head:
            if within:
                self._teach(head, horizon)
            if settles:
                self._doing = "settling after row", horizon - 1, horizon - 1
                blamed(head.settle)
            codes[:] = self.guard.aside(self._predict, head, parts)
            for span in spans if hits is not None else ():
                scores = self.guard.aside(partial(self._scores, met), head, partial(parts, [span]))
                hits[span] = self._hits(scores, codes[span], met, piece.truth[span])  # type: ignore[index]

    def answer(self, piece: Piece) -> Said:
        ranks = self._ranks(piece, getattr(self.head, "scores", None))
        codes, hits = np.full(len(piece), NONE), np.zeros(len(piece), np.bool_) if ranks else None
        (self._aside if piece.queries.aside else self._online)(piece, codes, hits)
        return self._as_labels(codes, piece), hits

    def test_scores(self, piece: Piece) -> Iterator[tuple[slice, NDArray[Any]]]:
        met = self._met(self.learned) if callable(getattr(self.head, "scores", None)) else 0
        for span in row_spans(len(piece), PREDICTED_AT_ONCE) if met else ():
            parts = [self._arrays(piece, span)].copy
            if (scores := self.guard.aside(partial(self._scores, met), self.head, parts)).size:
                yield span, self._by_label(scores)

    def state(self) -> dict[str, NDArray[Any]]:
        own = {f"head/{key}": np.asarray(value) for key, value in self.head.state_dict().items()}
        return own | {"learned": np.array(self.learned)}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        self._doing = "resuming at row", (learned := int(state["learned"])), learned
        own = {key.removeprefix("head/"): v for key, v in state.items() if key.startswith("head/")}
        blamed(self.head.load_state_dict, own)
        self.learned = learned


def _scores_of_rule(rule: Any) -> Callable[..., Any] | None:
    """A rule's `scores`, with the options that the rule was given."""
    if isinstance(rule, partial) and not hasattr(rule, "scores"):
        return (inner := _scores_of_rule(rule.func)) and partial(inner, **rule.keywords)
    return getattr(rule, "scores", None)


def _frozen(arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """On immutable bytes that hold nothing more."""
    return [np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape) for array in arrays]


class Voting(Asker):
    """A head that only predicts, from neighbours. It is shown the stream, and then test rows."""

    _width = 0  # How many candidates it gives.

    def _checked(self, output: Any, rows: int) -> NDArray[Any]:
        candidates = blamed(checked_classes, output, rows, candidates=True)
        if self._width not in (0, width := candidates.shape[1]):
            raise HeadFailure(f"It returned {width} candidates, after {self._width}.")
        self._width = width
        return candidates  # type: ignore[no-any-return]

    def _chosen(self, piece: Piece, candidates: NDArray[Any]) -> NDArray[Any]:
        """(n, c) -> (n,), by the choice in force at each query's horizon."""
        if self._chooser is None:
            return candidates[:, 0]
        return self._chooser.pick(candidates, piece.counts - self.trial.stream.warm)

    def _choose(self, piece: Piece, candidates: NDArray[Any]) -> NDArray[Any]:
        """Note how each candidate did. The horizons keep that unread until the labels are out."""
        choice, given, warm = self.trial.head.choice, self._given, self.trial.stream.warm
        if choice and self._width > 1 and not piece.queries.aside:
            self._chooser = self._chooser or Chooser(choice, self._width, self.trial.stream.rows)
            numbers, own = piece.rows, candidates
            if given.rows is not None:
                before = given.before(warm + piece.rows)
                labelled = given.before(warm + piece.rows + 1) > before
                numbers, own = before[labelled] - warm, candidates[labelled]
            self._chooser.record(numbers, own, given.labels[warm:])
        return self._chosen(piece, candidates)

    def idle_options(self, piece: Piece) -> dict[str, str]:
        choice, schedule = self.trial.head.choice, self.trial.schedule
        if not (self._chooser and choice):
            return {}
        last = self._given.before(schedule.horizons(np.array([schedule.stream.rows - 1])))[0]
        if last - schedule.stream.warm >= choice.period:
            return {}
        why = f"its first choice is made after {choice.period:,} learned rows"
        return dict.fromkeys(("period", "window", "max_k"), why)


class Rule(Voting):
    """A function of (labels, similarities, ages), in its own class numbers."""

    def _call(self, rule: Any, *arrays: NDArray[Any]) -> NDArray[Any]:
        return self._checked(blamed(rule, *_frozen(arrays)), len(arrays[0]))

    def _scores(self, rule: Any, *arrays: NDArray[Any]) -> NDArray[Any]:
        scores = blamed(_scores_of_rule(rule), *_frozen(arrays))  # type: ignore[arg-type]
        voted = blamed(scores_of_voted, scores, arrays[0])
        return np.take_along_axis(voted, arrays[0], axis=1)  # So that all calls are as wide.

    def _table(self, arrays: Arrays) -> NDArray[Any]:
        """Its scores by its own class numbers, with a last column for missing neighbours."""
        scores = np.full((len(labels := arrays[0]), labels.max() + 2), -np.inf)
        np.put_along_axis(
            scores, labels, self.guard.scores(self._scores, self.head, arrays), axis=1
        )
        return scores

    def _hits(self, arrays: Arrays, chosen: NDArray[Any], truth: NDArray[Any]) -> Hits:
        assert self._top
        code_of = self._given.arrival.code_of
        return among_top(self._table(arrays), code_of[chosen], code_of[truth], self._top)

    def test_scores(self, piece: Piece) -> Iterator[tuple[slice, NDArray[Any]]]:
        for span in row_spans(len(piece), _ROWS_PER_RULE) if _scores_of_rule(self.head) else ():
            table = self._table(rule_arguments(piece, span, self.trial.head.k))
            yield span, self._by_label(table[:, :-1])

    def answer(self, piece: Piece) -> Said:
        spans = row_spans(len(piece), _ROWS_PER_RULE)

        def parts() -> Iterator[Arrays]:
            for span in spans:
                self._predicting(piece, span)
                yield rule_arguments(piece, span, self.trial.head.k)

        def online(arrays: Arrays) -> NDArray[Any]:
            self.guard.probe(self._call, self.head, arrays)
            return self._call(self.head, *arrays)

        if piece.queries.aside:
            codes = self.guard.aside(self._call, self.head, parts)
        else:
            codes = np.concatenate(list(map(online, parts())))
        chosen = self._choose(piece, self._as_labels(codes, piece))
        if not self._ranks(piece, _scores_of_rule(self.head)):
            return chosen, None
        truth, each = piece.truth, zip(spans, parts(), strict=True)
        return chosen, np.concatenate([self._hits(own, chosen[at], truth[at]) for at, own in each])


class Vote(Voting):
    """A `Vote`. `gathered` gives a piece's neighbours in parts, which the pool's threads share."""

    def __init__(
        self,
        trial: Trial,
        out: Answers,
        guard: Guard,
        pool: Executor,
        gathered: Callable[[Piece], list[Neighbours]],
    ) -> None:
        super().__init__(trial, out, guard)
        self._pool, self._gathered = pool, gathered

    def _call(self, head: Any, *arrays: NDArray[Any]) -> NDArray[Any]:
        return self._checked(blamed(head.vote, Neighbours(*map(read_only, arrays))), len(arrays[0]))

    def _numbers_chosen(self, piece: Piece) -> NDArray[np.int32]:
        return self._chosen(piece, np.tile(np.arange(self._width, dtype=np.int32), (len(piece), 1)))

    def _hits(self, piece: Piece, near: Neighbours) -> Hits:
        ranking = blamed(self.head.ranking, near, self._numbers_chosen(piece), self._top)
        return np.asarray((ranking == piece.truth[:, None]).any(axis=1))

    def test_scores(self, piece: Piece) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Each class's share of the vote."""
        if not hasattr(self.head, "weights_of"):
            return
        parts = self._gathered(piece)
        for span, near in zip(row_spans(len(piece), len(parts[0].labels)), parts, strict=True):
            weights = blamed(self.head.weights_of, near, self._numbers_chosen(piece.part(span)))
            table = np.zeros((len(weights), self._given.classes + 1), np.float32)
            rows = np.arange(len(table))[:, None]
            np.add.at(table, (rows, near.labels[:, : weights.shape[1]]), weights)
            yield span, table[:, :-1] / table[:, :-1].sum(axis=1, keepdims=True).clip(1e-30)

    def answer(self, piece: Piece) -> Said:
        self._predicting(piece, slice(0, len(piece)))
        self.guard.probe(self._call, self.head, (near := self._gathered(piece))[0])
        parts = list(map(piece.part, row_spans(len(piece), len(near[0].labels))))
        votes = self._pool.map(lambda own: self._call(self.head, *own), near)
        chosen = [
            self._choose(part, self._learned_only(own, part).astype(np.int32, copy=False))
            for part, own in zip(parts, votes, strict=True)
        ]
        if not self._ranks(piece, getattr(self.head, "ranking", None)):
            return np.concatenate(chosen), None
        return np.concatenate(chosen), np.concatenate([*map(self._hits, parts, near)])


class FromLabels(Asker):
    """A `LabelRule`."""

    def _after_each(self, head: Any, labels: NDArray[np.int32]) -> NDArray[Any]:
        """Without the first, so that element i may depend on the labels up to i."""
        found = blamed(head.after_each, read_only(labels))
        return blamed(checked_classes, found, len(labels) + 1)[1:]  # type: ignore[no-any-return]

    def answer(self, piece: Piece) -> Said:
        self._predicting(piece, slice(0, len(piece)))
        start = max(0, int(piece.counts[0]) - self.head.window)
        labels, counts = self._given.labels[start : piece.counts[-1]], piece.counts - start
        ranks = self._ranks(piece, getattr(self.head, "ranking", None))
        if not len(labels):
            return np.full(len(piece), NONE), np.zeros(len(piece), np.bool_) if ranks else None
        self.guard.probe(self._after_each, self.head, [labels])
        found = self._after_each(self.head, labels)[counts - 1]
        found[: counts.searchsorted(1)] = NONE
        if not ranks or not self._top:
            return self._learned_only(found, piece), None
        top = min(self._top, self.head.window, self._given.classes)
        ranking = blamed(self.head.ranking, labels, counts, top)
        return self._learned_only(found, piece), (ranking == piece.truth[:, None]).any(axis=1)
