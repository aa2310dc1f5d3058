"""Vision models of Hugging Face transformers, with their own preprocessing and a stated pooling.

Only models that the library itself defines are loaded: a repository's own code is never run.
"""

import inspect
import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from extract.images import Preprocessing, fitted
from extract.network.checkpoint import load_checkpoint
from extract.settings import Settings, weights_file
from stream.errors import InputError

# Checkpoints often lack these, and transformers then fills them with random numbers.
_POOLERS = ("pooler.", "visual_projection.")
_OPTIONAL = (*_POOLERS, "embeddings.mask_token")
_NOT_FOR_BUILDING = ("id2label", "label2id", "dtype", "torch_dtype", "_name_or_path")


class Pooled(nn.Module):
    """(n, 3, height, width) -> (n, dim)."""

    def __init__(self, model: Any, pooling: str, size: tuple[int, int]) -> None:
        super().__init__()
        self.model, self._pooling, self._options = model, pooling, {}
        trained = getattr(model.config, "image_size", None)
        resamples = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        if resamples and size != (trained, trained):
            self._options["interpolate_pos_encoding"] = True
        self._patches = 0  # The last tokens, where others come before them.
        patch = getattr(model.config, "patch_size", None)
        if _has_class_token(model) and isinstance(patch, int):
            self._patches = (size[0] // patch) * (size[1] // patch)

    def outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] = self.model(pixels, return_dict=True, **self._options)
        return found

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.outputs(pixels)
        if self._pooling == "pooled":
            name = "image_embeds" if "image_embeds" in outputs else "pooler_output"
            return outputs[name].flatten(1)
        hidden = outputs["last_hidden_state"]
        if self._pooling == "cls":
            return hidden[:, 0]
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, -self._patches :].mean(1)


def _has_class_token(model: nn.Module) -> bool:
    return any(key.endswith(("cls_token", "class_embedding")) for key in model.state_dict())


def _image_tower(name: str, kind: str) -> tuple[Any, Any]:
    """The class of the model's part for images, and its configuration. `kind` is its model_type."""
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"'{name}' is a '{kind}' model, which transformers {transformers.__version__} does not "
            "define. Upgrade transformers, or build it in your own code: --backbone FILE.py:NAME."
        )
    whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = getattr(whole, "vision_config", None) or whole
    if hasattr(config, "mask_ratio"):  # A masked autoencoder would hide random patches.
        config.mask_ratio = 0.0
    if config.model_type == "clip_vision_model":
        config.projection_dim = getattr(whole, "projection_dim", config.projection_dim)
        return transformers.CLIPVisionModelWithProjection, config
    tower = transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(tower, "main_input_name", None) != "pixel_values":
        raise InputError(
            f"'{name}' is a '{kind}' model, which is not an encoder of images. Name one such as "
            "facebook/dinov2-small."
        )
    return tower, config


