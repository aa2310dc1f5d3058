"""Vision models of Hugging Face transformers, with their own preprocessing and a stated pooling.

A checkpoint's own feature is what its classifier reads, or what a model of images and text compares
with text. Where one of the image tower's poolings gives just that, the tower alone is kept.

Only models that the library itself defines are loaded: a repository's own code is never run.
"""

import copy
import inspect
import json
from collections.abc import Callable
from typing import Any, NamedTuple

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
_POOLED_OUTPUTS = ("logits", "image_embeds", "pooler_output")
_PROBE_COLOUR = (200, 120, 40)


def _is_classifier(kind: type) -> bool:
    """One that was distilled, "WithTeacher", has two heads that may read different tokens."""
    return kind.__name__.endswith("ForImageClassification")


def _has_two_towers(kind: type) -> bool:
    return hasattr(kind, "get_image_features") and hasattr(kind, "get_text_features")


def _for_images(model: Any) -> Any:
    """The model without the parts that end in a score for each class, or its tower for text."""
    for name, part in list(model.named_children()):
        widths = [layer.out_features for layer in part.modules() if isinstance(layer, nn.Linear)]
        is_head = _is_classifier(type(model)) and widths[-1:] == [model.config.num_labels]
        if name == "text_model" or (is_head and not isinstance(part, transformers.PreTrainedModel)):
            setattr(model, name, nn.Identity())
    return model


class Pooled(nn.Module):
    """(n, 3, height, width) -> (n, dim). A `flipped` model takes blue, green and red."""

    def __init__(self, model: Any, pooling: str, size: tuple[int, int], *, flipped: bool) -> None:
        super().__init__()
        self.model, self.pooling, self._flipped, self._options = model, pooling, flipped, {}
        self._method = "get_image_features" if _has_two_towers(type(model)) else "forward"
        config = getattr(model.config, "vision_config", None) or model.config
        trained = getattr(config, "image_size", None)
        resamples = (
            "interpolate_pos_encoding" in inspect.signature(getattr(model, self._method)).parameters
        )
        if resamples and size != (trained, trained):
            self._options["interpolate_pos_encoding"] = True
        self._patches = 0  # The last tokens, where others come before them.
        patch = getattr(config, "patch_size", None)
        if _has_class_token(model) and isinstance(patch, int):
            self._patches = (size[0] // patch) * (size[1] // patch)

    def outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        pixels = pixels.flip(1) if self._flipped else pixels
        found = getattr(self.model, self._method)(pixels, return_dict=True, **self._options)
        return {"image_embeds": found} if isinstance(found, Tensor) else dict(found)

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.outputs(pixels)
        if self.pooling == "pooled":
            own = next(outputs[name] for name in _POOLED_OUTPUTS if name in outputs)
            return own[:, 0] if own.ndim == 3 else own.flatten(1)  # FLAVA projects every token.
        hidden = outputs["last_hidden_state"]
        if self.pooling == "cls":
            return hidden[:, 0]
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, -self._patches :].mean(1)


def _has_class_token(model: nn.Module) -> bool:
    return any(key.endswith(("cls_token", "class_embedding")) for key in model.state_dict())


def _encoder_class(name: str, config: Any) -> Any:
    kind = transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(kind, "main_input_name", None) != "pixel_values":
        raise InputError(
            f"'{name}' is a '{config.model_type}' model, which is not an encoder of images. Name "
            "one such as facebook/dinov2-small."
        )
    return kind


def config_of(name: str, kind: str) -> Any:
    """The configuration of a model that takes images. `kind` is its model_type."""
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"'{name}' is a '{kind}' model, which transformers {transformers.__version__} does not "
            "define. Upgrade transformers, or build it in your own code: --backbone FILE.py:NAME."
        )
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not hasattr(config, "vision_config"):
        _encoder_class(name, config)
    return config


