"""Map-style PyTorch data sets: what a function of the user's returns, or one of torchvision's.

Planning reads every item once, for its label and a checksum of its pixels. A worker makes the data
set again, and the checksum shows that it gives the same image.
"""

import inspect
import io
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from extract.images import in_rgb
from extract.own_code import blamed, returned_by
from extract.sources.source import (
    VALIDATION,
    ImageSource,
    Location,
    Row,
    digest_of_texts,
    split_named,
)
from stream.errors import InputError, suggest
from stream.runtime.progress import progress
from stream.runtime.user_code import file_and_name
from stream.store.checks import checked_column
from stream.store.model import SPLITS

TORCHVISION = "torchvision:"
_SAMPLED = 16  # Items of each split that go into the fingerprint.
_OWN_WAY = "Make it in a function of your own, and name that as FILE.py:NAME."
_CHOICES: dict[str, list[tuple[str, object]]] = {  # The argument by which torchvision's divide.
    "train": [("train", True), ("test", False)],
    "background": [("train", True), ("test", False)],
    "split": [
        *(("train", name) for name in ("train", "trainval", "train-standard")),
        *((VALIDATION, name) for name in ("val", "valid")),
        ("test", "test"),
    ],
}
_lock = threading.Lock()  # A data set is written for one thread, and may share an open file.


class _Sets(NamedTuple):
    splits: dict[str, Any]  # By name, or under "" if there is one data set.
    file: Path | None = None  # The user's code, and its digest.
    digest: str = ""


def _of_torchvision(root: Path, name: str) -> _Sets:
    from torchvision import datasets

    kind: Any = getattr(datasets, name, None)
    if not callable(kind):
        raise InputError(f"torchvision has no data set '{name}'. {suggest(name, datasets.__all__)}")
    argument = next((a for a in _CHOICES if a in inspect.signature(kind).parameters), None)
    splits: dict[str, Any] = {}
    try:
        for split, value in _CHOICES[argument] if argument else ():
            with suppress(ValueError):  # It has no split of that name.
                if split not in splits:
                    splits[split] = kind(str(root), **{str(argument): value})
        splits = splits if argument else {"": kind(str(root))}
    except Exception as error:  # Each class raises its own kinds.
        cause = str(error).partition(". ")[0]
        raise InputError(
            f"torchvision's {name} could not be opened in {root} ({cause}). "
            f"Download it there with torchvision.datasets.{name}(ROOT, download=True). If it needs "
            "more arguments, make it in a function of your own, and name that as FILE.py:NAME."
        ) from None
    if not splits.keys() & {"", "train"}:
        raise InputError(f"torchvision's {name} has no split named 'train'. {_OWN_WAY}")
    return _Sets(splits)


def _of_own_code(file: Path, name: str) -> _Sets:
    made, digest = returned_by(f"{file}:{name}", seed=0)
    splits = {}
    for key, dataset in made.items() if isinstance(made, Mapping) else [(None, made)]:
        split = "" if key is None else split_named(str(key))
        if split is None or split in splits:
            raise InputError(f"{file}:{name}: '{key}' is no new split. {suggest(str(key), SPLITS)}")
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"{file}:{name} gives a {type(dataset).__name__}. Return a data set with __len__ "
                "and __getitem__, or a dict of them by split."
            )
        splits[split] = dataset
    return _Sets(splits, file, digest)


def _made(root: Path, name: str) -> _Sets:
    """`root` is the user's file, or the folder of torchvision's files."""
    return _of_own_code(root, name) if root.is_file() else _of_torchvision(root, name)


