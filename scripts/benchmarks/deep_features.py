"""Long streams of real deep features, from the images of CIFAR-100 (Krizhevsky 2009).

The images are shuffled and scaled to 128 x 128. Each gives an album of consecutive rows, which are
the cells of one of a ResNet-18's feature maps. At a delay of one album, no row sees its own image.

- `deep` has the 4 x 4 cells of the last map, centred and reduced to 256 principal components.
- `long` has the 8 x 8 cells of the map before it, centred by the first 200 images.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stream.runtime.progress import progress

BACKBONE = "resnet18.a1_in1k"
ALBUMS = {"long": 64, "deep": 16}
_SIDE, _CHANNELS, _CENTRED_BY = 128, (256, 512), 200
_IMAGES_AT_ONCE, _ROWS_AT_ONCE = 16, 16_384


def _shuffled_images(source: Path) -> list[Path]:
    if not (images := sorted(source.rglob("*.png"))):
        raise click.ClickException(
            f"{source} holds no PNG files. Pass --cifar with a folder of CIFAR-100's images, "
            "each in a folder that is named after its class."
        )
    return [images[at] for at in np.random.default_rng(0).permutation(len(images))]


def _pixels(path: Path) -> NDArray[np.uint8]:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))


def _write_cells(images: list[Path], cells: list[NDArray[np.float16]]) -> None:
    """Fill each of `cells` (images, album, channels) with one of the last two feature maps."""
    import timm
    import torch

    model = timm.create_model(BACKBONE, pretrained=True, features_only=True, out_indices=(3, 4))
    config = cast(dict[str, Any], model.pretrained_cfg)
    mean, deviation = (255 * np.array(config[name], np.float32) for name in ("mean", "std"))
    model = model.eval().to(memory_format=torch.channels_last)
    with torch.inference_mode(), progress("Features", len(images)) as task:
        for first in range(0, len(images), _IMAGES_AT_ONCE):
            pixels = np.stack([_pixels(path) for path in images[first : first + _IMAGES_AT_ONCE]])
            maps = model(torch.from_numpy((pixels - mean) / deviation).permute(0, 3, 1, 2))
            for out, own in zip(cells, maps, strict=True):
                out[first : first + len(own)] = own.flatten(2).transpose(1, 2).numpy()
            task.advance(len(pixels))


def principal_components(cells: NDArray[np.float16], dim: int) -> NDArray[np.float32]:
    """(n, 512) -> (n, dim), centred."""
    parts = np.split(cells, range(_ROWS_AT_ONCE, len(cells), _ROWS_AT_ONCE))
    mean = cells.mean(axis=0, dtype=np.float64).astype(np.float32)
    scatter = np.zeros((len(mean), len(mean)))
    for part in parts:
        centred = part - mean
        scatter += centred.T @ centred
    directions = np.linalg.eigh(scatter).eigenvectors[:, : -dim - 1 : -1].astype(np.float32)
    return np.concatenate([(part - mean) @ directions for part in parts])


def streams(source: Path) -> Iterator[tuple[str, NDArray[np.float32], NDArray[np.uint8]]]:
    """Each stream's name, rows (n, 256) and labels, from a folder of PNGs for each class."""
    images = _shuffled_images(source)
    labels = np.unique([path.parent.name for path in images], return_inverse=True)[1].astype("u1")
    with tempfile.TemporaryDirectory() as folder:
        cells: list[NDArray[np.float16]] = [
            np.memmap(Path(folder, name), np.float16, "w+", shape=(len(images), album, channels))
            for (name, album), channels in zip(ALBUMS.items(), _CHANNELS, strict=True)
        ]
        _write_cells(images, cells)
        long, deep = (own.reshape(-1, own.shape[-1]) for own in cells)
        yield "deep", principal_components(deep, _CHANNELS[0]), labels.repeat(ALBUMS["deep"])
        mean = cells[0][:_CENTRED_BY].mean(axis=(0, 1), dtype=np.float64).astype(np.float32)
        yield "long", long - mean, labels.repeat(ALBUMS["long"])
