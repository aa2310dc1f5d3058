import bz2
import gzip
import io
import lzma
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pytest

from tests.stream.importers.test_arrays import X, Y, assert_imported


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows", content)
        archive.writestr("__MACOSX/._rows", "")
    return file.getvalue()


CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "zst": partial(pyarrow.compress, codec="zstd", asbytes=True),
    "lz4": partial(pyarrow.compress, codec="lz4", asbytes=True),
}


@pytest.mark.parametrize("ending", CODECS)
@pytest.mark.parametrize("save", [np.save, np.savetxt])
def test_a_compressed_file_is_read_whole_or_refused(feature_store, ending, save):
    x, y = Path(f"x.{ending}"), Path(f"y.{ending}")
    for path, values in ((x, X), (y, Y)):
        save(file := io.BytesIO(), values)
        path.write_bytes(CODECS[ending](file.getvalue()))
    feature_store("import", "s", "--features", x, "--labels", y)
    assert_imported(X, Y)
    x.write_bytes(x.read_bytes()[:-30])
    assert "cannot be read" in feature_store.error("import", "t", "--features", x, "--labels", y)


@pytest.mark.parametrize("start", [b"1,2\n3,4\n", b"\x93NUMPY"])
def test_a_file_that_expands_past_the_limit(feature_store, monkeypatch, start):
    monkeypatch.setattr("stream.importers.arrays.ALWAYS_UNPACKED", 2**20)
    Path("x.gz").write_bytes(gzip.compress(start + (b" " * 999 + b"\n") * 2000))
    assert "the limit is 200 times" in feature_store.error("import", "s", "--features=x.gz")
