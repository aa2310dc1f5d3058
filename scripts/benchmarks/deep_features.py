"""A long stream of real deep features, from the images of CIFAR-100 (Krizhevsky 2009).

The images are shuffled and scaled to 128 x 128. Each gives 16 consecutive rows: the 4 x 4 cells of
a ResNet-18's last feature map, centred and reduced to 256 principal components. So the stream comes
in albums, and at delay 16 no row sees its own image.
"""

import tempfile
from pathlib import Path
from typing import Any, cast

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stream.runtime.progress import progress

BACKBONE = "resnet18.a1_in1k"
CELLS = 16
_SIDE, _CHANNELS = 128, 512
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


def _write_cells(images: list[Path], cells: NDArray[np.float16]) -> None:
    """Fill `cells` (16 images, 512) with the backbone's last feature map of each image."""
    import timm
    import torch

    model = timm.create_model(BACKBONE, pretrained=True, num_classes=0, global_pool="").eval()
    config = cast(dict[str, Any], model.pretrained_cfg)
    mean, deviation = (255 * np.array(config[name], np.float32) for name in ("mean", "std"))
    model = model.to(memory_format=torch.channels_last)
    with torch.inference_mode(), progress("Features", len(images)) as task:
        for first in range(0, len(images), _IMAGES_AT_ONCE):
            pixels = np.stack([_pixels(path) for path in images[first : first + _IMAGES_AT_ONCE]])
            maps = model(torch.from_numpy((pixels - mean) / deviation).permute(0, 3, 1, 2))
            rows = maps.permute(0, 2, 3, 1).reshape(-1, _CHANNELS).numpy()
            cells[CELLS * first : CELLS * first + len(rows)] = rows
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


def rows_and_labels(source: Path, dim: int) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """The whole stream, (16 images, dim), from a folder with a folder of PNGs for each class."""
    images = _shuffled_images(source)
    labels = np.unique([path.parent.name for path in images], return_inverse=True)[1]
    with tempfile.TemporaryDirectory() as folder:
        shape = CELLS * len(images), _CHANNELS
        cells = np.memmap(Path(folder, "cells"), np.float16, "w+", shape=shape)
        _write_cells(images, cells)
        return principal_components(cells, dim), labels.astype(np.uint8).repeat(CELLS)
