"""Fitting the projector as Prabhu et al. 2023 do: Linear, BatchNorm, ReLU, Linear, by SGD."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from extract.network.projector import Projector
from stream.errors import InputError
from stream.runtime.progress import log, progress

_BATCH, _RATE, _MOMENTUM, _DECAY = 896, 0.2, 0.9, 1e-4
_LEAST_EPOCHS, _LEAST_UPDATES = 10, 300
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 10_000
_BUFFER_VALUES, _RUN = 2**26, 32

Rows = NDArray[np.int64]
Reader = Callable[[Rows], Tensor]  # Ascending rows -> their features, (n, dim) float32.


def _buffers(usable: NDArray[np.bool_], size: int, rng: np.random.Generator) -> Iterator[Rows]:
    """The usable rows once, as random short runs, so that a split of any size is read in pieces."""
    runs = rng.permutation(math.ceil(len(usable) / _RUN))
    for chosen in np.array_split(runs, math.ceil(len(usable) / size)):
        rows = (np.sort(chosen)[:, None] * _RUN + np.arange(_RUN)).ravel()
        rows = rows[rows < len(usable)]
        yield rows[usable[rows]]


def _accuracy(network: nn.Module, read: Reader, rows: Rows, classes: Tensor) -> float:
    network.eval()
    with torch.no_grad():
        batches = np.array_split(rows, math.ceil(len(rows) / _BATCH))
        right = sum(int((network(read(b)).argmax(1) == classes[b]).sum()) for b in batches)
    return right / len(rows)


def fit_projector(
    read: Reader,
    width: int,
    labels: NDArray[Any],
    dim: int,
    epochs: int | None,
    seed: int,
    device: str,
) -> Projector:
    """`labels` holds a code for each row of `pretrain`, whose features are `width` wide."""
    # Classes are numbered as they appear, so the result does not depend on how labels sort.
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    classes = torch.from_numpy(firsts.argsort().argsort()[codes])
    if len(firsts) < 2 or len(labels) < 3:
        raise InputError(
            f"'pretrain' has {len(labels)} rows of {len(firsts)} classes, too few to fit a "
            "projector. Start again with --replace, and with a larger --pretrain-share, --shuffle "
            "or --projector none."
        )
    rng = np.random.default_rng(seed)
    count = min(math.ceil(_HELD_OUT_SHARE * len(labels)), _MOST_HELD_OUT)
    held_out = np.sort(rng.choice(len(labels), count, replace=False))
    usable = np.ones(len(labels), bool)
    usable[held_out] = False
    fitted = len(labels) - count
    epochs = epochs or max(_LEAST_EPOCHS, math.ceil(_LEAST_UPDATES / math.ceil(fitted / _BATCH)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        first = nn.Linear(width, dim)
        network = nn.Sequential(first, nn.BatchNorm1d(dim), nn.ReLU(), nn.Linear(dim, len(firsts)))
    network.to(device)
    optimiser = torch.optim.SGD(network.parameters(), _RATE, _MOMENTUM, weight_decay=_DECAY)
    size, seen = max(_BUFFER_VALUES // width, _BATCH), 0
    held, features = np.empty(0, np.int64), torch.empty(0)
    with progress("Fitting the projector", epochs * fitted) as task, torch.enable_grad():
        for rows in (rows for _ in range(epochs) for rows in _buffers(usable, size, rng)):
            if not np.array_equal(rows, held):
                held, features = rows, read(rows).to(device)
            for batch in np.array_split(rng.permutation(len(rows)), math.ceil(len(rows) / _BATCH)):
                optimiser.param_groups[0]["lr"] = _RATE * (1 - seen / (epochs * fitted))
                optimiser.zero_grad()
                targets = classes[rows[batch]].to(device)
                torch.autograd.backward(
                    nn.functional.cross_entropy(network(features[batch]), targets)
                )
                optimiser.step()
                seen += len(batch)
                task.advance(0, len(batch))
    network.cpu().requires_grad_(False)
    if not first.weight.isfinite().all():
        raise InputError("Fitting the projector diverged. Check the scale of the features.")
    accuracy = _accuracy(network, read, held_out, classes)
    log.info(
        "Projector: held-out accuracy %.4f on %s rows of 'pretrain', after %s epochs on the other "
        "%s (%s classes).",
        accuracy,
        *(f"{n:,}" for n in (count, epochs, fitted, len(firsts))),
    )
    about = {"held_out_accuracy": accuracy, "held_out_rows": count, "fitted_rows": fitted}
    about |= {"classes": len(firsts), "epochs": epochs, "seed": seed}
    return Projector(first.weight.data, first.bias.data, about)
