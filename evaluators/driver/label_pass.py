"""The pass of heads that see labels alone, such as `blind`."""

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.trial import Predictions, Trial
from evaluators.heads.interface import NONE, LabelRule

LABELS_AT_ONCE = 2**18


def _guesses(
    rule: LabelRule, labels: NDArray[np.int32], counts: NDArray[np.int64]
) -> NDArray[np.int32]:
    """The rule's prediction after learning each of these ascending `counts` of the labels."""
    start, stop = max(0, int(counts[0]) - rule.window), int(counts[-1])
    if not stop:
        return np.full(len(counts), NONE, np.int32)
    return rule.after_each(labels[start:stop])[counts - start]


def label_pass(stream: OrderedStream, trial: Trial) -> Predictions:
    out, released = Predictions.blank(stream), stream.released(trial.storage)
    rule, rows = trial.build(), stream.protocol.rows

    def after(learned: NDArray[np.int64]) -> NDArray[np.int32]:
        return _guesses(rule, released.labels, released.before(stream.labels.warm_rows + learned))

    with out.running():
        step = max(LABELS_AT_ONCE, rule.window)
        for start in range(0, rows, step):
            out.online[start : start + step] = after(trial.horizons(start, min(start + step, rows)))
        if out.test is not None:
            out.test[:] = after(np.array([rows]))
    if stream.points is not None and out.tallies is not None:
        for point, learned in enumerate(stream.points.learned(trial.head.batch)):
            guesses = after(np.array([learned])).repeat(len(stream.points.truth))
            out.tallies[point] = stream.points.tally(point, 0, guesses)
    return out
