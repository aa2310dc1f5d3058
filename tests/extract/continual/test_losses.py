from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from extract.continual.losses import Finetune, Fkd, Lfl, Lwf


def test_losses():
    rng = np.random.default_rng(0)
    names = "logits", "earlier_logits", "old_logits", "embeddings", "old_embeddings"
    given = SimpleNamespace(**{name: rng.normal(0, 3, (6, 9)) for name in names})
    given.earlier_logits[:2] = given.old_logits[:2] + rng.normal(0, 0.01, (2, 9))
    tensors = {name: torch.tensor(values) for name, values in vars(given).items()}
    batch = SimpleNamespace(**tensors, labels=torch.arange(6), step=2)
    usual = -log_softmax(given.logits, 1).diagonal().mean()
    whole, relaxed = [], []
    for old, new in zip(given.old_logits / 3, given.earlier_logits / 3, strict=True):
        whole.append(entropy(softmax(old), softmax(new)))
        top = np.argsort(-old)[:4]
        p, q = softmax(old[top]), softmax(new[top])
        relaxed.append(max(0, entropy(p, q) - 0.1 * entropy(p)))
    assert 0 < np.count_nonzero(relaxed) < 6
    for loss, penalty in (
        (Finetune(), 0),
        (Lfl(2), np.square(given.embeddings - given.old_embeddings)),
        (Lwf(2, temperature=3), whole),
        (Fkd(2, temperature=3, top=4, margin=0.1), relaxed),
        (Fkd(2, temperature=3, margin=0), whole),
    ):
        assert float(loss(batch)) == pytest.approx(usual + 2 * np.mean(penalty))
