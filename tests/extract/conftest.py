import pytest
import safetensors.torch
import timm
import torch

from extract.cli import main
from tests.conftest import Command, WithUsual
from tests.extract.pictures import SMALL, write_pictures


@pytest.fixture(scope="session")
def small_weights(tmp_path_factory):
    """Random weights for a tiny ResNet: enough to tell images apart."""
    torch.manual_seed(0)
    network = timm.create_model(SMALL, zero_init_last=False)
    network(torch.randn(64, 3, 32, 32))  # Gives batch norm statistics that are worth folding.
    path = tmp_path_factory.mktemp("weights") / "small.safetensors"
    safetensors.torch.save_file(network.state_dict(), path)
    return path


@pytest.fixture(scope="session")
def small_options(small_weights):
    return [f"--backbone={SMALL}", f"--weights={small_weights}", "--size=32"]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(main)


@pytest.fixture
def extract(command, small_options):
    """The command with the tiny backbone, on the CPU in float32, and with a short fit."""
    usual = "--device=cpu", "--precision=float32", "--epochs=5", "--dim=16"
    return WithUsual(command.main, *small_options, *usual)


@pytest.fixture
def listing(tmp_path):
    """list.csv, with 60 images of three classes."""
    rows = write_pictures(tmp_path, 60)
    (tmp_path / "list.csv").write_text("path,label\n" + "".join(f"{p},{c}\n" for p, c in rows))
    return rows
