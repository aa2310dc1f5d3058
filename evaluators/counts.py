"""What a report needs of one result, as integer counts whose size does not grow with the stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.intervals import Blocks, in_blocks

Pair = NDArray[Any]  # (2, n): correct rows, and scored rows.


@dataclass(frozen=True, eq=False)
class Counts:
    t: NDArray[np.int64]
    online: Pair  # Among the first t rows.
    classes: Pair  # For each class of the stream.
    test: Pair | None  # Among the last h test rows, so that its second row is h.
    test_classes: Pair | None
    spans: Mapping[str, Blocks]  # For each key of IR.
    open_blocks: Blocks | None = None  # Of a sample, or where many rows could not be right.
    # At the end, for each task's test rows, the task of the class predicted; and last, of none.
    confusion: NDArray[Any] | None = None

    @cached_property
    def scores(self) -> dict[str, Blocks]:
        """Under their names in tables: a_T, IR_all and so on."""
        a_T = in_blocks(self.online) if self.open_blocks is None else self.open_blocks
        return ({"a_T": a_T} if self.online[1, -1] else {}) | {
            f"IR_{k}": v for k, v in self.spans.items()
        }

    def arrays(self) -> dict[str, NDArray[Any]]:
        named = {name: getattr(self, name) for name in ("t", *_PAIRS, *_IF_ANY)}
        named |= {f"IR_{key}": blocks for key, blocks in self.spans.items()}
        return {name: array for name, array in named.items() if array is not None}

    @classmethod
    def unscored(cls, rows: int, classes: int) -> "Counts":
        """Those of a head that predicts none of the stream's rows."""
        online, by_class = (np.zeros((2, width), np.int64) for width in (1, classes))
        return cls(np.array([rows]), online, by_class, None, None, {})

    @classmethod
    def of_arrays(cls, named: Mapping[str, NDArray[Any]]) -> "Counts":
        spans = {name[3:]: blocks for name, blocks in named.items() if name.startswith("IR_")}
        test = named.get("test"), named.get("test_classes")
        more = map(named.get, _IF_ANY)
        return cls(named["t"], named["online"], named["classes"], *test, spans, *more)

    @classmethod
    def mean(cls, seeds: Sequence["Counts"]) -> "Counts":
        every = [counts.arrays() for counts in seeds]
        shared = [
            name for name in every[0] if len({np.shape(own.get(name, 0)) for own in every}) == 1
        ]
        means = {name: np.mean([arrays[name] for arrays in every], axis=0) for name in shared}
        return cls.of_arrays(means | {"t": seeds[0].t})


_PAIRS = "online", "classes", "test", "test_classes"
_IF_ANY = "open_blocks", "confusion"


def by_class(truth: NDArray[np.int32], hits: NDArray[np.bool_], classes: int) -> Pair:
    """From the labels of some scored rows, and which of them were predicted."""
    wrong, right = np.bincount(2 * truth + hits, minlength=2 * classes).reshape(classes, 2).T
    return np.stack([right, right + wrong])


def balanced(classes: Pair | None) -> float | None:
    """The mean accuracy of the classes that have scored rows, if any has."""
    if classes is None or not classes[1].any():
        return None
    right, scored = classes[:, classes[1] > 0]
    return float((right / scored).mean())
