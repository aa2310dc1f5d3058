"""A linear classifier trained on the incoming batch alone."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from evaluators.heads.interface import Codes, Grid, Rows, Table
from evaluators.heads.linear import (
    Rate,
    Scores,
    hinge_gradient,
    linear_model,
    paces,
    softmax_gradient,
)
from evaluators.heads.prototypes import part
from evaluators.heads.row_steps import BLOCK_ROWS
from evaluators.heads.state import ArrayState


@dataclass
class Sgd(ArrayState):
    """One gradient step a batch, on the cross-entropy or the multi-class hinge loss.

    lr=auto suits any batch, and features of any scale. `pace` multiplies the rate.
    """

    loss: Literal["ce", "hinge"] = "ce"
    lr: Rate = "auto"
    weight_decay: float = 0.0
    pace: float = 1.0

    block_rows = BLOCK_ROWS

    def __post_init__(self) -> None:
        self._model, self.updates = linear_model(self.lr, self.pace, self.weight_decay), 0

    def grid(self, size: float) -> Grid:
        return paces(self.lr, [1.0, 0.03, 0.1, 0.3, 3.0, 10.0, 30.0])

    @property
    def state_bytes(self) -> int:
        return self._model.state_bytes

    def learn(self, x: Rows, y: Codes) -> None:
        gradient = softmax_gradient if self.loss == "ce" else hinge_gradient
        x = self._model.meet(x, y)
        self._model.step((x, gradient(self._model.incoming_scores(x), y)))
        self.updates += 1

    def learn_between(
        self, x: Rows, y: Codes, queries: Rows, visible: Codes, scores: Table = None
    ) -> Codes:
        """One step for each row: together while the model is float32, and then one by one."""
        found, quick = np.empty_like(visible), self._model.rows_in_float32(x, y)
        if quick:
            now = slice(visible.searchsorted(quick, "right"))
            block = x[:quick], y[:quick], queries[now], visible[now], part(scores, now)
            found[now] = self._model.step_on_each(*block, hinge=self.loss == "hinge")
            self.updates += quick
        for j in range(quick, len(x)):
            self.learn(x[j : j + 1], y[j : j + 1])
            now = slice(*visible.searchsorted([j + 1, j + 2]))
            own = self.scores(queries[now])
            found[now] = own.argmax(axis=1)
            if scores is not None:
                scores[now, : own.shape[1]] = own
        return found

    def scores(self, x: Rows) -> Scores:
        return self._model.scores(self._model.seen(x))

    def predict(self, x: Rows) -> Codes:
        return self._model.best(self._model.seen(x))