def _loaded(settings: Settings, tower: Any, config: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that were not in its checkpoint."""
    name = settings.backbone
    if given := weights_file(settings):
        model = tower(config)
        unset = load_checkpoint(model, name, *given, _OPTIONAL)
    else:
        model, loading = tower.from_pretrained(name, config=config, output_loading_info=True)
        unset = sorted(key for key in loading["missing_keys"] if "num_batches" not in key)
    for key in unset:
        if not key.startswith(_OPTIONAL):
            raise InputError(f"'{name}' has no weights for {key}. Give them with --weights FILE.")
        model.state_dict()[key].zero_()  # So that the digest of the weights is repeatable.
    return model.float().eval(), unset


def _own_preprocessing(processor: Any) -> Preprocessing:
    """An image processor's steps in our terms, so that every decoder and device can take them."""
    steps = processor.to_dict()

    def sides(name: str) -> tuple[int, ...]:
        size = steps.get(name) or {}
        return tuple(size[key] for key in ("height", "width", "shortest_edge") if size.get(key))

    resize = size = sides("size") or (224,)
    if steps.get("do_center_crop") and sides("crop_size"):
        size = sides("crop_size")
    elif steps.get("crop_pct") and len(size) == 1:  # As for ConvNeXt and ResNet.
        resize = (int(size[0] / steps["crop_pct"]),) if size[0] < 384 else (size[0], size[0])
    scale = 255 * steps["rescale_factor"] if steps.get("do_rescale") else 255
    colour = (steps["image_mean"], steps["image_std"]) if steps.get("do_normalize") else (0, 1)
    mean, std = (tuple((np.broadcast_to(values, 3) / scale).tolist()) for values in colour)
    method = Image.Resampling(steps.get("resample", Image.Resampling.BILINEAR)).name.lower()
    return Preprocessing((size[0], size[-1]), None, method, mean, std, resize)


def _same_pixels(processor: Any, ours: Preprocessing) -> bool:
    coarse = np.random.default_rng(0).integers(0, 256, (30, 42, 3), np.uint8)
    image = Image.fromarray(coarse).resize((427, 301), Image.Resampling.BILINEAR)
    theirs = processor(image, return_tensors="pt")["pixel_values"][0].movedim(0, -1).numpy()
    if theirs.shape != (*ours.size, 3):
        return False
    levels = 255 * (theirs * ours.std + ours.mean)
    return bool(np.abs(levels - fitted(image, ours)).mean() < 1)


def _preprocessing(settings: Settings) -> Preprocessing:
    """The model's own steps. Where the settings change any of the usual ones, only its colours."""
    processor = transformers.AutoImageProcessor.from_pretrained(
        settings.backbone, trust_remote_code=False
    )
    own, usual = _own_preprocessing(processor), Settings()
    size, crop, interpolation = settings.size, settings.crop, settings.interpolation
    if (size, crop, interpolation) != (usual.size, usual.crop, usual.interpolation):
        size = size or own.size
        return replace(own, size=size, crop=crop, interpolation=interpolation, resize=None)
    if not _same_pixels(processor, own):
        raise InputError(
            f"The image processor of '{settings.backbone}' does more than resize, crop and "
            "normalise to one size. Pass --size to use only its colours."
        )
    return own


def _pooling(settings: Settings, model: Any, unset: list[str], size: tuple[int, int]) -> str:
    """The pooling that was asked for, or else the first that the model offers."""
    try:
        with torch.no_grad():
            outputs = Pooled(model, "mean", size).outputs(torch.zeros(1, 3, *size))
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"'{settings.backbone}' cannot take images of {size[0]}x{size[1]} ({error}). Choose "
            "another --size or --backbone."
        ) from None
    offered = []
    trained = not any(key.startswith(_POOLERS) for key in unset)
    if trained and outputs.keys() & {"image_embeds", "pooler_output"}:
        offered.append("pooled")
    if _has_class_token(model) and outputs["last_hidden_state"].ndim == 3:
        offered.append("cls")
    offered.append("mean")
    if settings.pooling and settings.pooling not in offered:
        lacked = "class token" if settings.pooling == "cls" else "trained pooling layer"
        raise InputError(
            f"'{settings.backbone}' has no {lacked}. Pass --pooling {' or '.join(offered)}."
        )
    return settings.pooling or offered[0]


def fetched(settings: Settings, kind: str) -> tuple[nn.Module, dict[str, Any], Preprocessing]:
    """The network, the record from which `rebuilt` makes it again, and its input."""
    tower, config = _image_tower(settings.backbone, kind)
    preprocessing = _preprocessing(settings)
    model, unset = _loaded(settings, tower, config)
    pooling = _pooling(settings, model, unset, preprocessing.size)
    saved = json.loads(config.to_json_string(use_diff=False))
    record = {
        "name": settings.backbone,
        "transformers": transformers.__version__,
        "class": tower.__name__,
        "pooling": pooling,
        "config": {key: value for key, value in saved.items() if key not in _NOT_FOR_BUILDING},
    }
    return Pooled(model, pooling, preprocessing.size), record, preprocessing


def rebuilt(record: dict[str, Any], size: tuple[int, int]) -> nn.Module:
    """The network without its weights. It needs neither the hub nor the hub's cache."""
    tower = getattr(transformers, record["class"])
    config = tower.config_class.from_dict(dict(record["config"]))
    return Pooled(tower(config), record["pooling"], size)
