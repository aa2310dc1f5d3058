from dataclasses import replace

import numpy as np
import torch

from extract.continual.options import PRESETS
from extract.continual.trainer import augmented


def test_augmentation():
    torch.manual_seed(0)
    image = np.arange(1, 145, dtype=np.float32).reshape(8, 6, 3)
    batch, recipe = torch.tensor(np.array([image] * 200)), replace(PRESETS["face"], shift=1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    crops = (padded[y : y + 8, x : x + 6] for y in range(3) for x in range(3))
    expected = {crop[:, ::way].tobytes() for crop in crops for way in (1, -1)}
    assert {out.tobytes() for out in augmented(batch, recipe).numpy()} == expected
    erased = augmented(batch, replace(recipe, flip=False, shift=0, erase=0.5))
    assert ((erased == batch) | (erased == 0)).all()
    assert 80 < (erased == 0).flatten(1).any(1).sum() < 120
