"""Seeded damage to a small file of each kind that we parse, and the readers that must bear it."""

import gzip
import io
import json
import pickle
import random
import struct
import zipfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow
import safetensors.numpy
import scipy.io
import scipy.sparse

from extract.continual.alignment import read_landmarks
from extract.continual.steps import listed_steps
from extract.images import Unreadable
from extract.sources.archives import read_bytes
from extract.sources.catalogue import catalogued
from extract.sources.kinds import open_source
from stream import InputError
from stream.importers.locate import locate
from stream.importers.megaface import read_features
from stream.importers.pairs import read_pairs
from tests.extract.sources.files import write_tar, write_zip

_WORDS = [
    *(b",", b";", b"\t", b" ", b"\n", b"\r", b'"', b"'", b".", b"-", b"/", b"\\", b":", b"(", b"["),
    *(b"\0", b"\xff\xff\xff\x7f", b"\xff" * 8, b"\0" * 4, b"9" * 25, b"9" * 5000, b"0", b"-1"),
    *(b"1e999", b"nan", b"../", b"# ", b"id", b"label", b"1,234", b"null", b"\\ud800", b"\\u0000"),
    *("²".encode(), "٣".encode(), "\u2028".encode(), b"\xef\xbb\xbf"),
]
_X, _Y = np.arange(12.0).reshape(4, 3), np.array(["a", "bc", "a", "d"])


def damaged(content: bytes, seed: int) -> bytes:
    draw, data = random.Random(seed), bytearray(content)
    keeps_length = b"\0" in content and draw.random() < 0.8  # Or a binary file fails at once.
    used = len(content.rstrip(b"\0"))
    for _ in range(draw.choice((1, 1, 2, 4))):
        at, other = draw.randrange(used), draw.randrange(used)
        new = draw.choice((draw.choice(_WORDS), draw.randbytes(1), content[other:][:12], b""))
        if keeps_length:
            new = (new or bytes([content[at] ^ 1 << draw.randrange(8)]))[:8]
        data[at : at + (len(new) if keeps_length else draw.choice((0, 1, 3, 30, used)))] = new
    return bytes(data)


def _imported(path, **more):
    for sources in locate({"features": str(path)} | more, labelled=False).values():
        for source in sources:
            assert sum(map(len, source.chunks())) == source.shape[0]


def _labels(path):
    (features := path.with_name("features.csv")).write_text("id,a\n1,2\n2,3\n3,4\n")
    _imported(features, labels=str(path))


def _extracted(path):
    source = open_source(path, None, {})
    with catalogued(source, False, 0) as catalogue:
        for row in catalogue.rows(None, None):
            assert ".." not in row.location.file.split("/")
            assert not row.location.file.startswith("/")
            try:
                read_bytes(source.root, row.location)
            except Unreadable:
                continue


def _list_of_images(path):
    (path.parent / "a").mkdir(exist_ok=True)
    (path.parent / "a/1.jpg").touch()
    _extracted(path)


def _msmt(path):
    (path.parent / "test").mkdir(exist_ok=True)
    path.with_name("list_gallery.txt").write_text("0/0_0_1_x.jpg 0\n")
    _extracted(path.parent)


def _names(path):
    names = path.read_bytes().decode(errors="replace").split("\n")
    _extracted(write_zip(path.with_suffix(".zip"), dict.fromkeys(filter(None, names), "x")))


def _tar_sample(path):
    _extracted(write_tar(path.with_suffix(".tar"), {"1.jpg": "x", "1.json": path.read_bytes()}))


def _npy_in_npz(path):
    with zipfile.ZipFile(packed := path.with_suffix(".npz"), "w") as archive:
        archive.write(path, "labels.npy")
        archive.writestr("features.npy", _saved(np.save, _X))
    _imported(packed)


def _saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def _zip(method):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in ("cat/1.jpg", "dog/2.jpg"):
            archive.writestr(zipfile.ZipInfo(name), name * 9, method)
    return file.getvalue()


def _tar(folder):
    files = {"1.jpg": "x", "1.cls": "3", f"{'x' * 101}.jpg": "y", f"{'x' * 101}.cls": "4"}
    return write_tar(folder / "whole.tar", files).read_bytes()


def _mat(*, compressed=False, sparse=False):
    arrays = {"features": _X, "labels": _Y.astype(object), "ids": _Y, "groups": _X[:, 0]}
    if sparse:
        arrays["features"] = scipy.sparse.csc_matrix(_X)
    content = _saved(scipy.io.savemat, arrays, do_compression=compressed)
    return b"MATLAB 5.0".ljust(116) + content[116:]  # Less the date.


