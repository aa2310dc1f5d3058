"""The decoder of --decode gpu against Pillow. Its libraries run on the CPU too."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from extract.images import Preprocessing, decoded
from extract.network import jpeg
from extract.network.jpeg import JpegDecoder
from stream import InputError
from tests.extract.pictures import encoded, picture
from tests.gpu import ON_A_GPU

STEPS = Preprocessing((32, 32), 0.875, "bilinear", (0, 0, 0), (1, 1, 1))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def assert_near(found, contents):
    for pixels, content in zip(found, contents, strict=True):
        assert np.abs(pixels.numpy().astype(int) - decoded(content, STEPS, draft=False)).mean() < 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=ON_A_GPU)])
def test_each_image_keeps_its_place_and_odd_files_are_left_to_pillow(device, monkeypatch):
    monkeypatch.setattr(jpeg, "_PIXELS_AT_ONCE", 3 * 300 * 200)
    images = [picture(n, (300, 200)) for n in range(6)]
    plain = [encoded(image, "JPEG") for image in (*images, images[0].convert("L"))]
    images[0].getexif()[0x0112] = 6
    odd = [
        encoded(images[1]),
        encoded(images[1].convert("CMYK"), "JPEG"),
        plain[0].replace(b"\xff\xc0", b"\xff\xc7", 1),  # A kind of JPEG that the decoder refuses.
        plain[0][:-200],
        encoded(images[0], "JPEG", exif=images[0].getexif()),
        b"",
        b"<html>",
    ]
    found = JpegDecoder(device, STEPS)([c for pair in zip(plain, odd, strict=True) for c in pair])
    assert_near(found[::2], plain)
    assert found[1::2] == [None] * len(odd)


def test_the_first_library_that_works_is_used(monkeypatch):
    monkeypatch.setattr(jpeg, "_LIBRARIES", ("not_installed", "json", "torchvision.io"))
    assert JpegDecoder("cpu", STEPS).library == "torchvision"
    monkeypatch.setattr(jpeg, "_LIBRARIES", ("not_installed",))
    with pytest.raises(InputError, match="Install a CUDA build of torchcodec"):
        JpegDecoder("cpu", STEPS)


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=ON_A_GPU)])
def test_decoding_and_a_heavy_model_do_not_write_on_each_other(device):
    """The model frees blocks of an image's size while their readers still wait in its queue."""
    contents = [encoded(picture(n, (640, 480)), "JPEG", quality=95) for n in range(64)]
    decoder, stop, sums = JpegDecoder(device, STEPS), threading.Event(), []

    def model():
        heavy = torch.ones(8192, 8192, device=device)
        while not stop.is_set() or not sums:
            blocks = [
                torch.ones(3 * 640 * 480, dtype=torch.uint8, device=device) for _ in range(64)
            ]
            heavy @ heavy
            total = torch.stack([block.sum() for block in blocks]).sum()
            del blocks
            sums.append(total.item())

    with ThreadPoolExecutor(9) as pool:
        running = pool.submit(model)
        try:
            batches = list(pool.map(decoder, [contents] * 64))
        finally:
            stop.set()
        running.result()
    assert_near(batches[0], contents)
    assert all(torch.equal(torch.stack(batch), torch.stack(batches[0])) for batch in batches)
    assert set(sums) == {64 * 3 * 640 * 480}
