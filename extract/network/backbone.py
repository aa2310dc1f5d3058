"""The frozen network: fetched once into the job's folder, and loaded from there by every worker."""

from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import nn

from extract.images import Preprocessing
from extract.settings import Settings
from extract.sources.source import digest_of_file
from stream.errors import InputError, suggest
from stream.runtime.atomic import replacing
from stream.runtime.progress import log

_USUAL_SIZE = (224, 224)


def _first_line(error: Exception) -> str:
    return (
        str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(". ")
        or type(error).__name__
    )


def _created(name: str, size: tuple[int, int] | None, pretrained: bool) -> Any:
    def create(**more: Any) -> Any:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **more)

    network = create()
    config = network.pretrained_cfg
    if size and config.get("fixed_input_size") and size != tuple(config["input_size"][1:]):
        network = create(img_size=size)  # timm resamples the position embeddings.
    return network.eval().requires_grad_(False)


def fetched(settings: Settings) -> Any:
    """The named network, with the hub's weights unless the settings give a file."""
    name = settings.backbone
    if ":" not in name:  # As in hf-hub:OWNER/MODEL.
        architecture = name.partition(".")[0]
        if not timm.is_model(architecture):
            remedy = suggest(architecture, timm.list_models())
            if Path(name).exists():
                remedy = "For a file, name its architecture: --backbone resnet50 --weights FILE."
            raise InputError(f"timm has no model '{name}'. {remedy}")
        if "." in name and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
            raise InputError(f"timm has no weights '{name}'. {suggest(name, tagged)}")
    try:
        return _created(name, settings.size, pretrained=settings.weights is None)
    except Exception as error:  # The hub's client raises many kinds.
        raise InputError(
            f"The backbone '{name}' could not be fetched ({_first_line(error)}). Run "
            "extract-features --fetch where the Hugging Face hub can be reached, name another "
            "backbone as in --backbone resnet50.a1_in1k, or give its weights with --weights FILE."
        ) from None


def _load_file(network: Any, file: Path, name: str) -> None:
    try:
        state = timm.models.load_state_dict(str(file), weights_only=True)
    except Exception:
        raise InputError(
            f"{file} cannot be read as plain tensors, and pickled objects are never loaded. "
            "Save the model's state_dict() as .safetensors or .pth."
        ) from None
    heads = network.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    wanted = network.state_dict()
    state = {
        key: value for key, value in state.items() if key in wanted or not key.startswith(heads)
    }
    faults = [f"it has no {k}" for k in wanted if k not in state and "num_batches" not in k]
    faults += [f"{key} has no place" for key in state if key not in wanted]
    faults += [
        f"{key} has another shape"
        for key in wanted
        if key in state and getattr(state[key], "shape", None) != wanted[key].shape
    ]
    if faults:
        raise InputError(
            f"{file} does not fit '{name}': {faults[0]} ({len(faults):,} such faults). "
            "Name the architecture that it was saved from with --backbone."
        )
    network.load_state_dict(state, strict=False)


def _width(network: nn.Module, name: str, size: tuple[int, int]) -> int:
    try:
        shape = network(torch.zeros(1, 3, *size)).shape
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise InputError(
            f"'{name}' cannot take images of {size[0]}x{size[1]} ({_first_line(error)}). "
            "Choose another --size."
        ) from None
    if len(shape) != 2:
        raise InputError(f"'{name}' gives no single vector for an image. Name another backbone.")
    return int(shape[1])


def save_backbone(settings: Settings, path: Path) -> tuple[dict[str, Any], Preprocessing, int]:
    """Saves the weights at `path`. Returns their record, the network's input, and its width."""
    network, name = fetched(settings), settings.backbone
    config = network.pretrained_cfg
    if settings.weights is not None:
        _load_file(network, Path(settings.weights), name)
        name = name if ":" in name else name.partition(".")[0]  # A tag names the hub's weights.
    elif "." not in name and ":" not in name and config.get("tag"):
        name = f"{name}.{config['tag']}"
    own_size = tuple(config["input_size"][1:]) if config.get("fixed_input_size") else _USUAL_SIZE
    size = settings.size or own_size
    dim = _width(network, name, size)
    with replacing(path) as temporary:
        tensors = {key: value.contiguous().clone() for key, value in network.state_dict().items()}
        temporary.write_bytes(safetensors.torch.save(tensors))
    log.info("Backbone: %s, %dx%d pixels to %d-d.", settings.weights or name, *size, dim)
    colour = tuple(config["mean"]), tuple(config["std"])
    record = {"name": name, "sha256": digest_of_file(path), "timm": timm.__version__}
    return record, Preprocessing(size, settings.crop, settings.interpolation, *colour), dim


def load_backbone(record: dict[str, Any], size: tuple[int, int], path: Path) -> nn.Module:
    if not path.is_file() or digest_of_file(path) != record["sha256"]:
        raise InputError(f"{path} is missing or damaged. Remove its folder to start the job again.")
    network: nn.Module = _created(record["name"], size, pretrained=False)
    network.load_state_dict(safetensors.torch.load_file(path))
    return network
