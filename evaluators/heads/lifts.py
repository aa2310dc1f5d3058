"""Linear heads on fixed random features: RanPAC and RanDumb."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.prototypes import InBlocks
from evaluators.heads.ridge import Ridge
from evaluators.heads.slda import Slda


class _Lifted(InBlocks):
    width: int
    seed: int

    def _begin(self, inner: Ridge | Slda) -> None:
        self._inner, self._projection = inner, np.zeros((0, 0), np.float32)

    @abstractmethod
    def _features(self, projected: Rows) -> Rows: ...

    def _lift(self, x: Rows) -> Rows:
        if not len(self._projection):
            shape = x.shape[1], self.width
            self._projection = np.random.default_rng(self.seed).standard_normal(shape, np.float32)
        return self._features(x @ self._projection)

    def learn_between(self, x: Rows, y: Codes, queries: Rows, visible: Codes) -> Codes:
        return self._inner.learn_between(self._lift(x), y, self._lift(queries), visible)

    def predict(self, x: Rows) -> Codes:
        return self._inner.predict(self._lift(x))


@dataclass
class RanPac(_Lifted):
    """`ridge` on ReLU(x W), for a standard Gaussian W with `width` columns."""

    width: int = 2000
    penalty: float = 1000.0
    seed: int = 0

    def __post_init__(self) -> None:
        self._begin(Ridge(self.penalty))

    def _features(self, projected: Rows) -> Rows:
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

    def _features(self, projected: Rows) -> Rows:
        waves = np.cos(projected * (2 * self.gamma) ** 0.5 + self._phases)
        return np.asarray(waves * (2 / self.width) ** 0.5, np.float32)
