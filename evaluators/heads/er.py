"""Experience replay, with the ACE loss and MIR sampling as options."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from evaluators.heads.interface import Codes, Grid, Past, Rows
from evaluators.heads.linear import (
    MANY_ROWS,
    Rate,
    Scores,
    cross_entropy,
    linear_model,
    paces,
    softmax_gradient,
)
from evaluators.heads.state import ArrayState
from stream.runtime.limits import MAX_ROWS


@dataclass
class Er(ArrayState):
    """One gradient step a batch, on it and on `replay` times as many rows of those it holds.

    Under `ace` the incoming rows compete only among the classes in their batch. `mir` draws `pool`
    times too many, and keeps those whose loss a step on the incoming rows would raise most.
    `lr` and `pace` are as for `sgd`.
    """

    loss: Literal["ce", "ace"] = "ce"
    sampling: Literal["uniform", "mir"] = "uniform"
    replay: int = 1
    pool: int = 5
    lr: Rate = "auto"
    weight_decay: float = 0.0
    seed: int = 0
    pace: float = 1.0

    def __post_init__(self) -> None:
        self._model, self.updates = linear_model(self.lr, self.pace, self.weight_decay), 0
        self._rng, self._rows = np.random.default_rng(self.seed), 0

    def grid(self, size: float) -> Grid:
        return {"replay": [1, 4], **paces(self.lr, [1.0, 0.03, 0.1, 0.3, 3.0, 10.0])}

    @property
    def state_bytes(self) -> int:
        return self._model.state_bytes

    def use_past(self, past: Past, capacity: int | None) -> None:
        self._past, self._capacity = past, capacity or MAX_ROWS

    def _gradient(self, scores: Scores, y: Codes, incoming: int) -> Scores:
        """The loss's gradient, for rows of which the first `incoming` are new."""
        if self.loss == "ace":
            present = scores[:incoming, y[:incoming]]
            scores[:incoming] = -np.inf
            scores[:incoming, y[:incoming]] = present
        return softmax_gradient(scores, y)

    def _drawn(self, count: int) -> tuple[Rows, Codes]:
        x, y = self._past(self._rng.integers(min(self._rows, self._capacity), size=count))
        return self._model.seen(x), y

    def _recalled(self, x: Rows, y: Codes) -> tuple[Rows, Codes]:
        wanted = self.replay * len(x)
        if self.sampling == "uniform":
            return self._drawn(wanted)
        old_x, old_y = self._drawn(self.pool * wanted)
        before = self._model.scores(old_x)
        trial = self._gradient(self._model.scores(x), y, len(x))
        after = self._model.scores_after(old_x, before, x, trial)
        harm = cross_entropy(after, old_y) - cross_entropy(before, old_y)
        kept = np.argsort(-harm, kind="stable")[:wanted]
        return old_x[kept], old_y[kept]

    def learn(self, x: Rows, y: Codes) -> None:
        model, incoming = self._model, len(x)
        x = model.meet(x, y)
        old_x, old_y = self._recalled(x, y) if self._rows else (x[:0], y[:0])
        if incoming < MANY_ROWS or not self._rows:
            x, y = np.concatenate([x, old_x]), np.concatenate([y, old_y])
            model.step((x, self._gradient(model.scores(x), y, incoming)))
        else:
            new = self._gradient(model.incoming_scores(x), y, incoming)
            model.step((x, new), (old_x, softmax_gradient(model.scores(old_x), old_y)))
        self._rows += incoming
        self.updates += 1

    def predict(self, x: Rows) -> Codes:
        return self._model.best(self._model.seen(x))

    def scores(self, x: Rows) -> Scores:
        return self._model.scores(self._model.seen(x))

    def idle_options(self) -> dict[str, str]:
        """The options that have had no effect on the stream's predictions, each with the reason."""
        if self.sampling == "uniform" and self.pool != Er.pool:
            return {"pool": "only sampling=mir draws a pool"}
        return {}
