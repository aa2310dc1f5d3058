"""Asking a learner about rows: what it is given, how its answer is checked, and where that goes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.neighbourhood import HybridNeighbours
from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.ranking import Scores, among_top, checked_scores
from evaluators.driver.trial import Predictions, Trial, checked_output, row_range
from evaluators.heads.interface import Codes, Rows, takes_neighbours
from stream.store.codes import ArrivalCodes

Near = tuple[NDArray[Any], ...] | None


class Answers:
    """Fills in one learner's `out`. `arrival` is the learner's numbering of the classes."""

    def __init__(
        self,
        trial: Trial,
        stream: OrderedStream,
        out: Predictions,
        arrival: ArrivalCodes,
        neighbours: HybridNeighbours | None,
    ) -> None:
        self._trial, self._out, self._arrival = trial, out, arrival
        self._labels, self._places, self._top = stream.labels, stream.places, stream.protocol.top
        self._neighbours = neighbours
        self._scores_near = False  # Whether the head's `scores` takes neighbours too.

    def meet(self, head: Any) -> None:
        if callable(getattr(head, "scores", None)):
            self._scores_near = takes_neighbours(head.scores)
        else:
            self._out.drop_top()

    def _scores(self, head: Any, x: Rows, near: Near) -> Scores | None:
        """The head gets copies, as `predict` is still to see these rows."""
        if near is not None and self._scores_near:
            output = head.scores(x.copy(), neighbours=tuple(array.copy() for array in near))
        else:
            output = head.scores(x.copy())
        if output is None:
            self._out.drop_top()
            return None
        return checked_scores(output, len(x), self._arrival.met).copy()

    def _ask(
        self, head: Any, x: Rows, near: Near, rows: Codes, what: str, *, scored: bool
    ) -> tuple[Codes, Scores | None]:
        try:
            ranks = scored and self._out.top_online is not None
            scores = self._scores(head, x, near) if ranks else None
            output = head.predict(x) if near is None else head.predict(x, neighbours=near)
            return checked_output(output, len(rows), candidates=False), scores
        except (Exception, SystemExit) as error:
            doing = f"while predicting {row_range(what, rows[0], rows[-1] + 1 - rows[0])}"
            raise self._trial.failure(error, doing) from None

    def _hits(
        self, scores: Scores, predictions: NDArray[np.int32], truth: NDArray[np.int32]
    ) -> NDArray[np.bool_]:
        assert self._top
        code_of = self._arrival.code_of
        return among_top(scores, code_of[predictions], code_of[truth], self._top)

    def record(self, rows: Codes, codes: Codes, scores: Scores | None, met: Any) -> None:
        """Note the answers for rows of the stream, given after `met` classes were learned."""
        out, (which, span) = self._out, self._places.among(rows)
        predictions = out.as_labels(codes, met, self._arrival.label_of)
        out.online[span] = predictions[which]
        if scores is not None and out.top_online is not None:
            out.top_online[span] = self._hits(scores, predictions, self._labels.stream[rows])[which]

    def online(self, head: Any, rows: Codes, x: Rows) -> None:
        near = self._neighbours.online(self._places.among(rows)[1]) if self._neighbours else None
        codes, scores = self._ask(head, x, near, rows, "row", scored=True)
        self.record(rows, codes, scores, self._arrival.met)

    def _of_test(
        self, head: Any, met: int, learned: int, start: int, x: Rows, *, scored: bool
    ) -> tuple[NDArray[np.int32], Scores | None]:
        rows = np.arange(start, start + len(x))
        near = self._neighbours.test(learned, rows) if self._neighbours else None
        codes, scores = self._ask(head, x, near, rows, "test row", scored=scored)
        return self._out.as_labels(codes, met, self._arrival.label_of), scores

    def at_point(self, head: Any, met: int, learned: int, start: int, x: Rows) -> NDArray[np.int32]:
        """The predictions for test rows from `start` on, after `learned` rows of the stream."""
        return self._of_test(head, met, learned, start, x, scored=False)[0]

    def test(self, head: Any, start: int, x: Rows) -> None:
        """The final test, of the rows from `start` on."""
        out, truth, span = self._out, self._labels.test, slice(start, start + len(x))
        assert out.test is not None
        assert truth is not None
        met, learned = self._arrival.met, self._places.rows
        out.test[span], scores = self._of_test(head, met, learned, start, x, scored=True)
        if scores is not None and out.top_test is not None:
            out.top_test[span] = self._hits(scores, out.test[span], truth[span])
