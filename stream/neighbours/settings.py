"""What the user asks of the neighbour search."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, one_of, real_number, whole_number

MODES = ("auto", "exact", "approx")
ENGINES = ("auto", "cpu", "faiss", "cuda")  # Those of `engines`, which --help must not import.
USUAL_RECALL = 0.98
APPROX_METHOD = 5  # Part of the cache's keys. Raise it with any change to an approximate graph.


@dataclass(frozen=True)
class Search:
    """How neighbours are found. `recall` and `seed` matter only to an approximate search."""

    mode: str = "exact"
    recall: float = USUAL_RECALL
    seed: int = 0
    engine: str = "cpu"
    # Whether `auto` took the engine, so that the CPU may stand in if it fails.
    engine_optional: bool = field(default=False, compare=False)

    @property
    def method(self) -> str:
        """How a resolved search is called in its graphs' names and keys. Never change it."""
        return "exact" if self.mode == "exact" else f"approx{self.recall}-seed{self.seed}"

    def cost(self, horizons: NDArray[np.int64]) -> float:
        """A figure in proportion to the time that queries with these horizons take."""
        return float((horizons if self.mode == "exact" else np.cbrt(horizons + 2.0**18)).sum())

    @classmethod
    def checked(cls, mode: str, recall: float, seed: int, engine: str) -> "Search":
        if not 0.5 <= real_number("recall", recall, 0) < 1:
            raise InputError(
                f"A recall of {recall} is out of range. Give a share from 0.5 to below 1, "
                "such as 0.98, or pass --search exact."
            )
        return cls(
            one_of("search", mode, MODES),
            float(recall),
            whole_number("search_seed", seed, 0),
            one_of("engine", engine, ENGINES),
        )
