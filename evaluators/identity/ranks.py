"""What the protocols share once they have ranks: the CMC curve, and how far ties could move it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evaluators.identity.embeddings import Scores

CMC_RANKS = 50


def cmc(ranks: NDArray[np.int64], trials: int, length: int) -> list[float]:
    """Percent of the trials with a rank of at most 1, 2, ... `length`."""
    hits = np.bincount(ranks[ranks <= length], minlength=length + 1)[1:].cumsum()
    return [100 * hit / trials for hit in hits.tolist()]


def tops(ranks: NDArray[np.int64], trials: int) -> Scores:
    curve = cmc(ranks, trials, 10)
    return {f"top{k}": curve[k - 1] for k in (1, 5, 10)}


def tie_notes(best: Scores, worst: Scores, rule: str) -> tuple[Scores, Sequence[str]]:
    """The range of each score that ties could move, and a warning if there is one."""
    ranges = {name: [worst[name], best[name]] for name in best if best[name] != worst[name]}
    moves = ", ".join(
        f"{name} from {low:.4f} to {high:.4f}" for name, (low, high) in ranges.items()
    )
    warning = f"Some wrong rows are exactly as near as a true match. {rule} Another order could "
    return ranges, [f"{warning}put {moves}."] if ranges else []
