"""Whole jobs on a GPU, against the same job on the CPU."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from stream import open_store
from tests.extract.pictures import assert_same, cosines
from tests.gpu import ON_A_GPU

pytestmark = ON_A_GPU
CUDA = "--device=cuda"
RAW = "--projector=none", "--shard-rows=8"


def assert_agree(ours, theirs, least):
    for name, wanted in open_store(theirs).splits.items():
        found = open_store(ours)[name]
        assert found.column("ids").tolist() == wanted.column("ids").tolist()
        assert cosines(found.features, wanted.features).min() >= least


@pytest.mark.parametrize("precision", ["auto", "float32", "float16"])
def test_batches_keep_their_rows_when_an_image_is_missing(extract, listing, precision):
    Path(listing[17][0]).unlink()
    extract("list.csv", "cpu", *RAW, "--max-failures=0.1")
    options = CUDA, f"--precision={precision}", "--batch=3", "--threads=4", "--max-failures=0.1"
    assert "Left out 1 of" in extract("list.csv", "gpu", *RAW, *options).stderr
    assert_agree("gpu", "cpu", 0.999)


def test_a_projector_fitted_on_the_gpu_serves_the_cpu(extract, listing):
    assert "held-out accuracy" in extract("list.csv", "gpu", CUDA).stderr
    extract("list.csv", "cpu", "--projector=gpu/projector.safetensors")
    assert_agree("gpu", "cpu", 0.999)


def test_a_process_for_each_gpu(extract, listing, monkeypatch):
    extract("list.csv", "one", *RAW, CUDA)
    monkeypatch.setattr("extract.job.devices_named", lambda name: ["cuda:0", "cuda:0"])
    extract("list.csv", "two", *RAW, CUDA)
    assert_same("two", "one", 5e-3)


def test_jpegs_decoded_on_the_gpu_share_batches_with_other_files(extract, listing):
    for path, _ in listing[::2]:
        Image.fromarray(np.asarray(Image.open(path))).save(path, "JPEG", quality=95, subsampling=0)
    extract("list.csv", "cpu", *RAW)
    extract("list.csv", "gpu", *RAW, CUDA, "--decode=gpu")
    assert_agree("gpu", "cpu", 0.99)
