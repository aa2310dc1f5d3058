"""--top K from a head's scores: whether a row's class is among the K highest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream import InputError

Scores = NDArray[np.floating[Any]]


def checked_scores(output: Any, rows: int, classes: int) -> Scores:
    """A head's scores for the first `classes` classes. A table with room for more is cut."""
    scores = np.asarray(output)
    if scores.ndim != 2 or len(scores) != rows or scores.shape[1] < classes:
        raise InputError(
            f"Its scores have shape {scores.shape}, and should have a row for each row and a "
            f"column for each class: ({rows}, {classes})."
        )
    if scores.dtype.kind not in "fiub":
        raise InputError(f"Its scores are {scores.dtype} values, and should be numbers.")
    return scores[:, :classes] if scores.dtype.kind == "f" else scores[:, :classes].astype(float)


def among_top(
    scores: Scores, own: NDArray[np.int64], truth: NDArray[np.int64], top: int
) -> NDArray[np.bool_]:
    """From scores (n, C), the head's own predictions (n,) and the true classes (n,), or -1.

    The prediction ranks first. Of equal scores the class met first ranks higher, and a score of
    -inf or NaN is not ranked.
    """
    rows, classes = np.arange(len(scores)), np.arange(scores.shape[1])
    known = (truth >= 0) & (truth < len(classes))
    theirs = scores[rows, truth * known][:, None]
    ahead = (scores > theirs) | ((scores == theirs) & (classes < truth[:, None]))
    place = np.count_nonzero(ahead & (classes != own[:, None]), axis=1) + (own >= 0)
    ranked = known & (theirs[:, 0] > -np.inf) & (place < top)
    return np.asarray(ranked | ((own == truth) & (own >= 0)))


def scores_of_voted(output: Any, labels: NDArray[np.int64]) -> Scores:
    """A rule's scores, with -inf for each class that is not among a row's `labels` (n, k)."""
    given = checked_scores(output, len(labels), int(labels.max()) + 1)
    scores = np.full((len(labels), 1 + given.shape[1]), -np.inf)  # Never without a column.
    rows, places = np.nonzero(labels >= 0)
    scores[rows, labels[rows, places]] = given[rows, labels[rows, places]]
    return scores
