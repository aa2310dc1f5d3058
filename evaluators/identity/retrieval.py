"""Query against gallery, as in re-identification: CMC, mAP and mINP.

The ranks come from embeddings, or from a matrix of distances. The scores follow from them alike.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from evaluators.identity.bounds import Floats
from evaluators.identity.embeddings import (
    CMC_RANKS,
    Comparison,
    Embeddings,
    RetrievalRules,
    Scores,
    check_comparable,
    cmc,
    shared_codes,
    tie_notes,
    tops,
)
from evaluators.identity.ranks import DROPPED, Integers, RowsAhead, Side, count_ahead, query_blocks
from stream.errors import InputError
from stream.importers.interface import InputArray

_WORSE_THAN_CHANCE = 2 / 3  # By chance, a wrong row is closer than a match half of the time.


def _sides(query: Embeddings, gallery: Embeddings | None, *, cameras: bool) -> tuple[Side, Side]:
    other = query if gallery is None else gallery
    labels = shared_codes(query.identities, other.identities, junk=True)
    places: list[Integers] | list[None] = [None, None]
    if cameras and query.groups is not None and other.groups is not None:
        places = shared_codes(query.groups, other.groups)
    elif cameras and (query.groups is not None or other.groups is not None):
        raise InputError(
            f"Only one of {query.name} and {other.name} has cameras. Give them for both, or pass "
            "--no-cameras."
        )
    elif gallery is None:  # A camera for each row keeps it from matching itself.
        places = [np.arange(len(query))] * 2
    return Side(query.features, labels[0], places[0]), Side(other.features, labels[1], places[1])


def _per_query(starts: Integers, ahead: Integers, ap: str) -> NDArray[np.float64]:
    """The first match's rank, AP and INP, as (3, queries with a match)."""
    sizes = np.diff(starts)
    found = np.arange(1, len(ahead) + 1) - np.repeat(starts[:-1], sizes)
    ranks = found + ahead
    precision = found / ranks
    if ap == "trapezoid":
        precision = (precision + np.where(ranks > 1, (found - 1) / np.maximum(ranks - 1, 1), 1)) / 2
    firsts, sizes = starts[:-1][sizes > 0], sizes[sizes > 0]
    averages = np.add.reduceat(precision, firsts) / sizes
    return np.array([ranks[firsts], averages, sizes / ranks[firsts + sizes - 1]])


def _nothing_to_find(
    query: Embeddings, gallery: Embeddings | None, sides: tuple[Side, Side]
) -> str:
    """The message that says why no query has a match."""
    ours, theirs = (side.labels[side.labels != DROPPED] for side in sides)
    labels_match = np.isin(ours, theirs).any() if gallery else len(np.unique(ours)) < len(ours)
    if labels_match:
        cameras = np.concatenate([side.cameras for side in sides if side.cameras is not None])
        cause = "Every row" if len(np.unique(cameras)) == 1 else "Each query's every match"
        return (
            f"{cause} is on the same camera, so the camera rule leaves no query a match. Check "
            "the cameras, or pass --no-cameras."
        )
    if gallery is None:
        return f"No identity in {query.name} has two rows, so nothing can match. Check the labels."
    return (
        f"No query's identity is in the gallery: {query.name} starts with '{query.identities[0]}', "
        f"and {gallery.name} with '{gallery.identities[0]}' (-1 is junk). Check the labels."
    )


def _scores(
    query: Embeddings,
    gallery: Embeddings | None,
    sides: tuple[Side, Side],
    parts: Sequence[Sequence[NDArray[np.float64]]],
    rules: RetrievalRules,
    metric: str,
) -> Scores:
    """The means over queries. `parts` hold `_per_query` for each field of `RowsAhead`."""
    if not parts:
        raise InputError(_nothing_to_find(query, gallery, sides))
    given, best, worst = np.concatenate(parts, axis=2)
    scored = given.shape[1] if rules.unmatched == "skip" else len(query)

    def means(values: NDArray[np.float64]) -> Scores:
        averages, inverses = (100 * values[1:].sum(1) / scored).tolist()
        return tops(values[0].astype(np.int64), scored) | {"mAP": averages, "mINP": inverses}

    ties, warnings = tie_notes(means(best), means(worst), "The earlier gallery row goes first.")
    kept = int(np.count_nonzero(sides[1].labels != DROPPED))
    return means(given) | {
        "queries": scored,
        "skipped": len(query) - scored,
        "gallery": kept,
        "junk": len(sides[1].labels) - kept,
        "metric": metric,
        "ap": rules.ap,
        "camera_rule": rules.cameras and query.groups is not None,
        "cmc": cmc(given[0].astype(np.int64), scored, min(CMC_RANKS, kept)),
        "ties": ties,
        "warnings": warnings,
    }


