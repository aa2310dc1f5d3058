"""The check of a GPU against the CPU, with the CPU standing in for a card that can go wrong."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from extract import worker
from extract.network.devices import CpuRunner, full_float32
from extract.network.jpeg import JpegDecoder
from extract.tally import decoding_advice
from tests.extract.pictures import WHOLE, assert_same, picture

NETWORK = "from torch import nn\nnet = lambda: nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten())"
OPTIONS = "--backbone=own.py:net", "--size=16", "--device=cpu", "--precision=float32", "--threads=1"
JOB = *OPTIONS, "--shard-rows=12", "--epochs=2", "--dim=4"


@pytest.fixture
def card(command, listing, monkeypatch):
    """After `good_batches`, it passes each batch's features through `fault`."""
    card, run = SimpleNamespace(name="A", good_batches=10**9, fault=None), CpuRunner.run

    def faulty(self, forward, images):
        card.good_batches -= 1
        features = run(self, forward, images)
        return features if card.good_batches >= 0 else card.fault(features)

    Path("own.py").write_text(NETWORK)
    monkeypatch.setattr(worker, "card_name", lambda device: card.name)
    monkeypatch.setattr(CpuRunner, "run", faulty)
    return card


@pytest.mark.parametrize(
    "fault",
    [lambda x: x.roll(1, 0), lambda x: x * 1.05, lambda x: x * torch.nan],
    ids=["another row's", "scaled", "NaN"],
)
@pytest.mark.slow
def test_a_card_that_goes_wrong_loses_its_shards_and_no_others(command, card, fault):
    job = "list.csv", "s", *JOB, *WHOLE
    assert "checking" in command("list.csv", "clean", *JOB, *WHOLE).stderr
    command(*job, "--part=1/5")
    card.name = "B"
    command(*job, "--part=2/5")
    card.good_batches, card.fault = 0, fault
    message = command.error(*job, "--batch=12")
    assert "are not the CPU's" in message
    assert "The 1 shards that this card had written are discarded (B)" in message
    assert "4 shards are missing (train-00001," in command.error(*job, "--finish")
    card.name, card.good_batches = None, 10**9
    assert "checking" not in command(*job).stderr
    assert_same("s", "clean", 1e-3)
    assert len(list(Path("s/shards").iterdir())) == 5


def test_a_late_fault_also_discards_the_projector_that_the_card_fed(command, card):
    command("list.csv", "s", *JOB, "--prepare")
    card.good_batches, card.fault = 9, lambda x: x.roll(1, 0)
    assert "are discarded" in command.error("list.csv", "s", *JOB)
    assert not list(Path("s").rglob("projector.safetensors"))
    card.good_batches = 10**9
    assert "already done" not in command("list.csv", "s", *JOB).stderr


def test_large_shards_are_checked_all_through(command, card, listing, monkeypatch):
    checked = []
    monkeypatch.setattr(worker, "_ROWS_PER_CHECK", 10)
    monkeypatch.setattr(worker, "check_features", lambda *given: checked.append(given[-1]))
    command("list.csv", "s", *OPTIONS, *WHOLE)
    places = [[path for path, _ in listing].index(what.strip("'")) for what in checked]
    assert sorted(place // 10 for place in places) == list(range(6))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_decoder_that_gives_an_image_anothers_pixels(command, card, listing, monkeypatch):
    for n, (path, _) in enumerate(listing):
        picture(n).save(path, "JPEG")
    Path(listing[5][0]).unlink()
    options = *JOB, *WHOLE, "--decode=gpu"
    assert "Left out 1 of" in command("list.csv", "good", *options).stderr
    decode = JpegDecoder.__call__
    monkeypatch.setattr(
        JpegDecoder, "__call__", lambda self, files: decode(self, [*files[1:], *files[:1]])
    )
    assert "The GPU's pixels of" in command.error("list.csv", "s", *options)
    assert not list(Path("s").rglob("*.h5"))


def test_tf32_is_off_only_while_it_is_held():
    assert torch.backends.cudnn.allow_tf32
    with full_float32():
        assert not torch.backends.cudnn.allow_tf32
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("decoding", "decoder", "on_gpu", "advice"),
    [
        (97, "exact", True, "--decode draft or --decode gpu"),
        (97, "gpu", True, "smaller images"),
        (80, "exact", True, ""),  # Three of 16 threads are waiting for the card.
        (80, "exact", False, "would --decode draft,"),
        (20, "exact", False, ""),
    ],
)
def test_advice_comes_only_when_decoding_is_the_limit(decoding, decoder, on_gpu, advice):
    seconds = {"decoding": decoding, "model": 100 - decoding}
    found = decoding_advice(seconds, 16, decoder, on_gpu=on_gpu)
    assert advice in found
    assert bool(found) == bool(advice)


def test_a_job_gives_that_advice_once(command, monkeypatch):
    picture(0).save("a.png")
    Path("own.py").write_text(NETWORK)
    Path("l.csv").write_text("path,label\n" + "a.png,1\n" * 600)
    monkeypatch.setattr(worker, "decoding_advice", lambda seconds, *_, **__: str(sorted(seconds)))
    log = command("l.csv", "s", *OPTIONS, *WHOLE, "--batch=32").stderr
    assert log.count("['decoding', 'model', 'reading'") == 1
