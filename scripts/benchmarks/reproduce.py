"""Published figures on raw pixels, from files that the user has fetched."""

import gzip
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from evaluators import replay
from evaluators.run import run_text
from scripts.benchmarks.datasets import FASHION_MNIST
from stream import from_arrays
from stream.runtime.terminal import reporting

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
Labelled = tuple[NDArray[np.float64], NDArray[np.int64]]


@click.group(help=__doc__)
@click.pass_context
def main(context: click.Context) -> None:
    context.with_resource(reporting())


def idx_split(folder: Path, split: str) -> Labelled:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 784).astype(np.float64), labels[8:].astype(np.int64)


@main.command()
@click.argument("folder", type=_FOLDER, default=FASHION_MNIST)
def fashion_mnist(folder: Path) -> None:
    """kNN on standardised pixels. FOLDER has the four .gz files."""
    (x, y), (test_x, test_y) = idx_split(folder, "train"), idx_split(folder, "t10k")
    mean, deviation = x.mean(axis=0), x.std(axis=0)
    rows = from_arrays((x - mean) / deviation, y, test=((test_x - mean) / deviation, test_y))
    click.echo(run_text(replay(rows, "knn:k=5,weights=distance", metric="euclidean")))


def _pngs(folder: Path) -> Labelled:
    from PIL import Image

    if not (files := sorted(folder.glob("[0-9]/*.png"))):
        raise click.ClickException(f"{folder} has no folder of PNG files for each digit.")
    pixels = np.array([np.asarray(Image.open(file).convert("L")).ravel() for file in files])
    return pixels / 255, np.array([int(file.parent.name) for file in files])


@main.command()
@click.argument("folder", type=_FOLDER)
def split_mnist(folder: Path) -> None:
    """Streaming LDA in five tasks of two digits. FOLDER has train/ and test/."""
    rows = from_arrays(*_pngs(folder / "train"), test=_pngs(folder / "test"))
    run = replay(
        rows,
        "slda:refresh=10000",
        metric="euclidean",
        batch=128,
        order="classes:tasks=5",
        orders=3,
        test_every="task",
    )
    click.echo(run_text(run))


if __name__ == "__main__":
    main()
