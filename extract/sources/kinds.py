"""Telling what kind of source a path is. Folder names are believed only if nothing says more."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

from extract.sources.datasets import TORCHVISION, open_dataset
from extract.sources.faces import open_insightface, open_lfw, open_megaface
from extract.sources.hub import SUFFIXES, open_hub
from extract.sources.layouts import class_folders, laid_out, readings
from extract.sources.lists import open_cldatasets
from extract.sources.persons import open_msmt17
from extract.sources.recordio import open_recordio
from extract.sources.samples import open_side_files, open_tars
from extract.sources.source import Asked, ImageSource, is_image_name, is_own_code, readable
from extract.sources.standard import PERSONS, SETS, open_standard
from extract.sources.tables import lists_in, open_table
from extract.sources.trees import Tree, folder_tree, named_from, zip_tree
from stream.errors import InputError
from stream.importers.interface import Hints
from stream.importers.text import is_workbook
from stream.store.parts import refuse_unfinished

_NO_SOURCES = (".hdf5", ".h5", ".npy", ".pt")


def _with_rest(source: ImageSource | None, tree: Tree) -> ImageSource | None:
    """The source with all the tree's files, so that those which no row uses are named."""
    if source is None:
        return None
    start = source.start or source.root
    return replace(source, members=lambda: chain(source.members(), named_from(start, tree)))


def _packed(tree: Tree, asked: Asked) -> ImageSource | None:
    """Images that lie within the files of a folder."""
    if not tree.on_disk:
        return None
    return _of_tars(tree.path, asked) or open_hub(tree.path, asked) or open_recordio(tree.path)


def _of_tars(path: Path, asked: Asked) -> ImageSource | None:
    found = open_tars(path, asked)
    return _of_tree(found, asked) if isinstance(found, Tree) else found


def _by_folders(tree: Tree) -> ImageSource | None:
    if not tree.survey.folders:
        return None
    if telling := [readable(name) for names in tree.telling for name in names]:
        more = f" and {len(telling) - 1:,} more files" if len(telling) > 1 else ""
        others = (
            [] if tree.on_disk or not tree.telling.lists else ["unpack it, to follow its lists"]
        )
        if tree.telling.sides:
            others.append("--column label=KEY takes a key of each .json, or an ending such as txt")
        others.append("a CSV file with the columns path, label and split may be the source")
        raise InputError(
            f"{tree.path} holds {telling[0]}{more}, which may give the images' labels or splits, "
            f"so its folders are not taken for the classes.{readings(tree, *others)}"
        )
    return class_folders(tree)


def _by_files(tree: Tree, asked: Asked) -> ImageSource | None:
    """What the files beside the images say, or else what the folders do."""
    if source := open_standard(tree, asked, SETS):
        return source
    lists = lists_in(tree, asked)
    if source := lists.source or open_standard(tree, asked, PERSONS):
        return source
    if not lists.usable and (source := _packed(tree, asked)):
        return source
    if lists.doubt:
        named = (f"name {shlex.quote(str(path))} as the source" for path in lists.usable[:3])
        raise InputError(lists.doubt + readings(tree, *named))
    return open_side_files(tree, asked) or _by_folders(tree)


def _of_tree(tree: Tree, asked: Asked) -> ImageSource | None:
    if asked.layout is None:
        return _with_rest(_by_files(tree, asked), tree)
    if not tree.survey.folders:
        return _with_rest(_of_tars(tree.path, asked), tree) if tree.on_disk else None
    source = laid_out(tree, asked.layout, asked.hints.time_format)
    return _with_rest(replace(source, takes_layout=True), tree)


def _of_folder(folder: Path, stream: str | None, asked: Asked) -> ImageSource | None:
    """The first three are known without a walk, which takes long over millions of images."""
    refuse_unfinished(folder)
    tree = folder_tree(folder.parent if folder.name == "order_files" else folder)
    source = open_cldatasets(tree.path, stream, asked.images) if asked.layout is None else None
    if not source and stream is not None:
        raise InputError(f"{folder}:{stream} does not exist. Check the path given for the source.")
    if not source and asked.layout is None:
        source = open_msmt17(folder) or open_lfw(folder / "pairs.txt", asked.images)
    return _with_rest(source, tree) or _of_tree(folder_tree(folder), asked)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK" or path.suffix.lower() == ".zip"


def _recognised(path: Path, asked: Asked) -> ImageSource | None:
    if path.is_dir():
        return _of_folder(path, None, asked)
    if str(path).startswith(TORCHVISION) or is_own_code(str(path)):
        return open_dataset(str(path), asked.images)
    folder, _, stream = str(path).rpartition(":")
    if folder and Path(folder).is_dir() and not path.exists():
        return _of_folder(Path(folder), stream, asked)
    file = next((p for p in (path, *path.parents) if p.is_file()), None)
    if file == path and is_workbook(path):
        return open_table(path, asked)
    if file and file.suffix.lower() == ".ods":
        raise InputError(f"{file} is a spreadsheet that is not read. Save it as .xlsx or CSV.")
    if file and _is_zip(file):
        inside = "".join(f"{part}/" for part in path.relative_to(file).parts)
        return _of_tree(zip_tree(file).below(inside), asked)
    if file != path:
        raise InputError(f"{path} does not exist. Check the path given for the source.")
    if {".tar", ".tgz"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        return _of_tars(path, asked)
    if path.suffix.lower() in SUFFIXES:
        return open_hub(path, asked) or open_table(path, asked)
    if path.suffix in (".rec", ".idx"):
        return open_recordio(path)
    if is_image_name(path.name) or path.suffix.lower() in _NO_SOURCES:
        return None
    if path.suffix.lower() == ".bin":
        return open_insightface(path)
    if path.suffix.lower() == ".json":
        return open_megaface(path, asked.images)
    return open_lfw(path, asked.images) or open_table(path, asked)


def open_source(
    path: Path,
    images: Path | None,
    columns: Mapping[str, str],
    time_format: str | None = None,
    layout: str | None = None,
) -> ImageSource:
    """`images` is where a list's paths start, and `columns` holds the user's choices by role."""
    if images and not images.exists():
        raise InputError(f"{images} does not exist. Check the path given for --images.")
    if source := _recognised(path, Asked(images, columns, Hints(time_format=time_format), layout)):
        if images and source.root != images:
            raise InputError(f"{path} holds its own images. Leave out --images.")
        if any(columns.values()) and not source.has_columns:
            raise InputError(f"{path} has no columns to choose from. Leave out --column.")
        if layout is not None and not source.takes_layout:
            raise InputError(f"{path} is not a folder, zip or tar of images. Leave out --layout.")
        return source
    raise InputError(
        f"{path} is not a source of labelled images. Name a folder, zip or tar of images, a CSV "
        "file with the columns path and label, a PyTorch data set as FILE.py:NAME or "
        "torchvision:NAME, or another source that extract-features --help lists."
    )
