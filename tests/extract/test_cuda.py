"""Whole jobs on a GPU, against the same job on the CPU."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from stream import open_store
from tests.extract.pictures import WHOLE, assert_same, cosines, picture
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


def test_float32_is_not_tf32(extract, listing):
    """TF32 keeps ten bits, so its features would be off by about one part in a thousand."""
    extract("list.csv", "cpu", *RAW, "--dtype=float32")
    extract("list.csv", "gpu", *RAW, "--dtype=float32", CUDA)
    assert_same("gpu", "cpu", 2e-5)


def test_each_image_keeps_its_pixels_under_a_heavy_model(command):
    """64 JPEGs come again and again, and a copy's features must be nearest to its original's."""
    torch.manual_seed(0)
    torch.save(timm.create_model("vit_base_patch16_224").state_dict(), "vit.pth")
    for n in range(64):
        picture(n, (1024, 768)).save(f"{n}.jpg", quality=95)
    order = np.concatenate([np.arange(64), np.random.default_rng(0).integers(64, size=8128)])
    Path("l.csv").write_text("path,label\n" + "".join(f"{n}.jpg,{n}\n" for n in order))
    heavy = "--backbone=vit_base_patch16_224", "--weights=vit.pth", "--precision=float32"
    command("l.csv", "s", *heavy, *WHOLE, CUDA, "--decode=gpu", "--threads=8", "--dtype=float32")
    features = np.array(open_store("s")["train"].features)
    assert np.array_equal((features @ features[:64].T).argmax(1), order)
    assert cosines(features, features[order]).min() > 0.99999
