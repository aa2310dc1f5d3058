"""The frozen network: fetched once into the job's folder, and loaded from there by every worker.

A backbone is a timm model, a transformers model, or the user's own FILE.py:NAME. Its record, which
goes into the plan and the store's manifest, holds all that is needed to build it with no network.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors.torch
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from timm.data.config import resolve_data_config
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from extract.images import Preprocessing
from extract.network.checkpoint import load_checkpoint
from extract.own_code import blamed, returned_by
from extract.settings import (
    AUTO,
    PAPER_BACKBONE,
    PAPER_CROP,
    PAPER_INTERPOLATION,
    PAPER_SIZE,
    Settings,
    weights_file,
)
from extract.sources.source import digest_of_file, is_own_code
from stream.errors import InputError, suggest
from stream.runtime import extras
from stream.runtime.atomic import replacing
from stream.runtime.progress import log
from stream.runtime.user_code import file_and_name

Record = dict[str, Any]
_FOR_A_FILE = "For a file, name its architecture: --backbone resnet50 --weights FILE."


class Fetched(NamedTuple):
    network: nn.Module
    record: Record
    preprocessing: Preprocessing


def fetched(settings: Settings) -> Fetched:
    """The named network, with the hub's weights unless the settings give a file."""
    name = settings.backbone or PAPER_BACKBONE
    if is_own_code(name):
        found = _from_own_code(name, settings)
    elif ":" not in name and ("/" in name or (Path(name).is_dir() and not _is_timm_model(name))):
        found = _from_transformers(name, settings)
    else:
        found = _from_timm(name, settings)
    if settings.pooling and "pooling" not in found.record:
        raise InputError(f"--pooling is for transformers models. '{name}' does its own pooling.")
    colours: Record = {"mean": settings.mean, "std": settings.std}
    given = {key: value for key, value in colours.items() if value is not None}
    return found._replace(preprocessing=replace(found.preprocessing, **given))


def _resized(own: Preprocessing, settings: Settings) -> Preprocessing:
    """`own`, with the size, crop and interpolation that the settings give in place of its own."""
    size, crop = settings.size or own.size, own.crop if settings.crop == AUTO else settings.crop
    method = own.interpolation if settings.interpolation == AUTO else settings.interpolation
    squashed = tuple(int(side / crop) for side in size) if own.resize and crop else None
    return replace(own, size=size, crop=crop, interpolation=method, resize=squashed)


def _as_the_paper(mean: Sequence[float], std: Sequence[float]) -> Preprocessing:
    return Preprocessing(PAPER_SIZE, PAPER_CROP, PAPER_INTERPOLATION, tuple(mean), tuple(std))


def save_backbone(settings: Settings, path: Path) -> tuple[Record, Preprocessing, int]:
    """Saves the weights at `path`. Returns their record, the network's input, and its width."""
    network, record, preprocessing = fetched(settings)
    dim = _width(network, settings.backbone or PAPER_BACKBONE, preprocessing.size)
    with replacing(path) as temporary:
        tensors = {key: value.contiguous().clone() for key, value in network.state_dict().items()}
        temporary.write_bytes(safetensors.torch.save(tensors))
    pooling = f", with --pooling {record['pooling']}" if "pooling" in record else ""
    name = settings.weights or record["name"]
    log.info("Backbone: %s, %dx%d pixels to %d-d%s.", name, *preprocessing.size, dim, pooling)
    log.info("Images are %s.", preprocessing.described())
    return {"name": record["name"], "sha256": digest_of_file(path)} | record, preprocessing, dim


