"""The rows that a neighbour head must vote on, so that its sampled predictions are the whole run's.

Most heads need the sampled rows alone. One that chooses among candidates, as `acm` does among its
values of k, also needs the window of rows that decided each choice.
"""

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.trial import Trial
from stream.horizon import horizon
from stream.rows import read_only


def chooses(trial: Trial) -> bool:
    """Whether it has several candidates. A user's rule is asked about one made-up row."""
    head = trial.head
    if head.kind != "rule":
        return head.choice is not None
    labels, ages = np.zeros((1, head.k), np.int64), 1 + np.arange(head.k)[None]
    try:
        with np.errstate(all="ignore"):
            output = trial.build()(*map(read_only, (labels, np.zeros((1, head.k)), ages)))
        return np.size(output) > 1
    except (Exception, SystemExit):  # If it fails on real rows too, its trial reports that.
        return True


def deciding_rows(
    trial: Trial, stream: OrderedStream, rows: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The rows whose votes decide the trial's choices at `rows`, and wherever it is tested."""
    head, warm, released = trial.head, stream.labels.warm_rows, stream.released(trial.storage)
    assert head.choice
    learned = [horizon(rows, head.batch, trial.delay)]
    if stream.labels.test is not None:
        learned.append(np.array([stream.protocol.rows]))
    if stream.points is not None:
        learned.append(stream.points.learned(head.batch))
    labelled = released.before(warm + np.concatenate(learned)) - warm
    needed = np.zeros(len(released.labels) - warm, np.bool_)  # Among the stream's labelled rows.
    for end in np.unique(labelled - labelled % head.choice.period).tolist():
        needed[max(end - head.choice.window, 0) : end] = True
    found = np.flatnonzero(needed)
    return found if released.rows is None else released.rows[warm + found] - warm
