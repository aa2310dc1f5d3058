"""The field's standard sets. Each is known by a file that only it has, and needs no flag."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from extract.sources.layouts import laid_out
from extract.sources.lists import below
from extract.sources.persons import PERSON_MARK, open_persons
from extract.sources.source import (
    VALIDATION,
    Asked,
    ImageSource,
    Row,
    digest_of_texts,
    readable,
    split_in,
)
from extract.sources.tables import open_tables
from extract.sources.trees import Tree
from stream.errors import InputError
from stream.importers.locate import in_number_order
from stream.store.checks import rows_of

_DOMAIN_LIST = r"(clipart|infograph|painting|quickdraw|real|sketch)_(train|test)\.txt"
_BATCH_LIST = r"train_batch_[0-9]+_filelist\.txt"
_RUN_LIST = rf"{_BATCH_LIST}|test_filelist\.txt"


class Standard(NamedTuple):
    name: str
    mark: str  # A pattern for the name of that file, from the set's own folder.
    opened: Callable[[Tree, Asked], ImageSource]


def _amended(source: ImageSource, change: Callable[[Row], Row]) -> ImageSource:
    return replace(source, rows=lambda: map(change, source.rows()))


def _of_rows(tree: Tree, rows: Iterable[Row], *read: str) -> ImageSource:
    listed = list(rows)
    fingerprint = digest_of_texts(f"{row.id} {row.label} {row.split}" for row in listed)
    return ImageSource(
        "", tree.root, fingerprint, lambda: iter(listed), ordered=False, start=tree.path, read=read
    )


def _tiny_imagenet(tree: Tree, asked: Asked) -> ImageSource:
    """`val` is the test split, as the images in `test` have no labels."""
    classes = tree.pairs(listing := "val/val_annotations.txt")

    def rows() -> Iterator[Row]:
        for name, location in tree.images("train/"):
            if name.count("/") > 1:
                yield Row(readable(name), readable(name).split("/")[1], location, "train")
        found = {posixpath.basename(name): readable(name) for name, _ in tree.images("val/")}
        for file, label in classes.items():  # Many users move these into a folder for each class.
            name = found.get(file) or below(tree.path, f"val/images/{file}", rows_of(listing), 0)
            yield Row(name, label, None, VALIDATION)

    return _of_rows(tree, rows(), listing)


def _cub(tree: Tree, asked: Asked) -> ImageSource:
    lists = "images.txt", "image_class_labels.txt", "classes.txt", "train_test_split.txt"
    paths, numbers, classes, marks = map(tree.pairs, lists)
    place, splits = rows_of(str(tree.path / lists[0])), {"1": "train", "0": "test"}

    def rows() -> Iterator[Row]:
        for row, (image, path) in enumerate(paths.items()):
            label, split = classes.get(numbers.get(image, "")), splits.get(marks.get(image, ""))
            if not (label and split):
                raise InputError(f"{place(row)} has no class or no split. Fetch the lists again.")
            yield Row(below(tree.path, f"images/{path}", place, row), label, None, split)

    return _of_rows(tree, rows(), *lists)


def _core50(tree: Tree, asked: Asked) -> ImageSource:
    """Session after session, each with its objects' frames in order."""

    def split(row: Row) -> Row:
        return row._replace(split="test" if row.group in ("s3", "s7", "s10") else "train")

    source = _amended(laid_out(tree, "{group}/{label}"), split)
    rows = sorted(source.rows(), key=lambda row: in_number_order(row.id))
    return replace(source, rows=lambda: iter(rows), ordered=True)


def _clear(tree: Tree, asked: Asked) -> ImageSource:
    """A bucket is a row's time, and its group too."""
    source = laid_out(tree, "{split}/labeled_images/{time}/{label}", "number")
    return _amended(source, lambda row: row._replace(group=row.id.split("/")[2]))


def _grouped_lists(pattern: str, *, ordered: bool) -> Callable[[Tree, Asked], ImageSource]:
    """Several lists for a split, of images whose first folder is their group."""

    def opened(tree: Tree, asked: Asked) -> ImageSource:
        names = sorted(
            filter(re.compile(pattern).fullmatch, tree.survey.others), key=in_number_order
        )
        source = open_tables(tree, {name: split_in(name) for name in names}, asked)
        source = _amended(source, lambda row: row._replace(group=row.id.split("/")[0]))
        return replace(source, ordered=ordered)

    return opened


SETS = (
    Standard("Tiny-ImageNet", r"val/val_annotations\.txt", _tiny_imagenet),
    Standard("CUB-200", r"image_class_labels\.txt", _cub),
    Standard("CORe50", r"s[0-9]+/o[0-9]+/C_[0-9]{2}_[0-9]{2}_[0-9]{3}\.png", _core50),
    Standard("a run of CORe50", _BATCH_LIST, _grouped_lists(_RUN_LIST, ordered=True)),
    Standard("CLEAR", r"(train|test)[^/]*/labeled_metadata\.json", _clear),
    Standard("DomainNet", _DOMAIN_LIST, _grouped_lists(_DOMAIN_LIST, ordered=False)),
)
PERSONS = (Standard("a re-identification set", PERSON_MARK, open_persons),)


def open_standard(tree: Tree, asked: Asked, sets: Sequence[Standard]) -> ImageSource | None:
    """The first of `sets` that the tree holds, perhaps within folders that wrap it."""
    folders, others = tree.survey
    for standard in sets:
        mark = re.compile(f"(?:^|(?<=/))(?:{standard.mark})$")
        matches = filter(None, map(mark.search, [*folders.values(), *others]))
        if not (homes := {match.string[: match.start()] for match in matches}):
            continue
        home = min(sorted(homes), key=len)
        if not all(name.startswith(home) for name in (*homes, *folders.values())):
            raise InputError(
                f"{tree.path} holds {standard.name} in {readable(home)}, and more beside it. Name "
                "one set's folder as the source, or pass --layout."
            )
        source = standard.opened(tree.below(home), asked)
        return replace(source, kind=f"{standard.name} in {tree.path / readable(home)}")
    return None