def load_backbone(record: Record, size: tuple[int, int], path: Path, code: str = "") -> nn.Module:
    """The network that `save_backbone` saved. `code` is where a FILE.py:NAME now lies."""
    if not path.is_file() or digest_of_file(path) != record["sha256"]:
        raise InputError(f"{path} is missing or damaged. Remove its folder to start the job again.")
    if "code" in record:
        network, digest = built_by(code, seed=0)
        if digest != record["code"]:
            raise InputError(
                f"{code}, or a module that it imports, has changed since the job began. "
                "Restore it, or start again with --replace."
            )
    elif "transformers" in record:
        extras.require("transformers", f"The backbone '{record['name']}'")
        from extract.network import huggingface

        network = huggingface.rebuilt(record, size)
    elif "config" in record:  # A copy of its repository's config.json.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(record["config"]))
            network = _timm_model(f"local-dir:{folder}", size, pretrained=False)
    else:
        network = _timm_model(record["name"], size, pretrained=False)
    try:
        network.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError:
        raise InputError(
            f"'{record['name']}' has other layers here than where the job was prepared. Install "
            "the same versions of its libraries, or start again with --replace."
        ) from None
    return network.eval().requires_grad_(False)


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0].partition(". ")[0]
    return line.rstrip(". ") or type(error).__name__


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The hub's client raises many kinds.
        if Path(name.removeprefix("local-dir:")).is_dir():
            raise InputError(
                f"The backbone '{name}' could not be read ({_first_line(error)}). Its folder must "
                "hold its configuration, its weights and, for transformers, its image processor."
            ) from None
        raise InputError(
            f"The backbone '{name}' could not be fetched ({_first_line(error)}). Check its name, "
            "run extract-features --fetch where the Hugging Face hub can be reached, name another "
            "backbone as in --backbone resnet50.a1_in1k, or give its weights with --weights FILE."
        ) from None


def _config(name: str) -> Record:
    """The config.json of a folder or of a repository on the hub. It is empty if there is none."""
    scheme, _, place = name.rpartition(":")
    with _fetching(name):
        if scheme == "local-dir" or (not scheme and Path(place).is_dir()):
            file = Path(place, "config.json")
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        repository, _, revision = place.partition("@")
        try:
            copy = huggingface_hub.hf_hub_download(
                repository, "config.json", revision=revision or None
            )
        except LocalEntryNotFoundError:  # The hub could not be reached.
            raise
        except EntryNotFoundError:
            return {}
        return dict(json.loads(Path(copy).read_bytes()))


def _wrong_kind(name: str, config: Record, library: str) -> InputError:
    place = name.rpartition(":")[2]
    if "architecture" in config:
        scheme = "local-dir" if Path(place).is_dir() else "hf-hub"
        remedy = f"It is a timm model: write --backbone {scheme}:{place}"
    elif "model_type" in config:
        remedy = f"It is a transformers model: write --backbone {place}"
    else:
        remedy = "It has no config.json of one. Build it in your own code: --backbone FILE.py:NAME"
    return InputError(f"'{name}' is not a {library} model. {remedy}")


def _from_transformers(name: str, settings: Settings) -> Fetched:
    if Path(name).is_file():
        raise InputError(f"'{name}' is a file, not a model. {_FOR_A_FILE}")
    if not Path(name).is_dir() and (name.startswith(".") or len(Path(name).parts) != 2):
        raise InputError(
            f"{name} does not exist. Name a model's folder, or OWNER/MODEL on the hub."
        )
    config = _config(name)
    if "model_type" not in config:
        raise _wrong_kind(name, config, "transformers")
    extras.require("transformers", f"The backbone '{name}'")
    from extract.network import huggingface

    is_changed = (settings.size, settings.crop, settings.interpolation) != (None, AUTO, AUTO)
    with _fetching(name):
        whole = huggingface.config_of(name, config["model_type"])
        own, flipped = huggingface.own_preprocessing(name, exactly=not is_changed)
        paper = replace(_as_the_paper(own.mean, own.std), size=own.size)
        pixels = _resized(paper, settings) if is_changed else own
        network, record = huggingface.fetched(name, settings, whole, pixels.size, flipped=flipped)
    return Fetched(network, record, pixels)


def _is_timm_model(name: str) -> bool:
    return timm.is_model(name.partition(".")[0])


def _timm_model(name: str, size: tuple[int, int] | None, *, pretrained: bool) -> Any:
    def create(**more: Any) -> Any:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **more)

    network = create()
    config = network.pretrained_cfg
    if size and config.get("fixed_input_size") and size != tuple(config["input_size"][1:]):
        network = create(img_size=size)  # timm resamples the position embeddings.
    return network


