"""The projector: its file, the last steps to the stored features, and how it is fitted.

It is fitted as Prabhu et al. 2023 do: Linear, BatchNorm, ReLU, Linear, by SGD.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stream.errors import InputError
from stream.runtime.atomic import replacing
from stream.runtime.formats import DAMAGE, NewerFormat, check_format
from stream.runtime.progress import log, progress

FORMAT = 1
_KEY = "replay-stream projector"


@dataclass(frozen=True)
class Projector:
    """The MLP's first layer, whose output is the feature."""

    weight: Tensor  # (dim, backbone's dim)
    bias: Tensor
    about: dict[str, Any]  # The backbone that it belongs to, and how it was fitted.


def write_projector(path: Path, projector: Projector) -> None:
    tensors = {"weight": projector.weight, "bias": projector.bias}
    metadata = {_KEY: json.dumps({"format": FORMAT, **projector.about})}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def read_projector(path: Path) -> Projector:
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get(_KEY, '{"format": 1}'))
            check_format(path, about.pop("format"), FORMAT)
            weight, bias = (file.get_tensor(name).float().clone() for name in ("weight", "bias"))
    except NewerFormat:
        raise
    except (safetensors.SafetensorError, *DAMAGE) as error:
        raise InputError(
            f"{path} is not a projector ({error}). Give the projector.safetensors of a store."
        ) from None
    if (
        weight.ndim != 2
        or bias.shape != weight.shape[:1]
        or not (weight.sum(1) + bias).isfinite().all()
    ):
        raise InputError(f"{path} must hold a finite weight (out, in) and bias (out). Restore it.")
    return Projector(weight, bias, about)


def check_fit(projector: Projector, path: Path, backbone: dict[str, Any] | None, dim: int) -> None:
    remedy = "Name the backbone that it was fitted on, or pass --projector train."
    if (taken := projector.weight.shape[1]) != dim:
        raise InputError(f"{path} takes {taken}-d features, but these are {dim}-d. {remedy}")
    fitted = projector.about.get("backbone")
    if fitted and backbone and fitted["sha256"] != backbone["sha256"]:
        raise InputError(f"{path} was fitted on other weights ({fitted['name']}). {remedy}")
    if fitted and backbone and fitted.get("pooling") != backbone.get("pooling"):
        raise InputError(f"{path} was fitted with --pooling {fitted.get('pooling')}. {remedy}")


@dataclass(frozen=True)
class Output:
    projector: Projector | None
    normalise: bool
    dtype: str

    def __call__(self, features: Tensor) -> dict[str, NDArray[Any]]:
        """(n, backbone's dim) float32 -> "features" as stored, and their "norms" before scaling."""
        if self.projector:
            features = torch.addmm(self.projector.bias, features, self.projector.weight.T)
        norms = torch.linalg.vector_norm(features, dim=1)
        if self.normalise:
            features = features / torch.where(norms > 0, norms, 1)[:, None]
        stored = features.to(getattr(torch, self.dtype)).numpy()
        if not (norms.isfinite().all() and np.isfinite(stored).all()):
            raise InputError(
                "A feature is infinite or NaN. Check the weights, or start again with "
                "--precision float32 --dtype float32."
            )
        return {"features": stored, "norms": norms.numpy()}


_BATCH, _RATE, _MOMENTUM, _DECAY = 896, 0.2, 0.9, 1e-4
_LEAST_EPOCHS, _LEAST_UPDATES = 10, 300
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 10_000
_BUFFER_VALUES, _RUN = 2**26, 32

RowNumbers = NDArray[np.int64]
Reader = Callable[[RowNumbers], Tensor]  # Ascending rows -> their features, (n, dim) float32.


def _buffers(
    usable: NDArray[np.bool_], size: int, rng: np.random.Generator
) -> Iterator[RowNumbers]:
    """The usable rows once, as random short runs, so that a split of any size is read in pieces."""
    runs = rng.permutation(math.ceil(len(usable) / _RUN))
    for chosen in np.array_split(runs, math.ceil(len(usable) / size)):
        rows = (np.sort(chosen)[:, None] * _RUN + np.arange(_RUN)).ravel()
        rows = rows[rows < len(usable)]
        yield rows[usable[rows]]


def _accuracy(network: nn.Module, read: Reader, rows: RowNumbers, classes: Tensor) -> float:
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