def retrieval(
    query: Embeddings, gallery: Embeddings | None, how: Comparison, rules: RetrievalRules
) -> Scores:
    """CMC, mAP and mINP. With no gallery, each row is a query against all the others."""
    if gallery is not None:
        check_comparable(query, gallery)
    ours, theirs = sides = _sides(query, gallery, cameras=rules.cameras)
    parts, copies = [], 0
    for queries, labels, matches in query_blocks(ours, theirs, how.threads, cosine=how.cosine):
        if len(matches.rows):
            counts = count_ahead(
                queries, labels, theirs.features, theirs.labels, matches, how.threads
            )
            parts.append([_per_query(matches.starts, own, rules.ap) for own in counts])
            copies += int(np.count_nonzero(matches.distances == 0))
    scores = _scores(query, gallery, sides, parts, rules, how.metric)
    if copies and gallery and ours.cameras is None:
        scores["warnings"].append(
            f"{copies:,} matches are at distance 0 from their query. If the gallery holds the "
            "queries themselves, give cameras, or score it alone against itself."
        )
    return scores


def _check_shape(matrix: InputArray, queries: int, gallery: int) -> None:
    if matrix.shape == (queries, gallery):
        return
    remedy = "Give a row for each query and a column for each gallery image, junk included."
    if matrix.shape == (gallery, queries):
        remedy = "It is transposed: save it with a row for each query."
    raise InputError(
        f"{matrix.name} is {matrix.shape[0]:,} x {matrix.shape[1]:,}, but the labels are of "
        f"{queries:,} queries and {gallery:,} gallery images. {remedy}"
    )


def _ahead_in_row(distances: Floats, matches: Integers, wrong: NDArray[np.bool_]) -> RowsAhead:
    """The `wrong` rows that are ahead of each of one query's `matches`, nearest match first."""
    matches = matches[np.argsort(distances[matches], kind="stable")]
    ordered = np.sort(distances[wrong])
    nearer = np.searchsorted(ordered, distances[matches], "left")
    as_near = np.searchsorted(ordered, distances[matches], "right")
    ahead = nearer.copy()
    for at in np.flatnonzero(as_near > nearer):
        row = matches[at]
        ahead[at] += np.count_nonzero(wrong[:row] & (distances[:row] == distances[row]))
    return RowsAhead(ahead, nearer, as_near)


def matrix_retrieval(
    query: Embeddings, gallery: Embeddings | None, matrix: InputArray, rules: RetrievalRules
) -> Scores:
    """The scores of `retrieval` from a `matrix` (queries, gallery). Features are not read."""
    ours, theirs = sides = _sides(query, gallery, cameras=rules.cameras)
    _check_shape(matrix, len(ours.labels), len(theirs.labels))
    kept, parts = theirs.labels != DROPPED, []
    closer, pairs = 0, 0  # Of all pairs of a wrong row and a match: where the wrong one is closer.
    for at, distances in enumerate(chain.from_iterable(matrix.chunks())):
        same = theirs.labels == ours.labels[at]
        matches, wrong = np.flatnonzero(kept & same), kept & ~same
        if ours.cameras is not None and theirs.cameras is not None:
            matches = matches[theirs.cameras[matches] != ours.cameras[at]]
        if len(matches):
            counts = _ahead_in_row(distances, matches, wrong)
            parts.append([_per_query(np.array([0, len(matches)]), own, rules.ap) for own in counts])
            closer += int(counts.nearer.sum())
            pairs += len(matches) * int(np.count_nonzero(wrong))
    scores = _scores(query, gallery, sides, parts, rules, "given")
    if closer > _WORSE_THAN_CHANCE * pairs:
        scores["warnings"].append(
            f"In {matrix.name}, true matches have larger values than most wrong rows. If these are "
            "similarities, negate them: the smallest value ranks first."
        )
    return scores
