"""What a loss sees, and the losses of Zhao et al. 2020 (arXiv 2006.04455)."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from extract.continual.model import Model
from stream.errors import InputError, real_number, whole_number


@dataclass
class Batch:
    """n rows of one step. Each output is computed when a loss first asks for it."""

    inputs: Tensor  # Augmented images (n, 3, height, width), or stored features (n, width).
    labels: Tensor  # (n,), counting this step's identities from 0.
    step: int  # From 1.
    model: Model
    old_model: Model | None  # Frozen as the step began. None in the first step.

    @cached_property
    def embeddings(self) -> Tensor:
        """The model's embeddings (n, dim)."""
        return self.model.embed(self.inputs)

    @cached_property
    def logits(self) -> Tensor:
        """The classifier's outputs (n, this step's identities)."""
        return self.embeddings @ self.model.current.T

    @cached_property
    def earlier_logits(self) -> Tensor:
        """The classifier's outputs (n, earlier steps' identities)."""
        return self.embeddings @ self.model.earlier.T

    @cached_property
    def old_embeddings(self) -> Tensor:
        if self.old_model is None:
            raise ValueError("The first step has no old model: test batch.step > 1.")
        with torch.no_grad():
            return self.old_model.embed(self.inputs)

    @cached_property
    def old_logits(self) -> Tensor:
        """The old model's `earlier_logits`."""
        embeddings = self.old_embeddings
        assert self.old_model
        return embeddings @ self.old_model.earlier.T


@dataclass(frozen=True)
class Finetune:
    def __call__(self, batch: Batch) -> Tensor:
        return cross_entropy(batch.logits, batch.labels)


@dataclass(frozen=True)
class _Regularised:
    weight: float = 1.0

    def __post_init__(self) -> None:
        real_number("weight", self.weight, 0)

    def penalty(self, batch: Batch) -> Tensor:
        """Each row's penalty (n,) for moving away from the old model."""
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Tensor:
        loss = cross_entropy(batch.logits, batch.labels)
        return loss if batch.step == 1 else loss + self.weight * self.penalty(batch).mean()


@dataclass(frozen=True)
class Lfl(_Regularised):
    """The mean squared difference between the old and the new embedding."""

    def penalty(self, batch: Batch) -> Tensor:
        return (batch.embeddings - batch.old_embeddings).square().mean(1)


@dataclass(frozen=True)
class Lwf(_Regularised):
    """KL(p || q), for the old and the new softmax over all earlier identities."""

    temperature: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if real_number("temperature", self.temperature, 0) == 0:
            raise InputError("temperature must be above 0.")

    def divergence(self, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (n, classes) -> KL(p || q) and H(p), each (n,)."""
        log_p, log_q = ((logits / self.temperature).log_softmax(1) for logits in (old, new))
        p = log_p.exp()
        return (p * (log_p - log_q)).sum(1), -(p * log_p).sum(1)

    def penalty(self, batch: Batch) -> Tensor:
        return self.divergence(batch.old_logits, batch.earlier_logits)[0]


@dataclass(frozen=True)
class Fkd(Lwf):
    """max(0, KL(p || q) - margin H(p)), over the old model's `top` identities for the row."""

    top: int = 200
    margin: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("top", self.top, 2)
        real_number("margin", self.margin, 0)

    def penalty(self, batch: Batch) -> Tensor:
        old, chosen = batch.old_logits.topk(min(self.top, batch.old_logits.shape[1]), sorted=False)
        divergence, entropy = self.divergence(old, batch.earlier_logits.gather(1, chosen))
        return (divergence - self.margin * entropy).clamp_min(0)
