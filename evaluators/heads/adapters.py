"""Learners from other libraries. None of them is imported until it is used."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.heads.interface import NONE, Codes, Rows
from stream.errors import InputError, whole_number

_ADAPTERS = {  # By a method that gives the library away.
    "partial_fit": "SklearnHead",
    "learn_one": "RiverHead",
    "named_parameters": "TorchHead",
}


def check_needs_no_adapter(head: object, name: str) -> None:
    """Raise for a bare model of a library that has an adapter here."""
    for method, adapter in _ADAPTERS.items():
        if hasattr(head, method):
            raise InputError(f"'{name}' has no learn and predict. Wrap it in evaluators.{adapter}.")


@contextmanager
def seeding_torch(seed: int | None, step: int = 0) -> Iterator[None]:
    """Within it, torch's random numbers depend on the seed and the step, and not on other heads.

    Step 0 is the making of a head. It does nothing without a seed, or before torch is imported.
    """
    if seed is None or "torch" not in sys.modules:
        yield
        return
    import torch

    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in cards)]
    states = [generator.get_state() for generator in generators]
    mixed = int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
    try:
        for generator in generators:
            generator.manual_seed(mixed)
        if (
            step == 0 and not cards
        ):  # The head may be the first to touch CUDA, which then applies it.
            torch.cuda.manual_seed_all(mixed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _classes_met(met: int, y: Codes, room: int, remedy: str) -> int:
    met = max(met, int(y.max()) + 1)
    if met > room:
        raise InputError(f"The stream has more than the {room} classes it allows. {remedy}")
    return met


class SklearnHead:
    """A scikit-learn classifier with `partial_fit`, which is called once a batch.

    scikit-learn wants its classes in advance, so `classes` is your own upper bound on their number.
    Classes not yet met are never predicted. `seed` becomes `random_state`, unless that is set.
    """

    def __init__(self, estimator: Any, classes: int, *, seed: int = 0) -> None:
        self.estimator, self.seed = estimator, seed
        self._room, self._met = whole_number("classes", classes, 2), 0

    def learn(self, x: Rows, y: Codes) -> None:
        first = not self._met
        self._met = _classes_met(self._met, y, self._room, "Give SklearnHead a larger `classes`.")
        if first and self.estimator.get_params().get("random_state", 0) is None:
            self.estimator.set_params(random_state=self.seed)
        self.estimator.partial_fit(x, y, classes=np.arange(self._room) if first else None)

    def scores(self, x: Rows) -> NDArray[Any] | None:
        """None if the estimator only predicts."""
        if self._met == 1:
            return np.zeros((len(x), 1))
        for method in ("decision_function", "predict_joint_log_proba", "predict_proba"):
            if hasattr(self.estimator, method):
                with np.errstate(all="ignore"):  # Classes with no rows may score NaN.
                    scores = getattr(self.estimator, method)(x)
                if scores.ndim == 1:  # Of the second class, against the first.
                    return np.stack([np.zeros_like(scores), scores], axis=1)
                return np.asarray(scores[:, : self._met])
        return None

    def predict(self, x: Rows) -> Codes:
        scores = self.scores(x)
        return np.asarray(self.estimator.predict(x) if scores is None else scores.argmax(axis=1))


class RiverHead:
    """A river classifier. It gets each row as a dict from column number to value."""

    def __init__(self, model: Any) -> None:
        self.model, self._met = model, 0

    def learn(self, x: Rows, y: Codes) -> None:
        for row, label in zip(x.tolist(), y.tolist(), strict=True):
            self.model.learn_one(dict(enumerate(row)), label)
            self._met = max(self._met, label + 1)

    def scores(self, x: Rows) -> NDArray[np.float64] | None:
        """Its probabilities, or None if it has none. A class with no probability is not ranked."""
        scores = np.full((len(x), self._met), -np.inf)
        try:
            for own, row in zip(scores, x.tolist(), strict=True):
                for label, chance in self.model.predict_proba_one(dict(enumerate(row))).items():
                    if chance > 0 and label < self._met:
                        own[int(label)] = chance
        except NotImplementedError:
            return None
        return scores

    def predict(self, x: Rows) -> Codes:
        labels = (self.model.predict_one(dict(enumerate(row))) for row in x.tolist())
        return np.array([NONE if label is None else label for label in labels], np.int64)


class TorchHead:
    """A torch module from rows (n, d) to logits (n, C), trained by one step a batch.

    `module` may be a function of d that makes one, so that `seed` covers its first weights.
    `optimiser` is a function of the parameters (plain SGD at rate 0.1 by default), and `loss` of
    logits and classes (cross-entropy). Both `loss` and predictions see only the classes met so far.
    """

    def __init__(
        self,
        module: Any,
        optimiser: Callable[[Any], Any] | None = None,
        loss: Callable[[Any, Any], Any] | None = None,
        *,
        seed: int = 0,
    ) -> None:
        self.module, self.seed, self.updates = module, seed, 0
        self._make_optimiser, self._loss = optimiser, loss
        self._optimiser: Any = None
        self._dim = self._met = 0

    def _begin(self, dim: int) -> None:
        import torch

        with seeding_torch(self.seed):
            if not isinstance(self.module, torch.nn.Module):
                self.module = self.module(dim)
        make = self._make_optimiser or (lambda parameters: torch.optim.SGD(parameters, lr=0.1))
        self._dim, self._optimiser = dim, make(self.module.parameters())

    def _logits(self, x: Rows) -> Any:
        import torch

        like = next(self.module.parameters())
        return self.module(torch.from_numpy(x).to(like.device, like.dtype))

    def learn(self, x: Rows, y: Codes) -> None:
        import torch

        if self._optimiser is None:
            self._begin(x.shape[1])
        self.updates += 1
        with seeding_torch(self.seed, self.updates), torch.enable_grad():
            self.module.train()
            logits = self._logits(x)
            self._met = _classes_met(self._met, y, logits.shape[1], "Give the module more outputs.")
            loss = self._loss or torch.nn.functional.cross_entropy
            self._optimiser.zero_grad()
            loss(logits[:, : self._met], torch.from_numpy(y).to(logits.device)).backward()
            self._optimiser.step()

    def scores(self, x: Rows) -> NDArray[np.float64]:
        import torch

        self.module.eval()
        with torch.no_grad():
            return np.asarray(self._logits(x)[:, : self._met].cpu().double())

    def predict(self, x: Rows) -> Codes:
        return np.asarray(self.scores(x).argmax(axis=1))

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Tensors go through torch's own format, and come back as weights only."""
        import torch

        if self._optimiser is None:
            return {}
        torch.save([self.module.state_dict(), self._optimiser.state_dict()], saved := io.BytesIO())
        counts = np.array([self._dim, self._met, self.updates])
        return {"counts": counts, "tensors": np.frombuffer(saved.getvalue(), np.uint8)}

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> None:
        import torch

        if "counts" in state:
            dim, self._met, self.updates = state["counts"].tolist()
            self._begin(dim)
            module, optimiser = torch.load(io.BytesIO(state["tensors"].data), weights_only=True)
            self.module.load_state_dict(module)
            self._optimiser.load_state_dict(optimiser)
