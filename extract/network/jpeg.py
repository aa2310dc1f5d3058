"""Decoding and scaling a JPEG with torchvision, which does both on a GPU where it is given one."""

import torch
import torchvision
from torch import Tensor

from extract.images import MAX_SCALED_PIXELS, Preprocessing, opened, orientation

_END_MARK = b"\xff\xd9"


def decoded_on(device: str, content: bytes, preprocessing: Preprocessing) -> Tensor | None:
    """-> (height, width, 3) uint8. None for all but plain, upright, whole JPEGs."""
    image = opened(content)
    scaled = preprocessing.scaled(image.height, image.width)
    plain = image.format == "JPEG" and image.mode in ("L", "RGB") and orientation(image) == 1
    if not plain or not content.endswith(_END_MARK) or scaled[0] * scaled[1] > MAX_SCALED_PIXELS:
        return None
    encoded = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    try:
        pixels = torchvision.io.decode_jpeg(encoded, torchvision.io.ImageReadMode.RGB, device)
        resized: Tensor = torch.nn.functional.interpolate(
            pixels[None].float(), scaled, mode=preprocessing.interpolation, antialias=True
        )
    except RuntimeError:  # Pillow reads more kinds of JPEG, and names the fault in the others.
        return None
    (top, left), (height, width) = preprocessing.corner(scaled), preprocessing.size
    kept = resized[0, :, top : top + height, left : left + width]
    return kept.round().clamp(0, 255).to(torch.uint8).permute(1, 2, 0)