def _picture(image: Any, place: str) -> Image.Image:
    if isinstance(image, Image.Image):
        return in_rgb(image)
    values = np.asarray(image) if isinstance(image, np.ndarray | torch.Tensor) else np.empty(0)
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.ndim != 3 or values.shape[2] not in (1, 3, 4) or not values.size:
        raise InputError(
            f"{place} starts with a {type(image).__name__} that is no image. Give a Pillow image, "
            "or an array or tensor of one, three or four channels."
        )
    top = 1 if values.dtype.kind in "fb" else 255
    if not 0 <= values.min() <= values.max() <= top:
        raise InputError(
            f"{place} has {values.dtype} pixels from {values.min():g} to {values.max():g}, and not "
            f"from 0 to {top}. Leave out the transform, since the backbone's own steps follow."
        )
    levels = np.rint(values * (255.0 / top)).astype(np.uint8)
    return in_rgb(Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels))


def _name(value: Any, role: str, place: str) -> str:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and np.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, str | int | float):
        raise InputError(f"{place} has a {type(value).__name__} for its {role}. Give one value.")
    return str(checked_column(np.array([value], object), f"{role}s", lambda _: place)[0])


def _item(sets: _Sets, name: str, split: str, number: int) -> tuple[bytes, str, str | None]:
    """An item's image as a PPM file, its label, and its group."""
    place = f"Item {number} of {name}" + (f" ('{split}')" if split else "")
    try:
        with _lock, blamed(sets.file):
            item = sets.splits[split][number]
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise InputError(f"{place} must be (image, label) or (image, label, group).")
        _picture(item[0], place).save(content := io.BytesIO(), "PPM")
    except (InputError, MemoryError):
        raise
    except Exception as error:  # In a library's class, so that no line of the user's is to blame.
        raise InputError(
            f"{place} cannot be read ({error}). Restore it, or leave it out."
        ) from None
    group = _name(item[2], "group", place) if len(item) == 3 else None
    return content.getvalue(), _name(item[1], "label", place), group


@lru_cache(4)
def _kept(root: Path, name: str, version: int) -> _Sets:
    return _made(root, name)


def _changed(name: str, number: int) -> InputError:
    return InputError(
        f"{name} does not always give the same image as item {number}. Leave out any random "
        "transform or shuffle. If the data have changed since the job began, pass --replace."
    )


def item_bytes(root: Path, location: Location) -> bytes:
    name, _, split = location.file.rpartition(":")
    with _lock:
        sets = _kept(root, name, location.method)
    content = _item(sets, name, split, location.offset)[0]
    if zlib.crc32(content) != location.checksum:
        raise _changed(name, location.offset)
    return content


def open_dataset(address: str, images: Path | None) -> ImageSource:
    """`address` is FILE.py:NAME, or torchvision:NAME with its folder in `images`."""
    if not address.startswith(TORCHVISION):
        root, name = file_and_name(address)
    elif images and images.is_dir():
        root, name = images, address.removeprefix(TORCHVISION)
    else:
        raise InputError(f"{address} needs the folder of its files. Name that with --images.")
    sets = _made(root, name)
    with blamed(sets.file):
        sizes = {split: len(dataset) for split, dataset in sets.splits.items()}
    facts = [name, sets.digest, str(sizes)]
    for split, size in sizes.items():
        for number in range(0, size, size // _SAMPLED + 1):
            content, *rest = item = _item(sets, name, split, number)
            if item != _item(sets, name, split, number):
                raise _changed(name, number)
            facts.append(f"{zlib.crc32(content)} {rest}")
    fingerprint = digest_of_texts(facts)

    def rows() -> Iterator[Row]:
        with progress("Reading the labels", sum(sizes.values())) as task:
            for split, size in sizes.items():
                for number in range(size):
                    content, label, group = _item(sets, name, split, number)
                    rest = zlib.crc32(content), 0, int(fingerprint[:8], 16)
                    location = Location(f"{name}:{split}", "item", number, len(content), *rest)
                    row = f"{split}/{number}".lstrip("/")
                    yield Row(row, label, location, split or None, group=group)
                    task.advance(1)

    return ImageSource(f"the PyTorch data set {name}", root, fingerprint, rows)
