"""The step-wise protocol on Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015; MIT).

The 964 characters of images_background are trained on. Of the 659 in images_evaluation, the first
four drawers' images are the queries, and the other sixteen's are the gallery.
"""

import csv
import shutil
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import ZipFile

import click

from extract import train_continual
from stream.runtime.terminal import reporting

QUERY_DRAWERS = 4
RECIPE: dict[str, Any] = {
    "preset": "face",
    "backbone": f"{Path(__file__).with_name('identities_network.py')}:small",
    "size": (20, 20),
    "dim": 64,
    "epochs": 6,
    "batch": 128,
    "later_lr": 0.1,
    "shift": 1,
    "flip": False,  # A mirrored character is another character.
    "mirror": False,
    "aligned": True,
}


def write_list(archive: Path, listing: Path) -> None:
    with ZipFile(archive) as images, listing.open("w", newline="") as file:
        (table := csv.writer(file)).writerow(["path", "label", "split"])
        for path in (PurePosixPath(n) for n in sorted(images.namelist()) if n.endswith(".png")):
            side = "query" if int(path.stem[-2:]) <= QUERY_DRAWERS else "gallery"
            split = "train" if path.parts[-4] == "images_background" else side
            table.writerow([path, "/".join(path.parts[-3:-1]), split])


@click.command()
@click.argument("archive", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--threads", default=1)
def main(archive: Path, out: Path, threads: int) -> None:
    """ARCHIVE is one zip with both folders. Score OUT/5 and OUT/10 with score-identities steps."""
    out.mkdir(parents=True, exist_ok=True)
    write_list(archive, listing := out / "omniglot.csv")
    options: dict[str, Any] = RECIPE | {"images": {"train": archive}, "threads": threads}
    with reporting():
        train_continual(listing, out / "5", steps=5, **options)
        stepwise = ["first-step", "finetune", "lfl", "lwf", "fkd"]
        train_continual(listing, out / "10", steps=10, methods=stepwise, **options)
        shutil.copytree(out / "5/joint", out / "10/joint", dirs_exist_ok=True)  # It has no steps.


if __name__ == "__main__":
    main()
