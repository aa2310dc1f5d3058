"""Weights are found in checkpoints as training scripts save them."""

import argparse
import os
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from extract.network.checkpoint import load_checkpoint
from stream import InputError


def network(seed, blocks=2):
    torch.manual_seed(seed)
    body = nn.Sequential(*(nn.Linear(3, 3) for _ in range(blocks)))
    return nn.ModuleDict({"stem": nn.BatchNorm1d(3), "body": body})


def state(seed, prefix="", **options):
    return {prefix + key: value for key, value in network(seed, **options).state_dict().items()}


def loaded(tmp_path, content, key="", **options):
    """The seed of the network that was taken."""
    torch.save(content, tmp_path / "w.pth", **options)
    load_checkpoint(found := network(0), "net", tmp_path / "w.pth", key)
    weight = found["body"][1].weight
    return next(seed for seed in range(3) if torch.equal(weight, state(seed)["body.1.weight"]))


HEAD = {"fc.0.weight": torch.ones(2, 3)}
MOCO = {"epoch": 9, "state_dict": state(1, "module.encoder_q.") | state(2, "module.encoder_k.")}
OBJECTS = {"args": argparse.Namespace(out=Path("x")), "best": np.float64(1), "f": Fraction(1, 3)}


@pytest.mark.parametrize(
    "content",
    [
        state(1),
        state(1, "module.") | {"module.fc.weight": torch.ones(2, 3)},
        {"model": state(1, "_orig_mod.module."), "optimizer": {"state": {0: HEAD}}},
        {"state_dict": state(1, "backbone._orig_mod."), "losses": np.ones(3), **OBJECTS},
        {"net": {"trunk": state(1) | HEAD}},
        {"student": state(1), "teacher": state(1)},  # There is nothing to choose.
        {"student": state(1), "other": state(2, blocks=3)},
        {"state_dict": state(2), "state_dict_ema": state(1, "module.")},  # As timm chooses.
    ],
    ids=range(8),
)
def test_the_network_is_found_under_any_key_or_prefix(tmp_path, content):
    assert loaded(tmp_path, content) == 1


def test_other_file_formats(tmp_path):
    old = {"args": argparse.Namespace(a=1), "model": state(1)}
    assert loaded(tmp_path, old, _use_new_zipfile_serialization=False) == 1
    safetensors.torch.save_file(state(2, "model."), file := tmp_path / "w.safetensors")
    load_checkpoint(found := network(0), "net", file, "")
    torch.testing.assert_close(found.state_dict(), network(2).state_dict())


def test_of_two_networks_the_user_chooses(tmp_path):
    with pytest.raises(InputError, match=r"2 networks that fit.*encoder_k.*--weights .*w.pth:"):
        loaded(tmp_path, MOCO)
    assert loaded(tmp_path, MOCO, "encoder_q") == 1
    assert loaded(tmp_path, MOCO, "state_dict.module.encoder_k") == 2
    with pytest.raises(InputError, match="2 networks that fit"):
        loaded(tmp_path, MOCO, "module")
    with pytest.raises(InputError, match=r"under 'encoder'. Choose from: .*encoder_q"):
        loaded(tmp_path, MOCO, "encoder")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (state(1, "module.", blocks=1), "it has no body.1.weight"),
        (state(1, "module.", blocks=3), "body.2.weight has no place"),
        (state(1) | {"body.0.bias": torch.ones(4)}, "body.0.bias has another shape"),
        (HEAD, "it has no stem.weight"),
    ],
)
def test_a_network_that_only_partly_fits_is_refused(tmp_path, content, fault):
    with pytest.raises(InputError, match=f"does not fit 'net': {fault}"):
        loaded(tmp_path, content)


def test_parts_that_are_passed_over_are_named(tmp_path, caplog):
    loaded(tmp_path, state(1) | HEAD)
    assert "no place for these" in caplog.text
    assert "w.pth: fc." in caplog.text


def test_pickled_code_never_runs(tmp_path):
    class Trap:
        def __init__(self, function):
            self.function = function

        def __reduce__(self):
            return self.function, (str(tmp_path / "ran"), np.ones(1))

    for content in (network(1), {"weight": Trap(os.mkdir)}):
        with pytest.raises(InputError, match="pickled objects are never loaded"):
            loaded(tmp_path, content)
    assert loaded(tmp_path, {"model": state(1), "hook": Trap(np.savetxt)}) == 1
    assert not (tmp_path / "ran").exists()
