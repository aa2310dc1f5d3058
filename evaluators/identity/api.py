"""The public entry, for arrays in memory. It imports no compiler until it is called."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evaluators.identity.distances import check_no_metric, checked_matrix
from evaluators.identity.embeddings import AP_RULES, Embeddings, RetrievalRules, comparison
from stream.errors import InputError, one_of
from stream.importers.arrays import held
from stream.importers.interface import InputArray
from stream.runtime.progress import log
from stream.store.in_place import split_over


def _side(
    name: str, features: ArrayLike, labels: ArrayLike, cameras: ArrayLike | None
) -> Embeddings:
    if not np.size(labels):
        raise InputError(f"There are no {name} rows. Give at least one.")
    split = split_over(name, {"features": features, "labels": labels, "groups": cameras})
    return Embeddings(f"the {name}", split.features, *map(split.column, split.columns))


def _matrix(distances: ArrayLike) -> InputArray:
    try:
        values = np.asarray(distances)
    except ValueError:
        raise InputError("distances has rows of different lengths. Give a matrix.") from None
    return checked_matrix("distances", held(values))


def score_retrieval(
    query_f: ArrayLike | None,
    query_label: ArrayLike,
    gallery_f: ArrayLike | None,
    gallery_label: ArrayLike,
    *,
    query_cam: ArrayLike | None = None,
    gallery_cam: ArrayLike | None = None,
    distances: ArrayLike | None = None,
    metric: str = "euclidean",
    ap: str = "plain",
    threads: int | None = None,
) -> dict[str, Any]:
    """What `score-identities retrieval --json` prints, for features (rows, dim) and their columns.

    >>> scores = score_retrieval([[0.0]], ["ann"], [[1.0], [2.0]], ["bob", "ann"])
    >>> scores["top1"], scores["mAP"]
    (0.0, 50.0)

    With `distances` (queries, gallery), those give the ranks, and the features may be None.

    >>> score_retrieval(None, ["ann"], None, ["bob", "ann"], distances=[[0.7, 0.2]])["top1"]
    100.0
    """
    from evaluators.identity.retrieval import matrix_retrieval, retrieval

    how, rules = comparison(metric, threads), RetrievalRules(ap=one_of("ap", ap, AP_RULES))
    if distances is not None:  # The sides need a row for each label, which is never read.
        check_no_metric(metric)
        query_f, gallery_f = (np.zeros((np.size(own), 1)) for own in (query_label, gallery_label))
    if query_f is None or gallery_f is None:
        raise InputError("Give the features of both sides, or a matrix as `distances`.")
    query = _side("query", query_f, query_label, query_cam)
    gallery = _side("gallery", gallery_f, gallery_label, gallery_cam)
    if distances is None:
        scores = retrieval(query, gallery, how, rules)
    else:
        scores = matrix_retrieval(query, gallery, _matrix(distances), rules)
    for warning in scores["warnings"]:
        log.warning("%s", warning)
    return scores
