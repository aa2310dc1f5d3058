"""A linear classifier trained on the incoming batch alone."""

from dataclasses import dataclass
from typing import Literal

from evaluators.heads.interface import Codes, Rows
from evaluators.heads.linear import Linear, hinge_gradient, softmax_gradient
from evaluators.heads.state import ArrayState


@dataclass
class Sgd(ArrayState):
    """One gradient step a batch, on the cross-entropy or the multi-class hinge loss."""

    loss: Literal["ce", "hinge"] = "ce"
    lr: float = 1.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._model, self.updates = Linear(self.lr, self.weight_decay), 0

    def learn(self, x: Rows, y: Codes) -> None:
        gradient = softmax_gradient if self.loss == "ce" else hinge_gradient
        self._model.meet(x, y)
        self._model.step((x, gradient(self._model.incoming_scores(x), y)))
        self.updates += 1

    def predict(self, x: Rows) -> Codes:
        return self._model.best(x)
