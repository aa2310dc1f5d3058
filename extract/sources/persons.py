"""Re-identification sets, whose file names hold the identity and the camera."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from extract.sources.folders import Files, walk, zip_files
from extract.sources.lists import below, listed_source
from extract.sources.source import (
    ImageSource,
    Location,
    Row,
    digest_of_texts,
    is_image_name,
    readable,
)
from stream.errors import InputError
from stream.importers.delimited import DelimitedFile
from stream.importers.interface import whole_column
from stream.store.checks import rows_of

_FOLDERS = {
    **dict.fromkeys(("bounding_box_train", "train"), "train"),
    "query": "query",
    **dict.fromkeys(("bounding_box_test", "gallery"), "gallery"),
}
_MARKET = re.compile(r"(-1|[0-9]{1,18})_c([0-9]{1,9})(?![0-9])")  # Duke's names fit too.
_CRL = re.compile(r"(-1|[0-9]{1,18})_[^_]+_c?([0-9]{1,9})_[^_]+$")
_MSMT_LISTS = {"train": "train", "val": "train", "query": "query", "gallery": "gallery"}
_MSMT_FOLDERS = ("train", "test"), ("mask_train_v2", "mask_test_v2")


def _row(path: Path, name: str, location: Location) -> Row:
    file = posixpath.basename(name)
    if not (match := _MARKET.match(file) or _CRL.match(file)):
        raise InputError(
            f"The name of {path / readable(name)} gives no identity and camera. Rename it as in "
            "0001_c1s1_001051_00.jpg (Market-1501), 0005_c2_f0046985.jpg (Duke) or "
            "pid_state_camera_index.jpg (CRL-person), or remove it."
        )
    split = _FOLDERS[name.partition("/")[0]]
    return Row(readable(name), str(int(match[1])), location, split, group=str(int(match[2])))


def _named(path: Path, root: Path, files: Files) -> ImageSource | None:
    """`files` are named from `path`, and those in other folders are passed over."""
    images = [(n, place) for n, place in files if n.split("/")[0] in _FOLDERS and is_image_name(n)]
    folders = {name.partition("/")[0] for name, _ in images}
    if not folders - {"train"}:
        return None
    # With a folder for each identity, only names like Market's are trusted to hold a camera.
    flat = all(name.count("/") == 1 for name, _ in images)
    if not flat and not _MARKET.match(posixpath.basename(images[0][0])):
        return None
    rows = [_row(path, name, location) for name, location in images]
    fingerprint = digest_of_texts(f"{name} {place.checksum}" for name, place in images)
    kind = f"a re-identification set ({', '.join(sorted(folders))})"
    return ImageSource(kind, root, fingerprint, lambda: iter(rows))


def open_named_folders(folder: Path) -> ImageSource | None:
    """Market-1501, Duke or CRL-person, perhaps inside the one folder that its zip unpacks to."""
    inner = [path for path in folder.glob("[!._]*") if path.is_dir()]
    homes = [folder, *inner] if len(inner) == 1 else [folder]
    for home in homes:
        names = [name for name in _FOLDERS if (home / name).is_dir()]
        if set(names) - {"train"}:
            return _named(home, home, (f for name in names for f in walk(home, f"{name}/")))
    return None


def open_named_zip(archive: Path, inside: str) -> ImageSource | None:
    files = list(zip_files(archive, inside))
    tops = {name.partition("/")[0] for name, _ in files if "/" in name}
    top = tops.pop() if len(tops) == 1 and not tops & set(_FOLDERS) else ""
    unwrapped = ((name.removeprefix(f"{top}/"), location) for name, location in files)
    return _named(archive / inside / top, archive, unwrapped)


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
