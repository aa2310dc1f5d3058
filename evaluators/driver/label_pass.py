"""The pass of heads that see labels alone, such as `blind`."""

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.trial import Predictions, Trial
from evaluators.heads.interface import NONE, LabelRule
from stream.horizon import horizon

LABELS_AT_ONCE = 2**18
Int32s = NDArray[np.int32]


def _guesses(rule: LabelRule, labels: Int32s, counts: NDArray[np.int64]) -> Int32s:
    """The rule's prediction after learning each of these ascending `counts` of the labels."""
    start, stop = max(0, int(counts[0]) - rule.window), int(counts[-1])
    if not stop:
        return np.full(len(counts), NONE, np.int32)
    return rule.after_each(labels[start:stop])[counts - start]


def _among_top(
    rule: LabelRule, labels: Int32s, counts: NDArray[np.int64], truth: Int32s, top: int
) -> NDArray[np.bool_]:
    """After each of those `counts`, whether the class in `truth` is among the rule's highest."""
    start, stop = max(0, int(counts[0]) - rule.window), int(counts[-1])
    if not stop:
        return np.zeros(len(truth), np.bool_)
    ranking = rule.ranking(labels[start:stop], counts - start, top)
    return np.asarray((ranking == truth[:, None]).any(axis=1))


def label_pass(stream: OrderedStream, trial: Trial) -> Predictions:
    out, released = Predictions.blank(stream), stream.released(trial.storage)
    rule, rows, labels = trial.build(), stream.protocol.rows, stream.labels
    top = min(stream.protocol.top or 1, rule.window, len(labels.classes))

    def after(learned: NDArray[np.int64]) -> Int32s:
        return _guesses(rule, released.labels, released.before(labels.warm_rows + learned))

    def ranked(learned: NDArray[np.int64], truth: Int32s) -> NDArray[np.bool_]:
        counts = released.before(labels.warm_rows + learned)
        return _among_top(rule, released.labels, counts, truth, top)

    with out.running():
        step = max(LABELS_AT_ONCE // top, rule.window)
        for start in range(0, rows, step):
            span = stream.places.span(start, min(start + step, rows))
            if len(places := stream.places.at(span)):
                out.online[span] = after(learned := horizon(places, *trial.timing))
                if out.top_online is not None:
                    out.top_online[span] = ranked(learned, labels.stream[places])
        if out.test is not None:
            out.test[:] = after(np.array([rows]))
        if out.top_test is not None and labels.test is not None:
            out.top_test[:] = ranked(np.array([rows]), labels.test)
    if stream.points is not None and out.tallies is not None:
        for point, learned in enumerate(stream.points.learned(trial.head.batch)):
            guesses = after(np.array([learned])).repeat(len(stream.points.truth))
            out.tallies[point] = stream.points.tally(point, 0, guesses)
    return out
