"""Re-identification sets, whose file names hold the identity and the camera.

VeRi's are like 0002_c002_00030600_0.jpg, and LTCC's like pid_clothes_camera_frame.png. Names that
end in .jpg.jpg are read, and other folders, such as Market's gt_bbox, are passed over.
"""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from extract.sources.lists import below, listed_source
from extract.sources.source import (
    Asked,
    ImageSource,
    Location,
    Row,
    digest_of_texts,
    is_image_name,
    readable,
)
from extract.sources.trees import Tree
from stream.errors import InputError
from stream.importers.delimited import DelimitedFile
from stream.importers.interface import whole_column
from stream.store.checks import rows_of

_FOLDERS = {
    **dict.fromkeys(("bounding_box_train", "image_train", "train"), "train"),
    **dict.fromkeys(("query", "image_query"), "query"),
    **dict.fromkeys(("bounding_box_test", "image_test", "gallery"), "gallery"),
}
_MARKET = re.compile(r"(-1|[0-9]{1,18})_c([0-9]{1,9})(?![0-9])")  # Duke's and VeRi's names fit too.
_CRL = re.compile(r"(-1|[0-9]{1,18})_[^_/]+_c?([0-9]{1,9})_[^_/]+$")  # And LTCC's.
_SCORED = "|".join(folder for folder, split in _FOLDERS.items() if split != "train")
# With a folder for each identity, only names like Market's are trusted to hold a camera.
PERSON_MARK = f"({_SCORED})/(([^/]+/)?{_MARKET.pattern}[^/]*|{_CRL.pattern})"
_MSMT_LISTS = {"train": "train", "val": "train", "query": "query", "gallery": "gallery"}
_MSMT_FOLDERS = ("train", "test"), ("mask_train_v2", "mask_test_v2")


def camera_in(path: str) -> str | None:
    """The camera in a name like Market's."""
    match = _MARKET.match(posixpath.basename(path))
    return match and str(int(match[2]))


def _row(path: Path, name: str, location: Location, split: str) -> Row:
    file = posixpath.basename(name)
    if not (match := _MARKET.match(file) or _CRL.match(file)):
        raise InputError(
            f"The name of {path / readable(name)} gives no identity and camera. Rename it as in "
            "0001_c1s1_001051_00.jpg (Market-1501), 0005_c2_f0046985.jpg (Duke) or "
            "pid_state_camera_index.jpg (CRL-person), or remove it."
        )
    return Row(readable(name), str(int(match[1])), location, split, group=str(int(match[2])))


def open_persons(tree: Tree, asked: Asked) -> ImageSource:
    """A folder for each split. Where none is the gallery by its name, `test` is."""
    tops = {folder.partition("/")[0] for folder in tree.survey.folders}
    splits = {folder: split for folder, split in _FOLDERS.items() if folder in tops}
    if "gallery" not in splits.values():
        splits["test"] = "gallery"
    # A folder and an archive list their files in different orders, which fingerprints follow.
    folders = splits if tree.on_disk else sorted(splits)
    images = [(*file, splits[folder]) for folder in folders for file in tree.images(f"{folder}/")]
    rows = [_row(tree.path, *image) for image in images]
    fingerprint = digest_of_texts(f"{name} {place.checksum}" for name, place, _ in images)
    return ImageSource("", tree.root, fingerprint, lambda: iter(rows), start=tree.path)


def _msmt_rows(root: Path, listing: Path, folder: str, split: str) -> Iterator[Row]:
    table, place = DelimitedFile(listing, is_data=is_image_name), rows_of(str(listing))
    advice = "Write each line as in '0000/0000_000_01_0303morning_0015_0.jpg 0'."
    if len(columns := table.free_columns) != 2:
        raise InputError(f"{listing} does not give a path and an identity. {advice}")
    paths, labels = (
        whole_column([table.column_at(role, column, str(listing))]).astype(str).tolist()
        for role, column in zip(("paths", "labels"), columns, strict=True)
    )
    for row, (listed, identity) in enumerate(zip(paths, labels, strict=True)):
        camera = posixpath.basename(listed.replace("\\", "/")).split("_")[2:3]
        if not re.fullmatch("[0-9]{1,9} [0-9]{1,9}", " ".join([identity, *camera])):
            raise InputError(f"{place(row)}: '{listed[:80]}' has no identity and camera. {advice}")
        path = below(root / folder, listed, place, row)
        # The training and the test identities both count from 0, and are different people.
        label = f"train-{int(identity)}" if split == "train" else str(int(identity))
        yield Row(f"{folder}/{path}", label, None, split, group=str(int(camera[0])))


def open_msmt17(folder: Path) -> ImageSource | None:
    """Its validation list holds more images of the training identities, and joins `train`."""
    lists = {name: folder / f"list_{name}.txt" for name in _MSMT_LISTS}
    images = next((pair for pair in _MSMT_FOLDERS if (folder / pair[1]).is_dir()), None)
    if not images or not (lists["query"].is_file() and lists["gallery"].is_file()):
        return None
    lists = {name: path for name, path in lists.items() if path.is_file()}

    def rows() -> Iterator[Row]:
        for name, path in lists.items():
            split = _MSMT_LISTS[name]
            yield from _msmt_rows(folder, path, images[split != "train"], split)

    return listed_source("MSMT17's lists", list(lists.values()), rows, folder, [])
