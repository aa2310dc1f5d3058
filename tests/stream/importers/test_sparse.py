from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from tests.stream.importers.test_arrays import X, Y, assert_imported

THIN = np.where(X > 0, X, 0)
MATRIX = scipy.sparse.csc_matrix(THIN)


def save_new_mat(path):
    with h5py.File(path, "w") as file:
        group = file.create_group("x")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(50))
        group["data"], group["ir"] = MATRIX.data, MATRIX.indices.astype("u8")
        group["jc"] = MATRIX.indptr.astype("u8")


SAVERS = {
    "csr.npz": lambda path: scipy.sparse.save_npz(path, MATRIX.tocsr()),
    "coo.npz": lambda path: scipy.sparse.save_npz(path, MATRIX.tocoo()),
    "sparse.mtx": lambda path: scipy.io.mmwrite(path, MATRIX),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, THIN),
    "old.mat": lambda path: scipy.io.savemat(path, {"x": MATRIX.astype(float)}),
    "new.mat": save_new_mat,
}


@pytest.mark.parametrize("name", SAVERS)
def test_sparse_matrices(feature_store, monkeypatch, name):
    monkeypatch.setattr("stream.importers.arrays.CHUNK_VALUES", 40)
    SAVERS[name](name)
    np.save("y.npy", Y)
    feature_store("import", "s", "--features", name, "--labels=y.npy")
    assert_imported(THIN, Y)


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm(feature_store, zero_based):
    dump_svmlight_file(THIN, Y, "rows", zero_based=zero_based, comment="Synthetic", query_id=Y)
    feature_store("import", "s", "--features=rows")
    assert_imported(THIN, Y)


def test_sparse_matrices_that_are_too_large_or_damaged(feature_store):
    Path("wide.libsvm").write_text("1 1:1 2000000000:1\n")
    Path("pair.libsvm").write_text("1 1:1 2\n")
    scipy.sparse.save_npz("tall.npz", scipy.sparse.coo_matrix((10**9, 100)))
    np.savez("out.npz", format="csr", shape=[1, 2], data=[1.0], indices=[10**8], indptr=[0, 1])
    np.save("y.npy", [1])
    for name, message in {
        "wide.libsvm": "the limit is 200 times",
        "tall.npz": "the limit is 200 times",
        "pair.libsvm": "cannot be read",
        "out.npz": "cannot be read",
    }.items():
        assert message in feature_store.error("import", "s", "--features", name, "--labels=y.npy")
