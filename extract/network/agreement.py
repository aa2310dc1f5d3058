"""Whether two ways of computing the same features agree, and the check of a GPU against the CPU."""

import torch
from torch import Tensor

from stream.errors import InputError

# The least agreement with float32 on the CPU that rounding explains, by --precision. "auto" is a
# narrow type that was chosen because it agreed on a sample.
LEAST_AGREEMENT = {"float32": 0.9999, "auto": 0.99, "float16": 0.95, "bfloat16": 0.95}
_MOST_LEVELS = 12  # Mean difference, of 255, between two decoders' pixels for one JPEG.


class Mismatch(InputError):
    """A device's result is not the CPU's."""


def agreement(found: Tensor, wanted: Tensor) -> float:
    """(n, dim) twice -> the worst row's cosine if its length is kept, and otherwise less."""
    errors = (found - wanted).square().sum(1) / wanted.square().sum(1).clamp_min(1e-30)
    return 1 - float(errors.max()) / 2


def check_features(found: Tensor, wanted: Tensor, precision: str, what: str) -> None:
    """Raise unless a device's rows, made in `precision`, are the CPU's float32 rows `wanted`."""
    reached, least = agreement(found.float().cpu(), wanted), LEAST_AGREEMENT[precision]
    if wanted.isfinite().all() and not reached >= least:  # A NaN of the device's fails too.
        raise Mismatch(
            f"The GPU's features of {what} are not the CPU's: they agree to {reached:.4f}, and "
            f"--precision {precision} should reach {least}."
        )


def check_pixels(found: Tensor, wanted: Tensor, what: str) -> None:
    """Raise unless a device's decoder gave about the pixels that Pillow gives. Both are uint8."""
    levels = float(torch.sub(found.float(), wanted).abs().mean())
    if levels > _MOST_LEVELS:
        raise Mismatch(
            f"The GPU's pixels of {what} are not the CPU's: they differ by {levels:.0f} levels of "
            f"255 on average, and should by under {_MOST_LEVELS}."
        )
