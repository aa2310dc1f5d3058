"""Samples, in which an image shares its name with the files that describe it.

WebDataset packs them in tars, and img2dataset's `files` leaves them in folders. Tars of other
images are a tree of folders like any other. A tar that is named as a shard, such as 003.tar, is no
class, and tars inside a tar are not read.
"""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from extract.images import Unreadable
from extract.sources.archives import read_bytes, tar_members
from extract.sources.columns import ROLE_NAMES, column_for, row_of, with_times
from extract.sources.source import (
    Asked,
    Files,
    ImageSource,
    Location,
    Row,
    digest_of_texts,
    is_hidden,
    is_image_name,
    readable,
    split_named,
    split_of_folders,
    splits_of,
)
from extract.sources.trees import Tree, folder_tree
from stream.errors import InputError
from stream.importers.locate import in_number_order
from stream.runtime.progress import log

Sample = dict[str, Location]  # Its members, by what follows the sample's key in their names.
_LABEL_ENDINGS = ROLE_NAMES["label"]
_TEXT_ENDINGS = ("json", "txt", *_LABEL_ENDINGS)
_DOWNLOADED = re.compile(r"(.*/)?[0-9]{5,}/[0-9]{9,}\.\w+")  # As img2dataset names an image.
_NUMBERED_SHARD = re.compile(r"(^|[-_/.]|shard|part)[0-9]+$")


def _last(ending: str) -> str:
    return ending.rpartition(".")[2].lower()


def _is_several(members: Sample) -> bool:
    """Whether these are several samples with dots in their keys, as in 'walk 2.07.jpg'.

    They are if an image has a label of its own. In '07.input.jpg' with '07.output.cls' none has.
    """
    telling = _LABEL_ENDINGS
    if not any(_last(e) in _LABEL_ENDINGS or e.lower() in _TEXT_ENDINGS for e in members):
        telling = _TEXT_ENDINGS
    images = {ending.rpartition(".")[0] for ending in members if is_image_name(ending)}
    return any(e.rpartition(".")[0] in images and _last(e) in telling for e in members)


def _samples(path: Path, members: Sequence[tuple[str, Location]]) -> dict[str, Sample]:
    """By their keys, in the order of their first members. A key ends at a name's first dot."""
    groups: dict[str, Sample] = {}
    for name, location in members:
        folder, slash, base = name.rpartition("/")
        stem, dot, ending = base.partition(".")
        if dot:
            groups.setdefault(folder + slash + stem, {})[ending] = location
    dotted = {key for key, group in groups.items() if _is_several(group)}
    samples: dict[str, Sample] = {}
    for name, location in members:
        folder, slash, base = name.rpartition("/")
        stem, dot, ending = base.partition(".")
        if folder + slash + stem in dotted:
            stem, dot, ending = base.rpartition(".")
        if dot:
            sample = samples.setdefault(readable(folder + slash + stem), {})
            if sample.setdefault(ending.lower(), location) != location:
                raise InputError(f"{path} holds {name} twice. Give each sample its own key.")
    return samples


def _fields(root: Path, sample: Sample, chosen: Mapping[str, str], place: str) -> dict[str, Any]:
    """The sample's JSON, and its short text members by their endings."""
    texts = {
        ending: location
        for ending, location in sample.items()
        if ending in _TEXT_ENDINGS or (_last(ending) in _TEXT_ENDINGS and ending in chosen.values())
    }
    if not texts.keys() & _TEXT_ENDINGS:  # 'output.cls' stands for 'cls', unless others could.
        longer = [ending for ending in sample if _last(ending) in _TEXT_ENDINGS]
        counts = Counter(map(_last, longer))
        texts |= {_last(e) if counts[_last(e)] == 1 else e: sample[e] for e in longer}
    try:
        fields = json.loads(read_bytes(root, texts.pop("json"))) if "json" in texts else {}
        for ending, location in texts.items():
            fields[ending] = read_bytes(root, location).decode("utf-8-sig").strip()
        return {**fields}
    except (ValueError, TypeError, RecursionError, Unreadable) as error:
        raise InputError(f"{place}: its label or JSON is damaged ({error}). Correct it.") from None


def _images(sample: Sample) -> list[Location]:
    return [location for ending, location in sample.items() if is_image_name(f".{ending}")]


