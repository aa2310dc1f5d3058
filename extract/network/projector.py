"""The projector's file, and the last steps from a backbone's features to the stored ones."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from stream.errors import InputError
from stream.runtime.atomic import replacing
from stream.runtime.formats import DAMAGE, NewerFormat, check_format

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
