"""The files of a folder or an archive, by name, and which of them say something of the images."""

import os
import posixpath
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from extract.images import Unreadable, looks_like_image
from extract.sources.archives import read_bytes, zip_members
from extract.sources.source import Files, Location, is_hidden, is_image_name, readable
from stream.errors import InputError
from stream.store.manifest import MANIFEST
from stream.store.parts import UNFINISHED
from stream.store.shards import SHARDS

TEXTS = (
    ".csv",
    ".tsv",
    ".txt",
    ".lst",
    ".list",
    ".cls",
    ".json",
    ".jsonl",
    ".xml",
    ".yaml",
    ".yml",
)
_BINARY_TABLES = (
    *(".mat", ".npy", ".npz", ".h5", ".hdf5", ".pkl", ".pickle", ".parquet", ".arrow", ".feather"),
    *(".xlsx", ".xls", ".ods", ".csv.gz", ".tsv.gz", ".txt.gz", ".json.gz", ".jsonl.gz"),
)
_NEVER_IMAGES = (*TEXTS, *_BINARY_TABLES, ".gz", ".tar", ".tgz", ".zip", ".rec", ".safetensors")
_NO_TABLE = re.compile(r"readme|licen[cs]e|copying|(md5|sha[0-9]*|check)sums?", re.IGNORECASE)
_CELL, _WORD = re.compile(r"[^\t\r\n,;|\"<>\[\]{}]+"), re.compile(r"[^\s,;|\"'<>\[\]{}:=]+")
_MOST_ALIKE = 200  # Files of one depth and ending that are looked into.
_LOOKED_AT_BYTES = 2**16


class Survey(NamedTuple):
    """One pass over a tree, in memory that grows only with its folders."""

    folders: dict[str, str]  # Each folder that holds images, with the name of the first.
    others: dict[str, Location]  # The files that are not images; of many alike, the first.


class Telling(NamedTuple):
    """The files that may give the images' labels, splits or order."""

    lists: list[str]  # Text that names images.
    sides: list[str]  # Files that are each named after an image.
    tables: list[str]  # Binary tables, which are not looked into.


