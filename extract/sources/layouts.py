"""Images that their folders describe: as --layout says, or in the one way that they can be read.

A layout has a part for each folder between the source and the images: a field such as {label},
which takes that folder's name, * for any folder, or a name that the folder must have.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from extract.sources.source import (
    Files,
    ImageSource,
    Row,
    digest_of_texts,
    readable,
    split_in,
    split_named,
)
from extract.sources.trees import Tree
from stream.errors import InputError, suggest
from stream.runtime.progress import log
from stream.store.checks import checked_column
from stream.store.times import settled_clock

_FIELDS = _LABEL, _SPLIT, _GROUP, _TIME = "{label}", "{split}", "{group}", "{time}"
# The images' names alone tell such a source from another, so its fingerprint holds no more.
_PLAIN = re.compile(r"([^{*/]+/)*(\{split\}/)?\{label\}(/\{label\})*")


def _parts(layout: str) -> list[str]:
    parts = layout.strip("/").split("/")
    for part in parts:
        if part not in ("*", *_FIELDS) and (not part or set(part) & set("{}*")):
            raise InputError(
                f"'{part}' in --layout {layout} is no field, and no folder's name. "
                + suggest(part, [*_FIELDS, "*"])
            )
    if _LABEL not in parts:
        raise InputError(f"--layout {layout} has no {_LABEL}. Write it for the classes' folders.")
    return parts


def _read(parts: Sequence[str], folder: str) -> dict[str, str] | None:
    """The folder's value for each field, or None if it does not fit the layout."""
    names, values = readable(folder).split("/"), dict[str, str]()
    if not folder or len(names) != len(parts):
        return None
    for part, name in zip(parts, names, strict=True):
        if part in _FIELDS:
            values[part] = f"{values[part]}/{name}" if part in values else name
        elif part not in ("*", name):
            return None
    return None if _SPLIT in values and not split_in(values[_SPLIT]) else values


def _fitting(tree: Tree, parts: Sequence[str]) -> dict[str, dict[str, str]]:
    return {folder: own for folder in tree.survey.folders if (own := _read(parts, folder))}


def _times(tree: Tree, fitting: dict[str, dict[str, str]], form: str | None) -> dict[str, float]:
    folders = [folder for folder, values in fitting.items() if _TIME in values]
    if not folders:
        return {}

    def place(row: int) -> str:
        return str(tree.path / readable(folders[row]))

    texts = np.array([fitting[folder][_TIME] for folder in folders], object)
    times = checked_column(settled_clock([(texts, place)], form).read(texts, place), "times", place)
    return dict(zip(folders, times.tolist(), strict=True))


def laid_out(tree: Tree, layout: str, time_format: str | None = None) -> ImageSource:
    """The images that fit `layout`. They have no order, unless their folders give times."""
    fitting = _fitting(tree, _parts(layout))
    if not fitting:
        raise InputError(f"No image in {tree.path} fits --layout {layout}.{readings(tree)}")
    times = _times(tree, fitting, time_format)
    splits = {folder: split_in(values.get(_SPLIT, "")) for folder, values in fitting.items()}

    def images() -> Files:
        return (file for file in tree.images() if file[0].rpartition("/")[0] in fitting)

    def rows() -> Iterator[Row]:
        for name, location in images():
            values = fitting[folder := name.rpartition("/")[0]]
            rest = splits[folder], times.get(folder), values.get(_GROUP)
            yield Row(readable(name), values[_LABEL], location, *rest)

    used = (f"{name} {location.checksum}" for name, location in images())
    fingerprint = digest_of_texts(chain(used, [] if _PLAIN.fullmatch(layout) else [layout]))
    example = min(values[_LABEL] for values in fitting.values())
    kind = f"the folders {readable(layout)}, with classes such as '{example}'"
    return ImageSource(kind, tree.root, fingerprint, rows, ordered=False, start=tree.path)


