from dataclasses import replace

import pytest

from extract.continual.options import PRESETS, recipe_for
from stream import InputError


def test_overrides():
    assert recipe_for("face", {"lr": 0.5, "size": 64, "dim": None}) == replace(
        PRESETS["face"], lr=0.5, later_lr=0.05, size=(64, 64)
    )
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        recipe_for("face", {"epoch": 3})