def timm_preprocessing(about: Record, settings: Settings) -> Preprocessing:
    """The steps of timm's own evaluation, from a model's `pretrained_cfg` and the settings."""
    own = _as_the_paper(about["mean"], about["std"])
    if settings.backbone is not None:
        data = resolve_data_config(pretrained_cfg=about)
        if data["crop_mode"] == "border" and settings.crop == AUTO:
            raise InputError(
                f"timm pads images to a square for '{settings.backbone}', which is not done here. "
                "Pass --crop 1 to keep their centre, or --no-crop to stretch them."
            )
        size = data["input_size"][1], data["input_size"][2]
        own = replace(own, size=size, crop=data["crop_pct"], interpolation=data["interpolation"])
        if (data["crop_mode"], settings.crop) == ("squash", AUTO):
            own = replace(own, resize=size)
    return _resized(own, settings)


def _from_timm(name: str, settings: Settings) -> Fetched:
    given = weights_file(settings)
    record: Record = {"name": name, "timm": timm.__version__}
    architecture = name.partition(".")[0]
    if ":" in name:  # As in hf-hub:OWNER/MODEL.
        config = _config(name)
        if "architecture" not in config:
            raise _wrong_kind(name, config, "timm")
        record["config"] = {k: v for k, v in config.items() if not k.startswith("label")}
    elif not _is_timm_model(name):
        remedy = _FOR_A_FILE if Path(name).exists() else suggest(architecture, timm.list_models())
        raise InputError(f"timm has no model '{name}'. {remedy}")
    elif "." in name and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise InputError(f"timm has no weights '{name}'. {suggest(name, tagged)}")
    with _fetching(name):
        network = _timm_model(name, settings.size, pretrained=given is None)
    about = network.pretrained_cfg
    if given:
        heads = about.get("classifier") or ()
        heads = [heads] if isinstance(heads, str) else heads
        unset = load_checkpoint(network, name, *given, tuple(f"{head}." for head in heads))
        if unset:  # Some networks keep a layer of their head when it has no classes.
            raise InputError(f"{given[0]} does not fit '{name}': it has no {unset[0]}.")
    if ":" not in name:  # A tag names the hub's weights.
        tag = name.partition(".")[2] or about.get("tag")
        record["name"] = f"{architecture}.{tag}" if tag and not given else architecture
    return Fetched(network, record, timm_preprocessing(about, settings))


def built_by(address: str, seed: int) -> tuple[nn.Module, str]:
    """The network that FILE.py:NAME returns, and the digest of that code."""
    network, digest = returned_by(address, seed)
    if not isinstance(network, nn.Module):
        raise InputError(f"{address} gives a {type(network).__name__}. Return a torch.nn.Module.")
    return network.cpu().float(), digest


def _from_own_code(address: str, settings: Settings) -> Fetched:
    network, digest = built_by(address, settings.seed)
    file, defined = file_and_name(address)
    name = f"{file.name}:{defined}"
    if given := weights_file(settings):
        load_checkpoint(network, name, *given)

    def colours(attribute: str, usual: tuple[float, ...]) -> tuple[float, ...]:
        try:
            values = torch.as_tensor(getattr(network, attribute, usual), dtype=torch.float64)
            return tuple(values.flatten().expand(3).tolist())
        except (RuntimeError, TypeError, ValueError):
            raise InputError(f"The {attribute} of {name} must be one number or three.") from None

    mean = colours("input_mean", IMAGENET_DEFAULT_MEAN)
    std = colours("input_std", IMAGENET_DEFAULT_STD)
    preprocessing = _resized(_as_the_paper(mean, std), settings)
    return Fetched(network, {"name": name, "code": digest}, preprocessing)


def _width(network: nn.Module, name: str, size: tuple[int, int]) -> int:
    try:
        with torch.no_grad(), blamed(file_and_name(name)[0] if is_own_code(name) else None):
            features = network.eval()(torch.zeros(2, 3, *size))
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise InputError(
            f"'{name}' cannot take images of {size[0]}x{size[1]} ({_first_line(error)}). "
            "Choose another --size."
        ) from None
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        given = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(
            f"'{name}' gives no single vector for an image: for two images it returns {given}. "
            "Name a backbone that returns (images, width)."
        )
    return features.shape[1]