def _sample_rows(
    root: Path, file: str, samples: dict[str, Sample], split: str | None, chosen: Mapping[str, str]
) -> list[Row]:
    rows, downloaded = [], True
    for key, sample in samples.items():
        place = f"{root / file}, sample '{key}'"
        fields = _fields(root, sample, chosen, place)
        downloaded = downloaded and key.isdigit() and fields.get("key") == key
        roles = {"label": column_for("label", fields, chosen) or "txt"}
        if roles["label"] not in fields:
            raise InputError(
                f"{place} has no label. Give each sample a .cls member or a .json with one, and "
                "pass --column label=KEY for a key of another name. It has: "
                f"{', '.join(fields) or 'none'}."
            )
        # A sample with no image points at the root, which is no file, and so is listed as missing.
        image = next(iter(_images(sample)), Location(""))
        rows.append(
            row_of(f"{readable(file)}/{key}", fields, image, split, {**chosen, **roles}, place)
        )
    if more := [key for key, sample in samples.items() if len(_images(sample)) > 1]:
        message = "Passed over all but the first image of %s samples in %s, such as '%s'."
        log.warning(message, f"{len(more):,}", root / file, more[0])
    # img2dataset writes samples as their downloads end. Its zero-padded keys keep the order.
    return sorted(rows, key=lambda row: row.id) if downloaded else rows


def _has_labels(samples: dict[str, Sample]) -> bool:
    """Whether any image has a text member beside it, or there are no images to go by."""
    pictured = list(filter(_images, samples.values()))
    return not pictured or any(_last(e) in _TEXT_ENDINGS for sample in pictured for e in sample)


def _tree_name(file: str, name: str, split: str | None, *, alone: bool) -> str:
    """Where a member would lie if the tars were unpacked into one tree of class folders."""
    if "/" not in name:  # There may be a tar for each class, as ImageNet has.
        stem = posixpath.splitext(file)[0]
        return name if alone or _NUMBERED_SHARD.search(stem) else f"{stem}/{name}"
    if split and not any(map(split_named, name.split("/"))):
        return f"{split}/{name}"
    return name


def open_tars(path: Path, asked: Asked) -> ImageSource | Tree | None:
    """One tar, a folder of them, or a folder of such folders. Without samples they are a tree."""
    root = path.parent if path.is_file() else path
    tars = [path] if path.is_file() else [*root.glob("*.tar"), *root.glob("*/*.tar")]
    names = (tar.relative_to(root).as_posix() for tar in tars)
    files = sorted((name for name in names if not is_hidden(name)), key=in_number_order)
    if not files:
        return None
    splits = splits_of(files)

    @lru_cache(1)
    def members(file: str) -> list[tuple[str, Location]]:
        return [member for member in tar_members(root / file, file) if not is_hidden(member[0])]

    def unpacked(file: str) -> Files:
        for name, location in sorted(members(file)):
            yield _tree_name(file, name, splits[file], alone=len(files) == 1), location

    def listed(file: str) -> list[Row]:
        samples = _samples(root / file, members(file))
        return _sample_rows(root, file, samples, splits[file], asked.columns)

    if asked.layout is not None or not _has_labels(_samples(root / files[0], members(files[0]))):
        beside = folder_tree(path).survey.others if path.is_dir() else {}

        def listing(prefix: str) -> Files:
            notes = (file for file in beside.items() if file[0] not in splits)
            return (f for f in chain(notes, *map(unpacked, files)) if f[0].startswith(prefix))

        return Tree(path, root, listing)
    fingerprint = digest_of_texts(f"{file} {(root / file).stat().st_size}" for file in files)
    return ImageSource(
        f"WebDataset, in {len(files):,} tars",
        root,
        fingerprint,
        lambda: with_times(root, files, listed, asked.hints),
        has_columns=True,
        read=["*.tar"],
    )


def open_side_files(tree: Tree, asked: Asked) -> ImageSource | None:
    """Images with their labels in files beside them. A .txt is one only if that is asked for."""
    folders, chosen = sorted(tree.survey.folders, key=in_number_order), asked.columns
    splits = {folder: split_of_folders(f"{folder}/") for folder in folders}
    is_divided = None not in splits.values() and len(set(splits.values())) > 1
    downloaded = all(map(_DOWNLOADED.fullmatch, tree.survey.folders.values()))

    def listed(folder: str) -> list[Row]:
        files = list(tree.within(folder))
        names = {location: readable(name) for name, location in files}
        samples = {k: s for k, s in _samples(tree.path, files).items() if _images(s)}
        rows = _sample_rows(tree.root, "", samples, splits[folder] if is_divided else None, chosen)
        return [row._replace(id=names[row.location or Location("")]) for row in rows]

    sides = [name for name in tree.telling.sides if _last(name) in _TEXT_ENDINGS]
    if not sides or (folder := sides[0].rpartition("/")[0]) not in splits:
        return None
    first = next(filter(_images, _samples(tree.path, list(tree.within(folder))).values()), {})
    fields = _fields(tree.root, first, chosen, str(tree.path / sides[0]))
    if not downloaded and not column_for("label", fields, chosen):
        return None
    return ImageSource(
        f"images with their labels beside them, as in {readable(sides[0])}",
        tree.root,
        digest_of_texts(chain(["samples"], (f"{n} {at.checksum}" for n, at in tree.images()))),
        lambda: with_times(tree.path, folders, listed, asked.hints),
        ordered=downloaded,
        has_columns=True,
        start=tree.path,
        read=[f"*.{ending}" for ending in {_last(name) for name in sides}],
    )
