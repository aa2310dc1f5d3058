"""Linear heads on fixed random features: RanPAC and RanDumb."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from evaluators.heads.interface import Codes, Grid, Rows, Table
from evaluators.heads.prototypes import AnyRows, Doubles, InBlocks, times
from evaluators.heads.ridge import Ridge
from evaluators.heads.slda import Slda
from stream import InputError

_ORDINARY_LENGTHS = 2.0**-4, 2.0**7  # Of rows, for which float32 features lose nothing that counts.
_LARGEST_ANGLE = 1e12  # Beyond it float64 holds too few digits of a phase.


class _Lifted(InBlocks, ABC):
    """A head on features of x W. A row's own length decides the precision of its features.

    The product is float64 for all, so that the rows beside it do not change how it is rounded.
    """

    width: int
    seed: int

    def _begin(self, inner: Ridge | Slda) -> None:
        self._inner, self._projection = inner, np.zeros((0, 0))

    @property
    def state_bytes(self) -> int:
        """W was drawn as float32."""
        return self._inner.state_bytes + 4 * self._projection.size

    @abstractmethod
    def _features(self, projected: AnyRows) -> AnyRows: ...

    def _lengths(self, x: Rows) -> AnyRows:
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64)))

    def _lift(self, x: Rows) -> AnyRows:
        if not len(self._projection):
            shape = x.shape[1], self.width
            drawn = np.random.default_rng(self.seed).standard_normal(shape, np.float32)
            self._projection = drawn.astype(np.float64)
        lengths, projected = self._lengths(x), x @ self._projection
        unusual = (lengths < _ORDINARY_LENGTHS[0]) | (lengths > _ORDINARY_LENGTHS[1])
        if not unusual.any():
            return self._features(projected.astype(np.float32))
        projected[~unusual] = self._features(projected[~unusual].astype(np.float32))
        projected[unusual] = self._features(projected[unusual])
        return projected

    def learn(self, x: Rows, y: Codes) -> None:
        self._inner.learn(self._lift(x), y)

    def learn_between(
        self, x: Rows, y: Codes, queries: Rows, visible: Codes, scores: Table = None
    ) -> Codes:
        return self._inner.learn_between(self._lift(x), y, self._lift(queries), visible, scores)

    def predict(self, x: Rows) -> Codes:
        return self._inner.predict(self._lift(x))

    def scores(self, x: Rows) -> Doubles:
        return self._inner.scores(self._lift(x))


@dataclass
class RanPac(_Lifted):
    """`ridge` on ReLU(x W), for a standard Gaussian W with `width` columns."""

    width: int = 2000
    penalty: float = 1000.0
    seed: int = 0

    def __post_init__(self) -> None:
        self._begin(Ridge(self.penalty))

    def grid(self, size: float) -> Grid:
        return {"penalty": times(size, 1e3, 0.1, 1, 10, 100, 1e4, 1e5)}

    def _features(self, projected: AnyRows) -> AnyRows:
        return np.maximum(projected, 0, out=projected)


@dataclass
class RanDumb(_Lifted):
    """`slda` on `width` random Fourier features of the kernel exp(-gamma |x - z|^2)."""

    width: int = 2000
    gamma: float = 1.0
    shrinkage: float = 1e-4
    refresh: int = 5000
    seed: int = 0

    def __post_init__(self) -> None:
        self._begin(Slda(self.shrinkage, self.refresh))
        self._phases = (
            2 * np.pi * np.random.default_rng([self.seed, 1]).random(self.width, np.float32)
        )

    def grid(self, size: float) -> Grid:
        return {"gamma": times(1 / size, 1, 0.1, 0.3, 3), "shrinkage": [1e-4, 1e-6, 1e-5]}

    def settle(self) -> None:
        assert isinstance(self._inner, Slda)
        self._inner.settle()

    def _lengths(self, x: Rows) -> AnyRows:
        """In radians."""
        angles: AnyRows = super()._lengths(x) * (2 * self.gamma) ** 0.5
        if angles.max(initial=0) > _LARGEST_ANGLE:
            raise InputError(
                "The features are too large beside gamma for float64. "
                "Lower gamma, or pass --scale online."
            )
        return angles

    def _features(self, projected: AnyRows) -> AnyRows:
        projected *= (2 * self.gamma) ** 0.5
        projected += self._phases
        np.cos(projected, out=projected)
        projected *= (2 / self.width) ** 0.5
        return projected

    def idle_options(self) -> dict[str, str]:
        assert isinstance(self._inner, Slda)
        return self._inner.idle_options()