def _loaded(name: str, settings: Settings, kind: Any, config: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that were not in its checkpoint."""
    if given := weights_file(settings):
        model = _for_images(kind(config))
        unset = load_checkpoint(model, name, *given, _OPTIONAL)
    else:
        model, loading = kind.from_pretrained(name, config=config, output_loading_info=True)
        used = {key for key in _for_images(model).state_dict() if "num_batches" not in key}
        unset = sorted(used.intersection(loading["missing_keys"]))
    for key in unset:
        if not key.startswith(_OPTIONAL):
            raise InputError(f"'{name}' has no weights for {key}. Give them with --weights FILE.")
        model.state_dict()[key].zero_()  # So that the digest of the weights is repeatable.
    return model.float().eval(), unset


class _Tower(NamedTuple):
    model: Any
    pooler_is_trained: bool


def _image_tower(name: str, settings: Settings, whole: Any) -> _Tower:
    config = copy.deepcopy(getattr(whole, "vision_config", None) or whole)
    if hasattr(config, "mask_ratio"):  # A masked autoencoder would hide random patches.
        config.mask_ratio = 0.0
    if config.model_type == "clip_vision_model":
        config.projection_dim = getattr(whole, "projection_dim", config.projection_dim)
        model, unset = _loaded(name, settings, transformers.CLIPVisionModelWithProjection, config)
        if not unset:
            return _Tower(model, True)
    model, unset = _loaded(name, settings, _encoder_class(name, config), config)
    bias = model.state_dict().get("pooler.dense.bias")  # It starts as zeros, and may be saved so.
    is_unset = any(key.startswith(_POOLERS) for key in unset)
    return _Tower(model, not is_unset and (bias is None or bool(bias.any())))


def _makers_model(name: str, settings: Settings, whole: Any) -> Any | None:
    """The checkpoint's classifier or its model of images and text, if it is either."""
    kinds = [getattr(transformers, own, object) for own in whole.architectures or ()]
    kinds.append(transformers.MODEL_MAPPING.get(type(whole), object))
    kind = next((k for k in kinds if _is_classifier(k) or _has_two_towers(k)), None)
    if kind is None or whole.model_type == "timm_wrapper":  # That one's tower pools as timm does.
        return None
    try:
        model, unset = _loaded(name, settings, kind, whole)
    except InputError:
        if settings.weights is None:
            raise
        return None  # The user's file may hold the image tower alone.
    return None if unset else model


def _processed(processor: Any, image: Image.Image) -> Any:
    """-> (height, width, 3), if the processor makes one picture of it."""
    return processor(image, return_tensors="pt")["pixel_values"][0].movedim(0, -1).double().numpy()


def _colours(name: str, processor: Any) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
    """The mean, the deviation, and whether red and blue change places, as the processor shows them.

    Its settings do not tell: some processors normalise twice, or shift the pixels first.
    """

    def flat(colour: tuple[int, int, int]) -> Any:
        pixels = _processed(processor, Image.new("RGB", (256, 256), colour))
        return (
            pixels[len(pixels) // 2, pixels.shape[1] // 2] if pixels.shape[2:] == (3,) else np.nan
        )

    black, white, probe = map(flat, ((0, 0, 0), (255, 255, 255), _PROBE_COLOUR))
    std = 1 / (white - black)
    for order in (1, -1):
        if np.allclose(255 * (probe - black) * std, _PROBE_COLOUR[::order], atol=0.5):
            mean, std = (
                tuple(np.round(own[::order] + 0.0, 6).tolist()) for own in (-black * std, std)
            )
            return mean, std, order == -1
    raise InputError(
        f"The image processor of '{name}' does not give one picture with scaled colours. Build the "
        "model and its steps in your own code: --backbone FILE.py:NAME."
    )


def _same_pixels(processor: Any, ours: Preprocessing, *, flipped: bool) -> bool:
    coarse = np.random.default_rng(0).integers(0, 256, (30, 42, 3), np.uint8)
    image = Image.fromarray(coarse).resize((427, 301), Image.Resampling.BILINEAR)
    theirs = _processed(processor, image)[..., :: -1 if flipped else 1]
    levels, wanted = 255 * (theirs * ours.std + ours.mean), fitted(image, ours)
    return levels.shape == wanted.shape and bool(np.abs(levels - wanted).mean() < 1)


def own_preprocessing(name: str, *, exactly: bool) -> tuple[Preprocessing, bool]:
    """An image processor's steps in our terms, so that every decoder and device can take them; and
    whether it flips the colours. Unless `exactly`, only its size and colours need be right.
    """
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    steps = processor.to_dict()

    def sides(key: str) -> tuple[int, ...]:
        size = steps.get(key) or {}
        return tuple(size[side] for side in ("height", "width", "shortest_edge") if size.get(side))

    resize = size = sides("size") or (224,)
    if steps.get("do_center_crop") and sides("crop_size"):
        size = sides("crop_size")
    elif steps.get("crop_pct") and len(size) == 1:  # As for ConvNeXt and ResNet.
        resize = (int(size[0] / steps["crop_pct"]),) if size[0] < 384 else (size[0], size[0])
    mean, std, flipped = _colours(name, processor)
    method = Image.Resampling(steps.get("resample", Image.Resampling.BILINEAR)).name.lower()
    ours = Preprocessing((size[0], size[-1]), None, method, mean, std, resize)
    if exactly and not _same_pixels(processor, ours, flipped=flipped):
        raise InputError(
            f"The image processor of '{name}' does more than resize, crop and normalise to one "
            "size. Pass --size to use only its colours."
        )
    return ours, flipped


def _poolings(tower: _Tower, outputs: dict[str, Tensor]) -> list[str]:
    """Those that the tower offers, the usual one first."""
    offered = ["mean"]
    if _has_class_token(tower.model) and outputs["last_hidden_state"].ndim == 3:
        offered.insert(0, "cls")
    if tower.pooler_is_trained and outputs.keys() & {"image_embeds", "pooler_output"}:
        # A ViT's pooler is one more layer on the class token, for the classes of its pretraining.
        offered.insert("pooler.dense.bias" in tower.model.state_dict(), "pooled")
    return offered


def _network(
    name: str, settings: Settings, whole: Any, size: tuple[int, int], flipped: bool
) -> Pooled:
    def pooled(model: Any, pooling: str) -> Pooled:
        return Pooled(model, pooling, size, flipped=flipped)

    def tried(network: Callable[[Tensor], Any]) -> Any:
        try:
            with torch.no_grad():
                return network(torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0)))
        except (RuntimeError, ValueError, TypeError) as error:
            raise InputError(
                f"'{name}' cannot take images of {size[0]}x{size[1]} ({error}). Choose another "
                "--size or --backbone."
            ) from None

    makers = _makers_model(name, settings, whole) if settings.pooling in (None, "pooled") else None
    try:
        tower = _image_tower(name, settings, whole)
    except InputError:
        if makers is None:
            raise
        return pooled(makers, "pooled")
    offered = _poolings(tower, tried(pooled(tower.model, "mean").outputs))
    if makers is not None:
        wanted = tried(pooled(makers, "pooled"))
        for pooling in offered:
            found = tried(network := pooled(tower.model, pooling))
            if found.shape == wanted.shape and (found - wanted).norm() <= 1e-4 * wanted.norm():
                return network
        return pooled(makers, "pooled")
    if settings.pooling and settings.pooling not in offered:
        lacked = "class token" if settings.pooling == "cls" else "trained pooling layer"
        raise InputError(f"'{name}' has no {lacked}. Pass --pooling {' or '.join(offered)}.")
    return pooled(tower.model, settings.pooling or offered[0])


def fetched(
    name: str, settings: Settings, config: Any, size: tuple[int, int], *, flipped: bool
) -> tuple[nn.Module, dict[str, Any]]:
    """The network, and the record from which `rebuilt` makes it again."""
    network = _network(name, settings, config, size, flipped)
    saved = json.loads(network.model.config.to_json_string(use_diff=False))
    record = {
        "name": name,
        "transformers": transformers.__version__,
        "class": type(network.model).__name__,
        "pooling": network.pooling,
        "flipped": flipped,
        "config": {key: value for key, value in saved.items() if key not in _NOT_FOR_BUILDING},
    }
    return network, record


def rebuilt(record: dict[str, Any], size: tuple[int, int]) -> nn.Module:
    """The network without its weights. It needs neither the hub nor the hub's cache."""
    kind = getattr(transformers, record["class"])
    model = _for_images(kind(kind.config_class.from_dict(dict(record["config"]))))
    return Pooled(model, record["pooling"], size, flipped=record.get("flipped", False))
