"""Random flips, shifts and erasing, of a whole batch at once on its device."""

import torch
from torch import Tensor

from extract.continual.recipe import Recipe


def _erased(pixels: Tensor, chance: float) -> Tensor:
    """Blanks a rectangle whose sides are 15% to 60% of the image's."""
    inside = []
    for side in pixels.shape[1:3]:
        length = side * (0.15 + 0.45 * torch.rand(len(pixels), 1))
        offsets = torch.arange(side) + 0.5 - (side - length) * torch.rand(len(pixels), 1)
        inside.append((offsets >= 0) & (offsets < length))
    inside[0] &= torch.rand(len(pixels), 1) < chance
    ys, xs = (mask.to(pixels.device) for mask in inside)
    return pixels.masked_fill((ys[:, :, None] & xs[:, None, :])[..., None], 0)


def augmented(pixels: Tensor, recipe: Recipe) -> Tensor:
    """(n, height, width, 3), standardised -> the same shape. A shift repeats the edge."""
    n, height, width, _ = pixels.shape
    if recipe.flip or recipe.shift:
        moves = torch.randint(-recipe.shift, recipe.shift + 1, (2, n, 1))
        ys = (torch.arange(height) + moves[0]).clamp(0, height - 1)
        xs = (torch.arange(width) + moves[1]).clamp(0, width - 1)
        if recipe.flip:
            xs = torch.where(torch.rand(n, 1) < 0.5, xs.flip(1), xs)
        lines = ((ys + height * torch.arange(n)[:, None]) * width).to(pixels.device)
        places = lines[:, :, None] + xs.to(pixels.device)[:, None, :]
        pixels = pixels.reshape(-1, 3).index_select(0, places.flatten()).view(pixels.shape)
    return _erased(pixels, recipe.erase) if recipe.erase else pixels
