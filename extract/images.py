"""From an image file's bytes to upright RGB pixels of the backbone's size."""

import io
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 2**27
MAX_SCALED_PIXELS = 2**24
# Decoders that run in this process. Pillow would hand some others to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_TURNS = {  # By EXIF orientation. exif_transpose also rewrites the EXIF, and can fail there.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations that swap height and width.


class Unreadable(Exception):
    """One image cannot be used. The message is the cause."""


@dataclass(frozen=True)
class Preprocessing:
    """Scale to cover `size` / `crop` and keep the centre; or, with no `crop`, stretch to `size`.

    `resize` is the short side to scale to, or the height and width to stretch to, before the centre
    is kept. A transformers image processor gives it in place of `crop`, and timm's "squash" gives
    both. A `crop` above 1 leaves a black border.
    """

    size: tuple[int, int]  # Height and width.
    crop: float | None
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: tuple[int, ...] | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Preprocessing":
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in record.items()
        }
        return cls(**fields)

    def record(self) -> dict[str, Any]:
        """As a plan and a manifest hold it."""
        return {name: value for name, value in asdict(self).items() if value or name != "resize"}

    def described(self) -> str:
        if self.resize:
            sides = "x".join(map(str, self.resize))
            scaling = f"scaled to {sides} as the model's own processor does"
        else:
            scaling = f"scaled and cropped to {self.crop:g}" if self.crop else "stretched"
        mean, std = (", ".join(f"{v:.3g}" for v in values) for values in (self.mean, self.std))
        return f"{scaling} ({self.interpolation}), with mean {mean} and deviation {std}"

    def scaled(self, height: int, width: int) -> tuple[int, int]:
        """An image's size before the crop, rounded as torchvision's Resize rounds it."""
        if self.resize:
            high, wide = self.resize[0], self.resize[-1]
            if len(self.resize) == 2:
                return high, wide
        elif self.crop:
            high, wide = (int(side / self.crop) for side in self.size)
        else:
            return self.size
        if height * wide <= width * high:
            return high, high * width // height
        return wide * height // width, wide

    def corner(self, scaled: tuple[int, int]) -> tuple[int, int]:
        """The crop's top and left."""
        halves = (scaled[0] - self.size[0]) / 2, (scaled[1] - self.size[1]) / 2
        # transformers rounds down. torchvision rounds a crop to even, and a border down.
        top, left = (round(half) if self.crop and half > 0 else int(half) for half in halves)
        return top, left


def opened(content: bytes) -> Image.Image:
    """The image with only its header read."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        raise Unreadable("not an image: unknown format" if content else "empty") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"too large: over {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Decoders raise many kinds.
        raise Unreadable(f"damaged: {error}") from None
    if image.width * image.height > MAX_PIXELS:
        raise Unreadable(f"too large: over {MAX_PIXELS:,} pixels")
    return image


def looks_like_image(content: bytes) -> bool:
    try:
        opened(content)
    except Unreadable:
        return False
    return True


def orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF is common, and the pixels are still good.
        return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Grey or RGB. Pillow's own conversion would clip deeper samples to white."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        return Image.fromarray(np.rint(values * scale).clip(0, 255).astype(np.uint8))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _cropped(image: Image.Image, scaled: tuple[int, int], wanted: Preprocessing) -> Image.Image:
    (top, left), (height, width) = wanted.corner(scaled), wanted.size
    method = Image.Resampling[wanted.interpolation.upper()]
    if scaled[0] * scaled[1] <= MAX_SCALED_PIXELS:
        scaled_image = image.resize((scaled[1], scaled[0]), method)
        return scaled_image.crop((left, top, left + width, top + height))
    # A thin strip would be vast once scaled. This scales only the crop, and rounds a little apart.
    x, y = image.width / scaled[1], image.height / scaled[0]
    box = left * x, top * y, (left + width) * x, (top + height) * y
    return image.resize((width, height), method, box)


def fitted(image: Image.Image, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """An upright RGB image -> (height, width, 3)."""
    return np.array(_cropped(image, preprocessing.scaled(image.height, image.width), preprocessing))


def _damage(error: Exception) -> Unreadable:
    return Unreadable("truncated" if "truncated" in str(error).lower() else f"damaged: {error}")


def decoded(content: bytes, preprocessing: Preprocessing, draft: bool) -> NDArray[np.uint8]:
    """-> (height, width, 3). With `draft`, a large JPEG is decoded at 1/2, 1/4 or 1/8 scale."""
    image = opened(content)
    try:
        if not draft or image.format not in ("JPEG", "MPO"):
            image.load()  # Pillow turns a TIFF as it loads it.
        turn = orientation(image)
        height, width = image.size if turn in _SIDEWAYS else reversed(image.size)
        scaled = preprocessing.scaled(height, width)
        if draft:
            image.draft(None, scaled if turn in _SIDEWAYS else (scaled[1], scaled[0]))
        image = _eight_bit(image)
        image = image.transpose(_TURNS[turn]) if turn in _TURNS else image
        return np.array(_cropped(image, scaled, preprocessing).convert("RGB"))
    except MemoryError:
        raise
    except Exception as error:
        raise _damage(error) from None


def in_rgb(image: Image.Image) -> Image.Image:
    return _eight_bit(image).convert("RGB")


def upright(content: bytes) -> Image.Image:
    """The whole image, in RGB."""
    image = opened(content)
    try:
        image.load()
        turn, image = orientation(image), in_rgb(image)
        return image.transpose(_TURNS[turn]) if turn in _TURNS else image
    except MemoryError:
        raise
    except Exception as error:
        raise _damage(error) from None
