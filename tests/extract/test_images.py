import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import transforms

from extract.images import Preprocessing, Unreadable, decoded
from tests.extract.pictures import encoded, picture, usual_steps


def preprocessing(size=(32, 32), crop=0.875, interpolation="bilinear"):
    return Preprocessing(size, crop, interpolation, (0, 0, 0), (1, 1, 1))


def pixels(content, draft=False, **options):
    return decoded(content, preprocessing(**options), draft).astype(int)


def plain(image, steps=None):
    return np.asarray(transforms.Compose(steps or usual_steps(32))(image.convert("RGB")), int)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_pixels_are_torchvisions(interpolation):
    rng = np.random.default_rng(0)
    mode = transforms.InterpolationMode(interpolation)
    for _ in range(60):
        image = Image.fromarray(rng.integers(0, 256, (*rng.integers(1, 200, 2), 3), np.uint8))
        side = int(rng.integers(8, 70))
        ours = pixels(encoded(image), size=(side, side), interpolation=interpolation)
        assert np.array_equal(ours, plain(image, usual_steps(side, interpolation=mode)))


def test_sizes_need_not_be_square_and_the_crop_can_be_left_out():
    image = picture(0, (90, 60))
    stretched = pixels(encoded(image), size=(32, 16), crop=None)
    assert np.array_equal(stretched, plain(image, [transforms.Resize((32, 16))]))
    covered = plain(image, [transforms.Resize((40, 60)), transforms.CenterCrop((20, 10))])
    assert np.abs(pixels(encoded(image), size=(20, 10), crop=0.5) - covered).max() <= 1


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "JPEG"),
        ("1", "PNG"),
        ("P", "GIF"),
        ("P", "PNG"),
        ("LA", "PNG"),
        ("RGBA", "PNG"),
        ("RGBA", "WEBP"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("RGB", "BMP"),
        ("RGB", "PPM"),
    ],
)
def test_every_colour_mode_becomes_the_same_rgb(mode, kind):
    image = picture(1).convert(mode)
    ours = pixels(encoded(image, kind, quality=98, subsampling=0, lossless=True))
    assert np.abs(ours - plain(image)).mean() < 1.5


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(kind):
    grey = picture(2).convert("L")
    deep = Image.fromarray(np.asarray(grey, np.uint16) * 257)
    assert np.abs(pixels(encoded(deep, kind)) - plain(grey)).max() <= 1


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "draft"), [("JPEG", False), ("JPEG", True), ("PNG", False), ("TIFF", True)]
)
def test_exif_rotation_is_undone(turn, kind, draft):
    image = picture(3, (400, 240))
    image.getexif()[0x0112] = turn
    content = encoded(
        image, kind, exif=image.getexif(), **({"quality": 98} if kind == "JPEG" else {})
    )
    assert np.abs(pixels(content, draft) - plain(ImageOps.exif_transpose(image))).mean() < 2


def test_draft_decoding_is_near_and_is_not_the_default():
    content = encoded(picture(4, (640, 480)), "JPEG")
    assert 0 < np.abs(pixels(content, draft=True) - pixels(content)).mean() < 2


def test_a_thin_strip_is_never_scaled_up_whole(monkeypatch):
    assert (pixels(encoded(Image.new("L", (1, 3_000_000), 7)), size=(224, 224)) == 7).all()
    monkeypatch.setattr("extract.images.MAX_SCALED_PIXELS", 0)
    for image in (picture(0, (9, 70)), picture(0, (170, 50))):
        assert np.abs(pixels(encoded(image)) - plain(image)).max() <= 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(picture(5, (300, 300)), "JPEG")[:-900], "truncated"),
        (encoded(picture(5, (300, 300)))[:-900], "truncated"),
        (b"P5 12000 12000 255 ", "too large"),
        (b"P5 90000 90000 255 ", "too large"),
    ],
    ids=range(7),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_unusable_image_has_a_cause(content, cause):
    with pytest.raises(Unreadable, match=f"^{cause}"):
        pixels(content)


@pytest.mark.filterwarnings("ignore:::PIL")
def test_damaged_bytes_give_pixels_or_a_cause():
    rng, outcomes = np.random.default_rng(0), set()
    for kind in ("JPEG", "PNG", "GIF", "WEBP", "BMP"):
        whole = encoded(picture(6), kind)
        for _ in range(40):
            content = np.frombuffer(whole, np.uint8).copy()
            content[rng.integers(30, len(whole), 3)] = rng.integers(0, 256, 3)
            try:
                outcomes.add(pixels(content.tobytes()).shape)
            except Unreadable:
                outcomes.add(None)
    assert outcomes == {(32, 32, 3), None}
