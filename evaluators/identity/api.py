"""The public entry, for arrays in memory. It imports no compiler until it is called."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evaluators.identity.embeddings import AP_RULES, Embeddings, RetrievalRules, comparison
from stream.errors import InputError, one_of
from stream.runtime.progress import log
from stream.store.in_place import from_arrays


def _side(
    name: str, features: ArrayLike, labels: ArrayLike, cameras: ArrayLike | None
) -> Embeddings:
    if not np.size(labels):
        raise InputError(f"There are no {name} rows. Give at least one.")
    try:
        split = from_arrays(features, labels, groups=cameras)["train"]
        return Embeddings(f"the {name}", split.features, *map(split.column, split.columns))
    except InputError as error:
        raise InputError(str(error).replace("the train ", f"the {name} ")) from None


def score_retrieval(
    query_f: ArrayLike,
    query_label: ArrayLike,
    gallery_f: ArrayLike,
    gallery_label: ArrayLike,
    *,
    query_cam: ArrayLike | None = None,
    gallery_cam: ArrayLike | None = None,
    metric: str = "euclidean",
    ap: str = "plain",
    threads: int | None = None,
) -> dict[str, Any]:
    """What `score-identities retrieval --json` prints, for features (rows, dim) and their columns.

    >>> scores = score_retrieval([[0.0]], ["ann"], [[1.0], [2.0]], ["bob", "ann"])
    >>> scores["top1"], scores["mAP"]
    (0.0, 50.0)
    """
    from evaluators.identity.retrieval import retrieval

    query = _side("query", query_f, query_label, query_cam)
    gallery = _side("gallery", gallery_f, gallery_label, gallery_cam)
    rules = RetrievalRules(ap=one_of("ap", ap, AP_RULES))
    scores = retrieval(query, gallery, comparison(metric, threads), rules)
    for warning in scores["warnings"]:
        log.warning("%s", warning)
    return scores
