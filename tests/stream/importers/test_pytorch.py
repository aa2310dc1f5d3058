import os
from pathlib import Path

import numpy as np
import pytest
import torch

from stream import open_store
from tests.stream.importers.test_arrays import X, Y, assert_imported

TX, TY = torch.from_numpy(X), torch.from_numpy(Y)


@pytest.mark.parametrize(
    "content",
    [
        {"features": TX.clone().requires_grad_(), "labels": TY},
        {"emb": TX.double().T.contiguous().T, "y": TY[:, None].float()},
        {"train": {"x": list(TX), "y": Y.tolist()}},
        {"features": TX.split(16), "labels": list(TY)},
        {"features": TX, "labels": TY.split(16)},
        {"features": TX, "labels": TY.split(25)},
        (TX, TY),
        {"features": X, "labels": Y},
        {"features": np.asfortranarray(X, ">f8"), "labels": list(Y), "mean": X.mean()},
        {"features": list(X), "labels": TY, "names": np.array(["a", "b"])},
        (np.split(X, 2), Y.astype("u1")),
        {"features": TX.to_sparse(), "labels": TY},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files(feature_store, content, zipped):
    torch.save(content, "d.pt", _use_new_zipfile_serialization=zipped)
    feature_store("import", "s", "--features=d.pt")
    assert_imported(X, Y)


@pytest.mark.parametrize(("kind", "stored_as"), [(torch.half, "f2"), (torch.bfloat16, "f4")])
def test_short_floats_in_pytorch_files(feature_store, kind, stored_as):
    torch.save(TX.to(kind), "x.pt")
    torch.save([f"c{n}" for n in Y], "y.pt")
    feature_store("import", "s", "--features=x.pt", "--labels=y.pt")
    assert_imported(TX.to(kind).float().numpy().astype(stored_as), [f"c{n}" for n in Y])


def test_a_pytorch_file_never_runs_code(feature_store):
    class Maker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"features": TX, "labels": TY, "more": Maker()}, "d.pt")
    assert "never loaded" in feature_store.error("import", "s", "--features=d.pt")
    assert not Path("ran").exists()


def test_numpy_arrays_of_text_are_read_and_those_of_objects_are_not(feature_store):
    torch.save({"features": X, "labels": Y.astype(str)}, "d.pt")
    feature_store("import", "s", "--features=d.pt")
    assert_imported(X, Y.astype(str))
    torch.save({"features": X, "labels": Y.astype(object)}, "d.pt")
    assert "never loaded" in feature_store.error("import", "t", "--features=d.pt")


@pytest.mark.parametrize("vectors", [list(TX), list(X), TX.split(1)])
@pytest.mark.parametrize("key", [int, str, "images/{}.jpg".format])
def test_a_dict_from_id_to_vector_is_matched_to_its_labels(feature_store, vectors, key):
    torch.save({key(900 - n): vector for n, vector in enumerate(vectors)}, "d.pth")
    Path("y.csv").write_text("id,label\n" + "".join(f"{900 - n},{Y[n]}\n" for n in range(50)[::-1]))
    assert "holds the labels?" in feature_store.error("import", "s", "--features=d.pth")
    feature_store("import", "s", "--features=d.pth", "--labels=y.csv")
    assert_imported(X, Y)
    assert open_store("s")["train"].column("ids")[1] == key(899)


def test_a_dict_for_each_class_as_clear_has_them(feature_store):
    for name, rows in (("1/bus", range(30)), ("2/camera", range(30, 49)), ("10/bus", [49])):
        Path(name).parent.mkdir()
        torch.save({str(n): TX[n] for n in rows}, f"{name}.pth")
    feature_store("import", "s", "--features=*/*.pth", "--labels=stem")
    assert_imported(X, ["bus"] * 30 + ["camera"] * 19 + ["bus"])