def _frame(folders: Sequence[list[str]]) -> list[str]:
    """A layout for folders of one depth, with * for each level that might be the classes."""
    frame = []
    for names in map(set, zip(*folders, strict=True)):
        is_split = _SPLIT not in frame and all(map(split_in, names))
        frame.append(names.pop() if len(names) == 1 else _SPLIT if is_split else "*")
    return frame


def _filled(frame: Sequence[str], fields: Sequence[str]) -> str:
    left = iter(fields)
    return "/".join(next(left) if part == "*" else part for part in frame)


def _layouts(tree: Tree) -> Iterator[str]:
    """The likely ways to read the folders of each of the commonest depths."""
    folders = [readable(folder).split("/") for folder in tree.survey.folders if folder]
    for depth, _ in Counter(map(len, folders)).most_common(2):
        frame = _frame(alike := [folder for folder in folders if len(folder) == depth])
        if not (free := frame.count("*")):
            yield "/".join([*frame[:-1], _LABEL])
            continue
        if free > 1:
            first = {folder[frame.index("*")] for folder in alike}
            for field in [_GROUP, _TIME] if all(n[0].isdigit() for n in first) else [_GROUP]:
                yield _filled(frame, [field] * (free - 1) + [_LABEL])
            yield _filled(frame, [_LABEL] + [_GROUP] * (free - 1))
        yield _filled(frame, [_LABEL] * free)
        if _SPLIT in frame and (stream := _lone_split(frame, alike)):
            yield _filled(frame, [_LABEL] * free).replace(_SPLIT, stream)


def _lone_split(frame: Sequence[str], folders: Sequence[list[str]]) -> str | None:
    """The largest split, if another has one folder alone, as unlabelled test/images does."""
    at = frame.index(_SPLIT)
    sizes = Counter(folder[at] for folder in folders)
    largest, rests = max(sizes, key=sizes.__getitem__), [(*f[:at], *f[at + 1 :]) for f in folders]
    shared = Counter(rests)
    alone = any(sizes[f[at]] == shared[rest] == 1 for f, rest in zip(folders, rests, strict=True))
    return largest if alone else None


def readings(tree: Tree, *others: str) -> str:
    """Lines that offer `others`, and then each likely layout with the classes that it gives."""
    lines = list(others)
    for layout in _layouts(tree):
        if labels := {values[_LABEL] for values in _fitting(tree, layout.split("/")).values()}:
            classes = f"{len(labels):,} classes, such as" if len(labels) > 1 else "one class,"
            lines.append(f"--layout {shlex.quote(layout)} gives {classes} '{min(labels)}'")
    return "".join([" Choose a reading:", *(f"\n  {line}" for line in lines)]) if lines else ""


def class_folders(tree: Tree) -> ImageSource:
    """One level of class folders, beside perhaps one of splits and some that wrap everything."""
    folders = [folder.split("/") for folder in tree.survey.folders if folder]
    even = len(set(map(len, folders))) == 1
    frame = _frame(folders) if even else []
    if not folders or (even and "*" not in frame):
        raise InputError(
            f"The images in {tree.path} are not in a folder for each class, so they have no "
            "labels. Move them into such folders, or name a CSV file with the columns path and "
            "label. If they are all of one class, say so with --layout."
        )
    names = {folder[frame.index("*")] for folder in folders} if even else set()
    splits = sorted(filter(split_named, names))
    cause = None
    if not even:
        cause = "its images lie at different depths"
    elif frame.count("*") > 1:
        cause = f"its images lie below {frame.count('*')} levels of folders"
    elif len(splits) > 1:
        cause = f"'{splits[0]}' and '{splits[1]}' may be splits or classes"
    elif _SPLIT in frame and _lone_split(frame, folders):
        cause = "one of its splits has a single folder, which is no class of the others"
    if cause:
        raise InputError(f"{tree.path} can be read in several ways, as {cause}.{readings(tree)}")
    if splits and _SPLIT not in frame:
        log.warning("'%s' is beside folders that are not splits, so it is no split.", splits[0])
    return laid_out(tree, readable(_filled(frame, [_LABEL])))
