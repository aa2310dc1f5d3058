"""What the user asks of the neighbour search."""

from dataclasses import dataclass

from stream.errors import InputError, one_of, real_number, whole_number

MODES = ("auto", "exact", "approx")
ENGINES = ("auto", "cpu", "faiss", "cuda")
USUAL_RECALL = 0.98


@dataclass(frozen=True)
class Search:
    """`recall` and `seed` matter only to an approximate search."""

    mode: str = "exact"
    recall: float = USUAL_RECALL
    seed: int = 0
    engine: str = "cpu"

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