@dataclass(frozen=True)
class Tree:
    """`listing` gives the files below a prefix such as "train/", or below "", by whole names."""

    path: Path  # Where the names start. It may lead into an archive.
    root: Path  # Where the locations start.
    listing: Callable[[str], Files]
    on_disk: bool = False

    def _is_image(self, name: str, location: Location) -> bool:
        if is_image_name(name) or name.lower().endswith(_NEVER_IMAGES):
            return is_image_name(name)
        try:
            return looks_like_image(read_bytes(self.root, location))
        except Unreadable:
            return False

    def images(self, prefix: str = "") -> Files:
        return (file for file in self.listing(prefix) if self._is_image(*file))

    def within(self, folder: str) -> Files:
        """The files of one folder, without those of the folders below it."""
        prefix = f"{folder}/" if folder else ""
        return (file for file in self.listing(prefix) if "/" not in file[0][len(prefix) :])

    def below(self, prefix: str) -> "Tree":
        def listing(inner: str) -> Files:
            return ((n.removeprefix(prefix), place) for n, place in self.listing(prefix + inner))

        if not prefix:
            return self
        path = self.path / prefix
        return folder_tree(path) if self.on_disk else Tree(path, self.root, listing)

    @cached_property
    def survey(self) -> Survey:
        found, alike = Survey({}, {}), Counter[tuple[int, str]]()
        for name, location in self.listing(""):
            if self._is_image(name, location):
                found.folders.setdefault(name.rpartition("/")[0], name)
            else:
                alike[kind := (name.count("/"), posixpath.splitext(name)[1])] += 1
                if alike[kind] <= _MOST_ALIKE:
                    found.others[name] = location
        return found

    def _words(self, location: Location) -> set[str]:
        """The cells and words at the start of a text. Without its NULs, UTF-16 reads as well."""
        try:
            if self.on_disk:
                with (self.root / location.file).open("rb") as file:
                    start = file.read(_LOOKED_AT_BYTES)
            else:
                start = read_bytes(self.root, location)[:_LOOKED_AT_BYTES]
        except (Unreadable, FileNotFoundError):
            return set()
        text = start.replace(b"\0", b"").decode(errors="ignore").replace("\\", "/")
        return {word.strip(" \ufeff") for word in (*_CELL.findall(text), *_WORD.findall(text))}

    @cached_property
    def telling(self) -> Telling:
        """A text names images if it has a name such as 7.jpg, or an image's without its ending."""
        others = [n for n in self.survey.others if not _NO_TABLE.match(posixpath.basename(n))]
        classes = {part for folder in self.survey.folders for part in folder.split("/")}
        lists, sides, numbers = set[str](), set[str](), defaultdict[str, set[str]](set)
        named_after, named_in = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for name in others:
            ending = posixpath.splitext(name)[1].lower()
            if ending in ("", *TEXTS, *_BINARY_TABLES):
                named_after[_last_two(name.removesuffix(ending))].append(name)
            words = self._words(self.survey.others[name]) if ending in ("", *TEXTS) else set()
            if any(map(is_image_name, words)):
                lists.add(name)
            else:
                for word in words - classes:
                    named_in[_last_two(word)].append(name)
        for image, _ in self.images() if named_after else ():
            stem = posixpath.splitext(short := _last_two(image))[0]
            sides.update(named_after.get(stem, ()), named_after.get(short, ()))
            for word in (stem, stem.rpartition("/")[2]):
                for name in named_in.get(word, ()):
                    if word.isdecimal():
                        numbers[name].add(word)
                    else:
                        lists.add(name)
        # A list of the classes has a number for each, and images may be numbered too.
        lists |= {name for name, own in numbers.items() if len(own) > len(classes)}
        tables = [name for name in others if name.lower().endswith(_BINARY_TABLES)]
        return Telling(sorted(lists - sides), sorted(sides), tables)

    def pairs(self, name: str) -> dict[str, str]:
        """The second word of each line by its first, from one of a standard set's own lists."""
        path, pairs = self.path / name, dict[str, str]()
        try:
            text = read_bytes(self.root, self.survey.others[name]).decode("utf-8-sig")
        except (KeyError, Unreadable, UnicodeError):
            raise InputError(f"{path} is missing or damaged. Fetch it again.") from None
        for number, words in enumerate(map(str.split, text.splitlines()), 1):
            if len(words) == 1 or (words and pairs.setdefault(words[0], words[1]) != words[1]):
                raise InputError(f"{path}, line {number} is not as the set ships. Fetch it again.")
        return pairs


def _last_two(name: str) -> str:
    """A file's name with that of its folder."""
    return "/".join(name.split("/")[-2:])


def _walk(root: Path, prefix: str, above: frozenset[Path] = frozenset()) -> Files:
    folder = (root / prefix).resolve()
    if folder in above or not folder.is_dir():  # A link may lead back up.
        return
    with os.scandir(root / prefix) as found:
        entries = {entry.name: entry.is_dir() for entry in found}
    if prefix and SHARDS in entries and entries.keys() & {MANIFEST, UNFINISHED}:
        return  # A store that was put among its images.
    for name, is_folder in sorted(entries.items()):
        if is_hidden(name):
            continue
        if is_folder:
            yield from _walk(root, f"{prefix}{name}/", above | {folder})
        else:
            yield prefix + name, Location(prefix + name)


def folder_tree(folder: Path) -> Tree:
    return Tree(folder, folder, lambda prefix: _walk(folder, prefix), on_disk=True)


def zip_tree(archive: Path) -> Tree:
    members = sorted(zip_members(archive, ""))
    for name, _ in members:
        if ".." in name.split("/") or name.startswith("/"):
            raise InputError(f"{archive} holds '{name}', which leads outside it. Remove that.")
    members = [member for member in members if not is_hidden(member[0])]

    def listing(prefix: str) -> Files:
        later = (members[at] for at in range(bisect_left(members, (prefix,)), len(members)))
        return takewhile(lambda member: member[0].startswith(prefix), later)

    return Tree(archive, archive, listing)


def named_from(start: Path, tree: Tree) -> Files:
    """The tree's files as a list below `start` would name them. The rest have whole paths."""
    base, prefix = (posixpath.join(os.path.abspath(p), "") for p in (tree.path, start))  # noqa: PTH100
    for name, location in tree.listing(""):
        own = (base + name).removeprefix(prefix)
        yield readable(own), Location(own) if tree.on_disk else location
