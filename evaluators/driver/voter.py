"""From a query's neighbours to its prediction: their labels, a head's vote, and its choice."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.choice import Chooser
from evaluators.driver.neighbourhood import Neighbourhood
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.ranking import among_top, scores_of_voted
from evaluators.driver.trial import Predictions, Trial, checked_output, row_range
from evaluators.heads.interface import NONE
from stream import InputError
from stream.horizon import horizon

_RECORDED_AT_ONCE = 2**16


def scores_of_rule(rule: Any) -> Callable[..., Any] | None:
    """A user's rule's `scores`, with the options that the rule was given."""
    if callable(scores := getattr(rule, "scores", None)):
        return scores  # type: ignore[no-any-return]
    if isinstance(rule, partial) and (inner := scores_of_rule(rule.func)):
        return partial(inner, **rule.keywords)
    return None


class Voter:
    """The trial of a neighbour head. It is shown the stream's rows in order, then test rows."""

    def __init__(self, trial: Trial, stream: OrderedStream) -> None:
        self.trial, self.out = trial, Predictions.blank(stream)
        self._stream, self._released = stream, stream.released(trial.storage)
        self._chooser: Chooser | None = None
        self._candidate_count = self._recorded = 0  # The second counts rows of the stream.
        self._scoring = None
        with self.out.running():
            self._rule = trial.build()
            self._scoring = scores_of_rule(self._rule)
        if not (trial.head.built_in or self._scoring):
            self.out.drop_top()

    def _labelled_before(self, near: Neighbourhood) -> NDArray[np.int64]:
        """For each query, how many labels are released by its horizon, warm-start rows included."""
        if near.tested_at is None:
            learned = horizon(near.queries, self.trial.head.batch, self.trial.delay)
        else:
            learned = np.full(len(near), near.tested_at)
        return self._released.before(self._stream.labels.warm_rows + learned)

    def _arguments(self, near: Neighbourhood) -> list[NDArray[Any]]:
        cosine = self._stream.protocol.metric == "cosine"
        return near.arguments(self.trial.head.k, self._released.arrival, cosine=cosine)

    def _failure(self, error: BaseException, near: Neighbourhood) -> Exception:
        first, last = near.queries[[0, -1]].tolist()
        what = "row" if near.tested_at is None else "test row"
        return self.trial.failure(error, f"on {row_range(what, first, last - first + 1)}")

    def _users_candidates(self, rule: Any, near: Neighbourhood) -> NDArray[np.int32]:
        arrival = self._released.arrival
        met = arrival.met_within(self._labelled_before(near))[:, None]
        try:
            output = rule(*self._arguments(near))
            codes = checked_output(output, len(near), candidates=True).reshape(len(near), -1)
            if self._candidate_count not in (0, codes.shape[1]):
                raise InputError(
                    f"It returned {codes.shape[1]} candidates, after {self._candidate_count}."
                )
        except (Exception, SystemExit) as error:
            raise self._failure(error, near) from None
        self._candidate_count = codes.shape[1]
        codes = np.where(met > 0, codes, NONE)  # With nothing learned, any output is none.
        return self.out.as_labels(codes, met, arrival.label_of)

    def _candidates(
        self, rule: Any, parts: list[Neighbourhood], pool: Executor
    ) -> Iterator[tuple[Neighbourhood, NDArray[np.int32]]]:
        """Each part with its candidates (n, c). Only built-in rules are shared among threads."""
        if self.trial.head.built_in:
            return zip(parts, pool.map(rule.vote, [part.neighbours for part in parts]), strict=True)
        return ((part, self._users_candidates(rule, part)) for part in parts)

    def _chosen(self, near: Neighbourhood, candidates: NDArray[np.int32]) -> NDArray[np.int32]:
        if self._chooser is None:
            return candidates[:, 0]
        learned = self._labelled_before(near) - self._stream.labels.warm_rows
        return self._chooser.pick(candidates, learned)

    def _record(self, rows: NDArray[np.int64], candidates: NDArray[np.int32]) -> None:
        """Note how each candidate did. The horizons keep that unread until the labels are out.

        Under --sample, rows that decide no choice are skipped, and count for no candidate.
        """
        labels, choice, end = self._stream.labels, self.trial.head.choice, int(rows[-1]) + 1
        if not choice or candidates.shape[1] == 1:
            return
        if self._chooser is None:
            self._chooser = Chooser(choice, candidates.shape[1], len(labels.stream))
        for start in range(self._recorded, end, _RECORDED_AT_ONCE):
            stop = min(start + _RECORDED_AT_ONCE, end)
            voted = slice(*rows.searchsorted([start, stop]))
            if len(own := candidates[voted]) < stop - start:
                own = np.full((stop - start, candidates.shape[1]), NONE, np.int32)
                own[rows[voted] - start] = candidates[voted]
            labelled = self._released.among(labels.warm_rows + start, labels.warm_rows + stop)
            self._chooser.record(own[labelled], labels.stream[start:stop][labelled])
        self._recorded = end

    def _among_top(
        self, near: Neighbourhood, chosen: NDArray[np.int32], count: int, truth: NDArray[np.int32]
    ) -> NDArray[np.bool_]:
        """Whether each query's class is among its highest. The head has `count` candidates."""
        top = self._stream.protocol.top
        assert top
        if self._scoring is None:
            numbers = np.tile(np.arange(count, dtype=np.int32), (len(near), 1))
            ranking = self._rule.ranking(near.neighbours, self._chosen(near, numbers), top)
            return np.asarray((ranking == truth[:, None]).any(axis=1))
        arguments, code_of = self._arguments(near), self._released.arrival.code_of
        try:
            scores = scores_of_voted(self._scoring(*arguments), arguments[0])
        except (Exception, SystemExit) as error:
            raise self._failure(error, near) from None
        return among_top(scores, code_of[chosen], code_of[truth], top)

    def predict(self, parts: list[Neighbourhood], pool: Executor) -> None:
        """Predict these runs of ascending rows: of the stream, or of the final test."""
        out, labels = self.out, self._stream.labels
        with out.running():
            for near, candidates in self._candidates(self._rule, parts, pool):
                if near.tested_at is None:
                    self._record(near.queries, candidates)
                    which, span = self._stream.places.among(near.queries)
                    predictions, hits, truth = out.online, out.top_online, labels.stream
                else:
                    assert out.test is not None
                    assert labels.test is not None
                    which, span = slice(None), slice(near.queries[0], near.queries[-1] + 1)
                    predictions, hits, truth = out.test, out.top_test, labels.test
                chosen = self._chosen(near, candidates)
                predictions[span] = chosen[which]
                if hits is not None:
                    count = candidates.shape[1]
                    hits[span] = self._among_top(near, chosen, count, truth[near.queries])[which]

    def aside(self, parts: list[Neighbourhood], pool: Executor) -> NDArray[np.int32] | None:
        """What these neighbours would give, by the choices made on the stream. None if it fails.

        A fresh copy of the rule answers, so that one with a memory learns nothing from it.
        """
        unlearned, predictions = self.out.unlearned, None
        if not self.out.error:
            with self.out.running(), self.out.off_the_clock():
                votes = self._candidates(self.trial.build(), parts, pool)
                predictions = np.concatenate([self._chosen(*vote) for vote in votes])
        self.out.unlearned = unlearned
        return predictions

    def idle_options(self) -> dict[str, str]:
        """The options of a choice among candidates, if no online prediction came after one."""
        head, labels = self.trial.head, self._stream.labels
        last = horizon(len(labels.stream) - 1, head.batch, self.trial.delay)
        learned = self._released.before(labels.warm_rows + last) - labels.warm_rows
        if self._chooser is None or head.choice is None or learned >= head.choice.period:
            return {}
        why = f"its first choice is made after {head.choice.period:,} learned rows"
        return dict.fromkeys(("period", "window", "max_k"), why)
