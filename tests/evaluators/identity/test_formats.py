"""Every way of saving the same embeddings gives the same scores."""

import json
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

from evaluators.identity import score_retrieval
from stream import import_split
from tests.evaluators.identity import plain

ARRAYS = plain.people(0)
SIDES = "query", "gallery"


def assert_usual(scores):
    expected = score_retrieval(**ARRAYS)
    assert {key: scores[key] for key in expected} == expected


def as_text(change):
    return {k: v if k.endswith("_f") else change([str(n) for n in v]) for k, v in ARRAYS.items()}


def save_v73(path, arrays):
    """As MATLAB does: a header before the HDF5, axes reversed, and text as UTF-16 or in cells."""

    def write(name, values):
        values = np.asarray(values)
        if values.dtype == object:
            cells = [[write(f"#refs#/{name}{n}", [text]).ref] for n, text in enumerate(values)]
            values, kind = np.array(cells, h5py.ref_dtype), b"cell"
        elif values.dtype.kind == "U":
            rows = [list(map(ord, text.ljust(values.itemsize // 4))) for text in values]
            values, kind = np.array(rows, np.uint16), b"char"
        else:
            values, kind = np.atleast_2d(values).astype(np.float64), b"double"
        dataset = file.create_dataset(name, data=values.T, compression="gzip")
        dataset.attrs["MATLAB_class"] = np.bytes_(kind)
        return dataset

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            write(name, values)
    with Path(path).open("r+b") as header:
        header.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.mark.parametrize("save", [scipy.io.savemat, save_v73])
@pytest.mark.parametrize(
    "arrays",
    [
        ARRAYS,
        as_text(np.array),
        as_text(lambda texts: np.array(texts, object)),
        {key: value.T for key, value in ARRAYS.items()},
    ],
    ids=["numbers", "char", "cells", "transposed"],
)
def test_mat_files(score, save, arrays):
    save("x.mat", arrays)
    assert_usual(score.json("retrieval", "x.mat"))


def test_mat_faults(score):
    scipy.io.savemat("x.mat", ARRAYS | {"query_f": {"a": 1}})
    assert "is a MATLAB struct" in score.error("retrieval", "x.mat")
    scipy.io.savemat("x.mat", ARRAYS | {"query_f": []})
    assert "no queries" in score.error("retrieval", "x.mat")
    for save in (scipy.io.savemat, save_v73):
        save("x.mat", ARRAYS)
        Path("x.mat").write_bytes(Path("x.mat").read_bytes()[:3000])
        assert "x.mat" in score.error("retrieval", "x.mat")


def test_stores_npy_files_and_other_names(score):
    scipy.io.savemat("x.mat", ARRAYS)
    Path("npy").mkdir()
    for side in SIDES:
        parts = [ARRAYS[f"{side}_{part}"] for part in ("f", "label", "cam")]
        names = {"labels": f"{side}_label", "groups": f"{side}_cam"}
        import_split("store", f"x.mat:{side}_f", **names, split=side, shard_rows=70)
        for name, values in zip(("features", "labels", "groups"), parts, strict=True):
            np.save(f"npy/{side}_{name}.npy", values)
        np.savez(f"{side}.npz", feats=parts[0], pids=parts[1], camids=parts[2])
        np.savetxt(f"{side}.txt", parts[1], "%d")
    short = {"f": "f", "label": "_pids", "cam": "_camids"}
    np.savez("short.npz", **{key[0] + short[key.split("_")[1]]: v for key, v in ARRAYS.items()})
    labels = "--labels=query.txt", "--gallery-labels=gallery.txt"
    cameras = "--cameras=npy/query_groups.npy", "--gallery-cameras=x.mat:gallery_cam"
    for arguments in (
        *(
            ["store"],
            ["npy"],
            ["short.npz"],
            ["query.npz", "gallery.npz"],
            ["store:query", "x.mat"],
        ),
        ["npy/query_features.npy", "npy/gallery_features.npy", *labels, *cameras],
    ):
        assert_usual(score.json("retrieval", *arguments))
    import_split("store", "query.npz:feats", "pids")
    assert "were trained on" in score.error("retrieval", "store")
    assert "does not exist" in score.error("retrieval", "absent.npz")


def test_labels_and_cameras_in_another_order_are_matched_by_id(score):
    for side in SIDES:
        features, labels, cameras = (ARRAYS[f"{side}_{part}"] for part in ("f", "label", "cam"))
        paths = [f"{side}/{n}.jpg" for n in range(len(labels))]
        np.savez(f"{side}.npz", feats=np.asfortranarray(features, ">f8"), paths=paths)
        np.savez("blank.npz", features=features, labels=0 * labels, ids=paths)
        import_split("store", "blank.npz", split=side)
        rows = [f"{p},{n}.0,{c}\n" for p, n, c in zip(paths, labels, cameras, strict=True)]
        Path(f"{side}.csv").write_text("filename,pid,cam\n" + "".join(reversed(rows)))
    options = ["--labels=query.csv:pid", "--gallery-labels=gallery.csv:pid"]
    options += ["--cameras=query.csv:cam", "--gallery-cameras=gallery.csv:cam"]
    for files in (("query.npz", "gallery.npz"), ("store:query", "store:gallery")):
        assert_usual(score.json("retrieval", *files, *options))


def write_megaface(name, features, **more):
    paths = [f"{n % 3}/{n}.jpg" for n in range(len(features))]
    Path(f"{name}.json").write_text(json.dumps({"path": paths, **more}))
    for path, row in zip(paths, features, strict=True):
        (file := Path(name, f"{path}_mine.bin")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(struct.pack("<4i", len(row), 1, 4, 5) + row.tobytes())


def test_megaface_files(score):
    probes, labels, others = (ARRAYS[key] for key in ("query_f", "query_label", "gallery_f"))
    write_megaface("probes", probes, id=[f"person {n}" for n in labels])
    write_megaface("others", others)
    command = "distractors", "probes.json:probes", "others.json:others:_mine.bin"
    expected = plain.megaface(probes, labels, others, 10, "euclidean")
    assert score.json(*command)["rank10"] == pytest.approx(expected)
    Path("others/1/7.jpg_mine.bin").write_bytes(struct.pack("<4if", 12, 1, 4, 5, 0))
    assert "7.jpg_mine.bin is not a MegaFace feature file" in score.error(*command)
    Path("others/1/7.jpg_mine.bin").unlink()
    assert "7.jpg_mine.bin: No such file" in score.error(*command)
    Path("probes/0/0.jpg_theirs.bin").touch()
    assert "several endings (_mine.bin, _theirs.bin)" in score.error(*command)
    for text, message in (("[", "is not JSON"), ('{"path": ["../x"]}', "leads outside")):
        Path("probes.json").write_text(text)
        assert message in score.error(*command)
