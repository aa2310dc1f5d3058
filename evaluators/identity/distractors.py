"""MegaFace's identification: a probe's mate is hidden among 10, 100, ... distractors."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from evaluators.identity.embeddings import (
    Comparison,
    Embeddings,
    Scores,
    check_comparable,
    shared_codes,
    tie_notes,
)
from evaluators.identity.ranks import Side, count_ahead, query_blocks
from stream.errors import InputError, whole_number
from stream.runtime.progress import progress

USUAL_RANKS = (1, 10)


def _sizes(rows: int) -> list[int]:
    return [*(10**power for power in range(1, 10) if 10**power < rows), rows]


def distractors(
    probes: Embeddings, others: Embeddings, how: Comparison, ranks: Sequence[int] = USUAL_RANKS
) -> Scores:
    """How often a mate is within each rank, among the first 10, 100, ... rows of `others`.

    Each ordered pair of one identity's probes is a trial.
    """
    check_comparable(probes, others)
    ranks = sorted({whole_number("A rank", rank, 1) for rank in ranks})
    labels = shared_codes(probes.identities, probes.identities, junk=True)[0]
    side, sizes = Side(probes.features, labels, np.arange(len(probes))), _sizes(len(others))
    nobody = np.full(len(others), len(probes))  # A label that no probe has.
    round_ranks = (k * 10**power for power in range(10) for k in (1, 2, 5))
    points = sorted({*ranks, *(rank for rank in round_ranks if rank <= len(others))})
    # Both `hits` and `ahead` count twice: with ties going to the mate, and against it.
    hits, trials = np.zeros((2, len(sizes), len(points)), np.int64), 0
    with progress("Scoring", len(probes) * len(others)) as task:
        for queries, own, matches in query_blocks(side, side, how.threads, cosine=how.cosine):
            if not len(matches.rows):
                continue
            trials += len(matches.rows)
            ahead = np.zeros((2, len(matches.rows)), np.int64)
            for n, (start, stop) in enumerate(pairwise([0, *sizes])):
                span = range(start, stop)
                found = count_ahead(
                    queries, own, others.features, nobody, matches, how.threads, span
                )
                ahead += [found.nearer, found.as_near]
                hits[:, n] += [np.searchsorted(np.sort(counts), points) for counts in ahead]
                task.advance(0, len(own) * len(span))
    if not trials:
        raise InputError(f"No identity in {probes.name} has two rows, so there is no mate to find.")
    given, worst = (
        {
            str(size): {f"rank{k}": row[points.index(k)] for k in ranks}
            for size, row in zip(sizes, table, strict=True)
        }
        for table in (100 * hits / trials).tolist()
    )
    most = str(sizes[-1])
    ties, warnings = tie_notes(given[most], worst[most], "The mate goes first, as in MegaFace.")
    return given[most] | {
        "distractors": len(others),
        "by_distractors": given,
        "trials": trials,
        "probes": len(probes),
        "metric": how.metric,
        "cmc_ranks": points,
        "cmc": (100 * hits[0, -1] / trials).tolist(),
        "ties": ties,
        "warnings": warnings,
    }
