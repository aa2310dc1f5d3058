"""The network that is trained: a backbone, a neck that gives the embedding, and a classifier."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from extract.continual.options import Recipe
from extract.own_code import blamed, own_definition
from extract.settings import Settings
from extract.sources.source import digest_of_file
from stream.errors import InputError, suggest
from stream.runtime.atomic import replacing
from stream.runtime.formats import DAMAGE, NewerFormat, check_format

FORMAT = 1
_KEY = "replay-stream step"
_HALF = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class TrainableBackbone:
    """The network before the projector, which each run makes anew."""

    make: Callable[[], nn.Module]  # With its starting weights: the same each time, or random.
    width: int
    mean: tuple[float, ...] = _HALF
    std: tuple[float, ...] = _HALF
    digest: str | None = None  # Of the starting weights, or of the user's file.
    file: Path | None = None


def _output_width(make: Callable[[], Any], recipe: Recipe) -> int:
    try:
        with torch.no_grad():
            _, width = make().eval()(torch.zeros(2, 3, *recipe.size)).shape
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"'{recipe.backbone}' does not turn an image of {recipe.size[0]}x{recipe.size[1]} into "
            f"one vector ({str(error).partition(chr(10))[0]}). Choose another --size or --backbone."
        ) from None
    return int(width)


def backbone_for(recipe: Recipe, start: Path) -> TrainableBackbone:
    """The recipe's backbone. Starting weights that are not random pass through the file `start`."""
    if ".py:" in recipe.backbone:
        if recipe.weights != "none":
            raise InputError("Your own backbone loads its own weights. Leave out --weights.")
        file, make, _ = own_definition(recipe.backbone)
        digest = digest_of_file(file)
        with blamed(file):
            return TrainableBackbone(make, _output_width(make, recipe), digest=digest, file=file)
    import timm  # It takes seconds, which the other kinds of backbone can do without.

    from extract.network.backbone import load_backbone, save_backbone

    if recipe.weights != "none":
        weights = None if recipe.weights == "hub" else recipe.weights
        if weights and not Path(weights).is_file():
            raise InputError(f"{weights} is not a file. Pass --weights hub, none or a file.")
        settings = Settings(backbone=recipe.backbone, weights=weights, size=recipe.size, crop=None)
        record, pixels, width = save_backbone(settings, start)
        network = load_backbone(record, recipe.size, start).requires_grad_(True)
        start.unlink()
        colour = pixels.mean, pixels.std
        return TrainableBackbone(lambda: copy.deepcopy(network), width, *colour, record["sha256"])
    name = recipe.backbone.partition(".")[0]
    if not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'. {suggest(name, timm.list_models())}")
    fixed = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    options: dict[str, Any] = {"num_classes": 0} | ({"img_size": recipe.size} if fixed else {})

    def random() -> nn.Module:
        return timm.create_model(name, **options)

    return TrainableBackbone(random, _output_width(random, recipe))


@contextmanager
def _reading_weights(path: Path) -> Iterator[None]:
    try:
        yield
    except NewerFormat:
        raise
    except (safetensors.SafetensorError, *DAMAGE):
        raise InputError(
            f"{path} is damaged, or is not from train-continual. Move its step's folder and the "
            "later ones away to train them again."
        ) from None


def check_weights(path: Path) -> None:
    """Raise unless the file's header is that of a step's weights."""
    with _reading_weights(path), safetensors.safe_open(path, "pt") as file:
        check_format(path, json.loads((file.metadata() or {})[_KEY])["format"], FORMAT)


class Model(nn.Module):
    """`earlier` and `current` are the classifier's rows for earlier steps, and for this one."""

    def __init__(self, backbone: TrainableBackbone, recipe: Recipe) -> None:
        super().__init__()
        self.backbone = backbone.make()
        self._narrow = recipe.precision == "bfloat16"
        projects = backbone.width != recipe.dim or isinstance(self.backbone, nn.Identity)
        self.projector = (
            nn.Linear(backbone.width, recipe.dim, bias=False) if projects else nn.Identity()
        )
        self.norm = nn.BatchNorm1d(recipe.dim)
        self.earlier = nn.Parameter(torch.empty(0, recipe.dim))
        self.current = nn.Parameter(torch.empty(0, recipe.dim))

    def embed(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._narrow):
            features = self.backbone(inputs)
        embeddings: Tensor = self.norm(self.projector(features.float()))
        return embeddings

    def cpu_copy(self) -> "Model":
        """The same network on the CPU and all in float32, to check a GPU against."""
        twin = copy.deepcopy(self).cpu().eval()
        twin._narrow = False
        return twin

    def remove_neck(self) -> None:
        """Make `embed` give the backbone's own features, and not a random projection of them."""
        self.add_module("projector", nn.Identity())
        self.add_module("norm", nn.Identity())

    def begin_step(self, identities: int) -> None:
        self.earlier = nn.Parameter(torch.cat([self.earlier, self.current]).detach())
        fresh = 0.01 * torch.randn(identities, self.earlier.shape[1])
        self.current = nn.Parameter(fresh.to(self.earlier.device))

    def save(self, path: Path) -> None:
        tensors = {
            key: value.cpu().contiguous().clone() for key, value in self.state_dict().items()
        }
        metadata = {_KEY: json.dumps({"format": FORMAT})}
        with replacing(path) as temporary:
            temporary.write_bytes(safetensors.torch.save(tensors, metadata))

    def load(self, path: Path) -> None:
        check_weights(path)
        with _reading_weights(path):
            tensors = safetensors.torch.load_file(path)
            for name in ("earlier", "current"):
                setattr(self, name, nn.Parameter(tensors[name].to(self.earlier.device, copy=True)))
            self.load_state_dict(tensors)