def _arrow():
    table = pyarrow.table({"features": _X.tolist(), "label": _Y})
    with pyarrow.ipc.new_stream(file := io.BytesIO(), table.schema) as stream:
        stream.write_table(table)
    return file.getvalue()


@cache
def targets(folder: Path):
    """By the file's name: its content, and what reads it."""
    dates = "01/02/2020 10:00", "13/02/2020 1:00 PM", "3 Mar 2020 10:00 +0100", "1600000000"
    table = "Title\nid;time;a;b;label\n" + "".join(
        f'{n};{date};1.234,5;-0,25;"x {n % 2}"\n' for n, date in enumerate(dates)
    )
    listing = "path,label,date,split\na/1.jpg,3,2020-01-02,train\nb/2.jpg,4,2020-01-03,train\n"
    marks = "".join(f"{n}.jpg 1 2 3 4 5 6 7 8 9 1{n}\n" for n in range(3))
    names = "query/0001_c1s1_001051_00.jpg\ngallery/-1_c2_f04.jpg\ntrain/3_0_2_7.jpg"
    arff = (
        "@relation r\n@attribute a real\n@attribute b real\n@attribute class {x,y}\n@data\n1,2,x\n"
    )
    images = [b"first", np.frombuffer(b"second", np.uint8)]
    found = {
        "table.csv": (table, _imported),
        "bare.txt": ("# a b c\n" + "1 2.5 3e4\n4 5 6\n" * 5, _imported),
        "labels.csv": (",id,label\n0,3,7\n1,1,8.0\n2,2,7\n", _labels),
        "listing.csv": (listing, _list_of_images),
        "order.txt": ("1\ta/1.jpg\t0\n2\ta/2.jpg\t0\n", _list_of_images),
        "list_query.txt": ("0/0_0_1_x.jpg 0\n1/1_0_2_x.jpg 1\n", _msmt),
        "landmarks.txt": (marks, read_landmarks),
        "steps.txt": ("0: [1, 2]\n1: [3, '0']\n", partial(listed_steps, np.arange(4))),
        "pairs.txt": ("2\t1\n" + "a\t1\t2\na\t1\tb\t2\n" * 2, read_pairs),
        "names.txt": (names, _names),
        "sample.txt": (
            '{"label": 3, "time": "2020-01-02", "user": "u", "split": "train"}',
            _tar_sample,
        ),
        "megaface.json": (
            json.dumps({"path": ["a/1.jpg", "a/2"], "id": ["x", 7]}),
            _list_of_images,
        ),
        "f.jpg.bin": (
            struct.pack("<4i2f", 2, 1, 4, 5, 1, 2),
            lambda path: read_features(["f.jpg"], path.parent, None),
        ),
        "x.npy": (_saved(np.save, np.asfortranarray(_X)), _imported),
        "y.npy": (_saved(np.save, _Y), _npy_in_npz),
        "x.npz": (_saved(np.savez_compressed, features=_X, labels=_Y), _imported),
        "plain.mat": (_mat(), _imported),
        "packed.mat": (_mat(compressed=True), _imported),
        "sparse.mat": (_mat(sparse=True), _imported),
        "sparse.npz": (_saved(scipy.sparse.save_npz, scipy.sparse.csr_matrix(_X)), _imported),
        "x.mtx": (_saved(scipy.io.mmwrite, scipy.sparse.coo_matrix(_X)), _imported),
        "x.libsvm": ("1 1:0.5 3:2\n-1 2:4\n", _imported),
        "x.arff": (arff, _imported),
        "x.jsonl": ('{"label": "a", "x": [1, 2.5]}\n' * 3, _imported),
        "vectors.csv": ("label,x\n" + 'a,"[1, 2.5]"\nb,"[3.\n 4.]"\n' * 2, _imported),
        "x.csv.gz": (gzip.compress(table.encode(), mtime=0), _imported),
        "x.arrow": (_arrow(), _imported),
        "x.safetensors": (safetensors.numpy.save({"features": _X}), _imported),
        "x.tar": (_tar(folder), _extracted),
        **{f"{m}.zip": (_zip(m), _extracted) for m in (0, 8, 12, 14)},
        **{f"{p}.bin": (pickle.dumps((images, np.array([True])), p), _extracted) for p in (2, 5)},
    }
    return {n: (c.encode() if isinstance(c, str) else c, read) for n, (c, read) in found.items()}


def is_read(folder: Path, name: str, seed: int | None) -> bool:
    """False if it is refused. With no seed, the file is whole."""
    content, read = targets(folder)[name]
    (path := folder / name.replace(".", "-") / name).parent.mkdir(exist_ok=True)
    path.write_bytes(content if seed is None else damaged(content, seed))
    try:
        read(path)
    except InputError:
        return False
    return True
