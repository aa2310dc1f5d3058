"""Top-1 by the nearest class centre. A probe never contributes to its own centre."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from evaluators.identity.bounds import Floats, Vectors, as_vectors, distances
from evaluators.identity.embeddings import (
    CMC_RANKS,
    Comparison,
    Embeddings,
    Scores,
    check_comparable,
    cmc,
    shared_codes,
    tie_notes,
    tops,
)
from evaluators.identity.ranks import DROPPED, Integers, Matches, count_ahead
from stream.errors import InputError
from stream.runtime.compiler import compiled
from stream.store.codes import by_first_appearance
from stream.store.features import Features, RandomAccess, row_spans

BLOCK_VALUES = 2**22


def _blocks(features: Features, *, cosine: bool) -> Iterator[tuple[slice, Vectors]]:
    for span in row_spans(len(features), max(1, BLOCK_VALUES // features.shape[1])):
        yield span, as_vectors(features[span], cosine=cosine)


@compiled
def _add(sums: Floats, rows: Vectors, classes: Integers) -> None:
    for row in range(len(classes)):
        if classes[row] != DROPPED:
            for column in range(sums.shape[1]):
                sums[classes[row], column] += rows.values[row, column] * rows.weights[row]


def _classes(probes: Embeddings, gallery: Embeddings) -> tuple[Integers, Integers]:
    """Both sides' classes, numbered in the gallery's order.

    Junk is DROPPED, and so is a probe whose identity the gallery lacks.
    """
    ours, theirs = shared_codes(probes.identities, gallery.identities, junk=True)
    known, _ = by_first_appearance(theirs[theirs != DROPPED])
    numbers = np.full(max(ours.max(), theirs.max()) + 2, DROPPED)  # The last is for DROPPED.
    numbers[known] = np.arange(len(known))
    return numbers[ours], numbers[theirs]


def _keys(side: Embeddings, classes: Integers) -> Iterator[list[object]]:
    """For each row, what tells its image within its class: its embedding, and any path."""
    for span, rows in _blocks(side.features, cosine=False):
        for row, values in enumerate(rows.values, span.start):
            keys: list[object] = [(classes[row], hash(values.tobytes()))]
            if side.ids is not None and side.ids.dtype == object:
                keys.append((classes[row], side.ids[row]))
            yield keys


def _own_rows(
    probes: Embeddings, ours: Integers, gallery: Embeddings, theirs: Integers
) -> Integers:
    """The gallery row that each probe is, or -1."""
    rows = {key: row for row, keys in enumerate(_keys(gallery, theirs)) for key in keys}
    found = (next((rows[k] for k in keys if k in rows), -1) for keys in _keys(probes, ours))
    return np.fromiter(found, np.int64, len(probes))


def centres(probes: Embeddings, gallery: Embeddings | None, how: Comparison) -> Scores:
    """The rank of each probe's own centre among all the centres, as Top-k and CMC.

    With no gallery, the probes make the centres. Under cosine, these are means of unit rows.
    """
    source = probes if gallery is None else gallery
    check_comparable(probes, source)
    ours, theirs = _classes(probes, source)
    inside = _own_rows(probes, ours, gallery, theirs) if gallery else np.arange(len(probes))
    sizes = np.bincount(theirs[theirs != DROPPED])
    scored = np.append(sizes, 0)[ours] > (inside >= 0)
    if not scored.any():
        raise InputError(
            f"No probe of {probes.name} has another row of its identity in {source.name} to make "
            "a centre from. Check the labels."
        )
    sums = np.zeros((len(sizes), source.features.shape[1]))
    for span, rows in _blocks(source.features, cosine=how.cosine):
        _add(sums, rows, theirs[span])
    means = Features([(sums / sizes[:, None]).astype(np.float32)])
    members = RandomAccess(source.features)
    parts = []
    for span, rows in _blocks(probes.features, cosine=how.cosine):
        chosen = np.flatnonzero(scored[span])
        if not len(chosen):
            continue
        classes, own = ours[span][chosen], inside[span][chosen]
        selves = as_vectors(members[np.maximum(own, 0)], cosine=how.cosine)
        # Each probe's own centre, with the probe taken out of it.
        rest = sums[classes] - selves.values * (selves.weights * (own >= 0))[:, None]
        rest /= (sizes[classes] - (own >= 0))[:, None]
        found = distances(rows, chosen, as_vectors(rest, cosine=how.cosine), np.arange(len(chosen)))
        matches = Matches(np.concatenate([[0], scored[span].cumsum()]), found, classes)
        parts.append(
            count_ahead(rows, ours[span], means, np.arange(len(means)), matches, how.threads)
        )
    ranks: NDArray[np.int64] = np.concatenate(parts, axis=1) + 1
    count = ranks.shape[1]
    given, best, worst = (tops(own, count) for own in ranks)
    ties, warnings = tie_notes(best, worst, "The earlier identity in the gallery goes first.")
    return given | {
        "queries": count,
        "skipped": len(probes) - count,
        "centres": len(sizes),
        "left_out_of_centre": int(np.count_nonzero(inside[scored] >= 0)),
        "metric": how.metric,
        "cmc": cmc(ranks[0], count, min(CMC_RANKS, len(sizes))),
        "ties": ties,
        "warnings": warnings,
    }
