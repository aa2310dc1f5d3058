import json
import os
import pickle
import shutil
import struct

import numpy as np
import pytest

from extract.sources.archives import read_bytes
from extract.sources.kinds import open_source
from stream import InputError, open_store
from tests.extract.people import photo, save, write_lfw, write_reid
from tests.extract.pictures import encoded

MARKET = "{:04d}_c{}s1_{:06d}_00.jpg"


def rows_of(path, images=None):
    return [(row.split, row.label, row.group) for row in open_source(path, images, {}).rows()]


@pytest.mark.parametrize(
    ("name", "folders"),
    [
        (MARKET, ("bounding_box_train", "query", "bounding_box_test")),
        (MARKET + ".jpg", ("train", "query", "gallery")),
        ("{0:04d}/{0:04d}_c{1}s1_{2:06d}_00.jpg", ("train", "query", "gallery")),
        ("{:04d}_c{}_f{:07d}.jpg", ("bounding_box_train", "query", "bounding_box_test")),
        ("{}_0_{}_{}.jpg", ("train", "query", "gallery")),
    ],
)
def test_names_give_identities_and_cameras(tmp_path, name, folders):
    write_reid(root := tmp_path / "outer" / "set", name, folders)
    (root / folders[0] / "Thumbs.db").write_bytes(b"\0")
    (root / "readme.txt").write_text("About this set.\n")
    (root / "split_5_step.txt").write_text("0: [1, 2]\n1: [3, 4]\n")
    save(photo(0, 0), root / "gt_bbox" / MARKET.format(1, 1, 1))
    rows = rows_of(root)
    assert len(rows) == 24 + 3 + 12
    assert {("train", "8", "3"), ("query", "9", "1"), ("gallery", "12", "12")} <= set(rows)
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "outer")
    for same in (tmp_path / "outer", tmp_path / archive, tmp_path / archive / "set"):
        assert sorted(rows_of(same)) == sorted(rows)
    save(photo(0, 0), root / folders[1] / name.format(1, 1, 1).replace("1_", "one_"))
    with pytest.raises(InputError, match=r"one_.* gives no identity and camera"):
        rows_of(root)


def test_market_through_extract_features(extract, tmp_path):
    write_reid(tmp_path / "market", MARKET)
    save(photo(0, 0), tmp_path / "market/bounding_box_test/-1_c1s1_000401_03.jpg")
    extract("market", "store", "--projector=none", "--no-crop")
    gallery = open_store("store")["gallery"]
    assert gallery.column("labels").tolist() == [-1, *np.repeat(range(9, 13), 3)]
    assert gallery.column("groups").tolist() == [1, *[12, 1, 2] * 4]


def test_msmt17_numbers_its_splits_separately(tmp_path):
    (tmp_path / "test").mkdir()
    for n, name in enumerate(("train", "val", "query", "gallery")):
        (tmp_path / f"list_{name}.txt").write_text(f"0000/0000_00{n}_1{n}_0303noon_0015_0.jpg 0\n")
    assert rows_of(tmp_path) == [
        *(("train", "train-0", "10"), ("train", "train-0", "11")),
        *(("query", "0", "12"), ("gallery", "0", "13")),
    ]
    ids = [row.id[:10] for row in open_source(tmp_path, None, {}).rows()]
    assert ids == ["train/0000"] * 2 + ["test/0000/"] * 2
    (tmp_path / "list_query.txt").write_text("\n0000/photo.jpg 0\n")
    with pytest.raises(InputError, match=r"list_query\.txt, row 0"):
        rows_of(tmp_path)


def test_lfw(tmp_path):
    write_lfw(tmp_path)
    rows = rows_of(tmp_path / "pairs.txt")
    assert rows == rows_of(tmp_path)
    assert rows[-2:] == [("test", name, "fold9-pair19") for name in ("P_109", "P_100")]
    counts, pairs = (tmp_path / "pairs.txt").read_text().split("\n", 1)
    for start in (f"Our pairs\n\n{counts}\nname\ti\tj\n", f"{counts}\n"):
        text = (start + pairs).replace("\t", ";").replace("\n", ";\r\n")
        (tmp_path / "pairs.txt").write_text(text, "utf-16")
        assert rows_of(tmp_path) == rows
    shutil.copytree(tmp_path / "lfw", tmp_path / "lfw_funneled")
    with pytest.raises(InputError, match="is in both"):
        rows_of(tmp_path)
    assert rows_of(tmp_path, tmp_path / "lfw_funneled") == rows


def as_python_2(images, flags):
    strings = b"".join(pickle.BINSTRING + struct.pack("<i", len(i)) + i for i in images)
    return b"\x80\x02](" + strings + b"e](" + bytes(0x89 - flag for flag in flags) + b"e\x86."


def as_arrays(images):
    return [np.frombuffer(image, np.uint8).reshape(-1, 1).copy() for image in images]


@pytest.mark.parametrize(
    "dump",
    [
        as_python_2,
        *(lambda i, f, p=p: pickle.dumps((i, f), p) for p in (2, 3, 5)),
        *(lambda i, f, p=p: pickle.dumps([as_arrays(i), np.array(f)], p) for p in (2, 4, 5)),
        lambda i, f: pickle.dumps((i, list(np.array(f, np.int64)))),
    ],
)
def test_insightface_pairs(extract, tmp_path, dump):
    distinct = [encoded(photo(n, 0), "JPEG") for n in range(7)]
    images, flags = [distinct[n % 7] for n in range(24)], [n % 3 == 0 for n in range(12)]
    (file := tmp_path / "lfw.bin").write_bytes(dump(images, flags))
    rows = list(open_source(file, None, {}).rows())
    assert [read_bytes(file, row.location) for row in rows] == images
    assert [a.label == b.label for a, b in zip(rows[::2], rows[1::2], strict=True)] == flags
    if dump is as_python_2:
        extract("lfw.bin", "store", "--projector=none")
        assert open_store("store")["test"].column("groups")[-1] == "fold9-pair11"


def test_a_pickle_never_runs_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content, message in (
        (pickle.dumps(([Maker()], [])), "asks for posix.mkdir"),
        (pickle.dumps(([b"a", b"b"], [1, 0])), "one flag for each pair"),
        (b"\x80\x02]r\xff\xff\xff\x7f.", "more than lists"),  # Asks for a 32 GB memo.
        (pickle.dumps(([b"a", b"b"], [1]))[:-9], "not an insightface pair file"),
    ):
        (tmp_path / "x.bin").write_bytes(content)
        with pytest.raises(InputError, match=message):
            rows_of(tmp_path / "x.bin")
    assert not (tmp_path / "ran").exists()


def test_megaface_lists(tmp_path):
    save(photo(0, 0), tmp_path / "faces/a/1.jpg")
    for more, row in (({"id": ["Ann"]}, ("query", "Ann", None)), ({}, ("gallery", "-1", None))):
        (tmp_path / "list.json").write_text(json.dumps({"path": ["a/1.jpg"]} | more))
        assert rows_of(tmp_path / "list.json") == [row]
