"""Which identities of a store count as trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from extract.cli import main as extract_main
from stream import import_split
from tests.compatibility.making import RELEASES
from tests.conftest import Command
from tests.extract.people import write_folders


def imported(folder, **identities):
    for split, labels in identities.items():
        features = np.random.default_rng(0).normal(size=(6 * len(labels), 8))
        np.savez("in.npz", features=features, labels=np.tile(labels, 6))
        import_split(folder, "in.npz", split=split)


def extract(*arguments):
    Command(extract_main)(*arguments, "--dim=4", "--epochs=1", "--device=cpu", "--threads=1")


def test_with_no_projector_nothing_was_trained(score):
    imported("raw", pretrain=[1, 2, 3], train=[1, 2, 3], test=[1, 2, 3])
    assert "were trained on" in score.error("retrieval", "raw")
    extract("raw", "plain", "--projector=none")
    for address in ("plain", "plain:pretrain", "plain:train"):
        assert score("retrieval", address).stderr.count("Warning") == 0


def test_a_folder_of_images_is_scored_whole(score):
    write_folders(Path("faces"), range(3))
    Path("own.py").write_text("from torch.nn import Flatten")
    backbone = "--backbone=own.py:Flatten", "--size=16"
    extract("faces", "whole", *backbone, "--projector=none", "--test-share=1")
    assert score.json("retrieval", "whole")["queries"] == 12


def test_a_projector_was_trained_on_pretrain_alone(score):
    imported("raw", pretrain=[1, 2, 3], train=[3, 4, 5], test=[4, 5, 6])
    extract("raw", "fitted")
    extract("fitted", "copy", "--projector=none")
    for store in ("fitted", "copy"):
        assert score.json("retrieval", store)["queries"] == 18
        assert "such as '3'" in score.error("retrieval", f"{store}:train")
        assert "such as '3'" in score.error("centres", f"{store}:test", f"{store}:train")
        for flags in ([], ["--separate-ids"], [f"{store}:test"]):
            message = score.error("retrieval", f"{store}:pretrain", *flags)
            assert f"fitted on 'pretrain' in {store}" in message
    extract("raw", "borrowed", "--projector=fitted/projector.safetensors")
    assert "fitted on another store" in score("retrieval", "borrowed:pretrain").stderr
    Path("seen.txt").write_text("1\n2\n3\n")
    assert "Warning" not in score("retrieval", "borrowed", "--trained=seen.txt").stderr


def test_a_store_that_the_first_release_extracted(score):
    shutil.copytree(RELEASES / "0.1.0/projected", "old")
    assert "fitted on 'pretrain'" in score.error("retrieval", "old:pretrain")
    assert "4 identities of 'test' in old were trained on" in score.error("retrieval", "old:test")


@pytest.mark.parametrize("address", ["npy", "npy:train"])
def test_a_training_split_that_is_scored_is_checked_for_nan(score, address):
    Path("npy").mkdir()
    np.save("npy/train_features.npy", np.array([[1.0], [np.nan], [2.0], [3.0]]))
    np.save("npy/train_labels.npy", [0, 0, 1, 1])
    assert "row 1: column 0 is NaN" in score.error("retrieval", address)
