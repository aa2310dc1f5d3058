"""Writing small sources, and reading back their rows."""

import io
import tarfile
import zipfile

import h5py
import numpy as np

from extract.images import Unreadable
from extract.sources.archives import read_bytes
from extract.sources.catalogue import catalogued
from extract.sources.kinds import open_source


def rows_of(
    path,
    images=None,
    columns=None,
    shares=(None, None),
    seed=0,
    shuffle=False,
    times=None,
    layout=None,
):
    """Each row, with its image's bytes in place of its location."""
    source = open_source(path, images, columns or {}, times, layout)

    def content(row):
        try:
            return read_bytes(source.root, row.location)
        except Unreadable as cause:
            return str(cause)

    with catalogued(source, shuffle, seed) as catalogue:
        return [row._replace(location=content(row)) for row in catalogue.rows(*shares)]


def stream_of(path, **options):
    return rows_of(path, shares=(0, 0), **options)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(
                content := content if isinstance(content, bytes) else content.encode()
            )
            archive.addfile(member, io.BytesIO(content))
    return path


def write_order_files(root, split, paths, labels):
    (root / "order_files").mkdir(exist_ok=True)
    for name, values in (("image_paths", np.array(paths, "S")), ("labels", labels)):
        with h5py.File(root / f"order_files/{split}_{name}.hdf5", "w") as file:
            file["store_list"] = values
