"""Reused results, and checkpoints."""

import logging
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from evaluators import Head, TorchHead, replay
from evaluators.core import loop
from stream import from_arrays
from tests.evaluators.heads import examples as e
from tests.streams import labelled

X, Y = labelled(0, 700)
ARRAYS = {"features": X, "labels": Y, "test": labelled(1, 20), "pretrain": labelled(2, 30)}
STORE = from_arrays(**ARRAYS)


def outcome(result):
    return result.online.tolist(), result.test.tolist(), result.a_t[1].tolist(), result.updates


@pytest.mark.parametrize(
    "change",
    [
        {"heads": "er:lr=0.5"},
        {"heads": "er:seed=1"},
        {"heads": "er:cost=2"},
        {"heads": "sgd"},
        {"batch": 9},
        {"delays": 1},
        {"metric": "euclidean"},
        {"scale": "online"},
        {"warm_start": True},
        {"rows": 699},
        {"store": from_arrays(**ARRAYS | {"features": np.r_[X[:-1], X[:1]]})},
        {"store": from_arrays(**ARRAYS | {"labels": np.r_[Y[:-1], (Y[-1] + 1) % 5]})},
        {"store": from_arrays(**ARRAYS | {"test": labelled(3, 20)})},
    ],
    ids=lambda change: str(change)[:24],
)
def test_a_result_is_reused_only_when_all_is_the_same(tmp_path, change):
    usual = {"store": STORE, "heads": "er", "batch": 8, "cache": tmp_path}
    first, again, changed = (replay(**usual | more).results[0] for more in ({}, {}, change))
    assert (first.reused, again.reused, changed.reused) == (False, True, False)
    assert outcome(first) == outcome(again)


def test_new_code_a_damaged_file_and_a_users_head_all_run_afresh(tmp_path, monkeypatch):
    def reused():
        run = replay(STORE, ["ncm", e.Sums], cache=tmp_path, audit=False)
        return [result.reused for result in run.results]

    assert (reused(), reused()) == ([False, False], [True, False])
    (path,) = tmp_path.glob("*.result")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert (reused(), reused()) == ([False, False], [True, False])
    monkeypatch.setattr(np, "__version__", "next")
    assert reused() == [False, False]


def stop_each(heads, monkeypatch, **settings):
    """After row 400."""
    monkeypatch.setattr(loop, "STEP_ROWS", 100)
    advance = loop._Learner.advance

    def stopping(self, stop):
        if stop > 400:
            raise KeyboardInterrupt
        advance(self, stop)

    with monkeypatch.context() as patch:
        patch.setattr(loop._Learner, "advance", stopping)
        for head in heads:
            with pytest.raises(KeyboardInterrupt):
                replay(STORE, head, **settings)


@pytest.fixture
def interrupted(monkeypatch, tmp_path, caplog):
    """Stops each head, then runs to the end. Returns how many resumed."""
    caplog.set_level(logging.INFO)

    def run(heads, second=None, **settings):
        settings |= {"checkpoint": tmp_path, "checkpoint_every": 0}
        stop_each(heads, monkeypatch, **settings)
        results = replay(STORE, second or heads, **settings).results
        rows = re.findall(r"resumes at row (\d+)", caplog.text)
        assert all(int(row) >= 400 for row in rows)
        unbroken = replay(STORE, second or heads, **settings | {"checkpoint": None}).results
        assert list(map(outcome, results)) == list(map(outcome, unbroken))
        assert [(r.top, r.retention) for r in results] == [(r.top, r.retention) for r in unbroken]
        return len(rows)

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch": 6, "delays": 50, "warm_start": True, "scale": "online", "test_every": 111},
        {"sample": 30, "top": 2, "labelled": 0.5, "capacity": 40},
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(interrupted, tmp_path, settings, caplog):
    heads = ["ncm", "slda:refresh=90", "ridge", "ranpac:width=20", "randumb:width=20,refresh=90"]
    heads += ["fecam", "sgd", "er:sampling=mir,cost=1.5", e.SavedSums, e.Mixed, e.Sums]
    assert interrupted(heads, **settings) == len(heads) - 1
    assert "'Sums' has no state_dict" in caplog.text
    assert not list(tmp_path.iterdir())


def test_objects_of_one_name_resume_as_themselves(interrupted):
    first, second = ([e.SavedSums(keep) for keep in keeps] for keeps in ((0.5, 0.9), (0.9, 0.7)))
    assert interrupted(first, second) == 1


def test_torch_heads_and_heads_from_files_resume(interrupted):
    import torch

    heads = [TorchHead(lambda dim: torch.nn.Linear(dim, 5), torch.optim.Adam)]
    assert interrupted([*heads, f"{e.__file__}:SavedSums:keep=0.9"], batch=10) == 2


class Narrowed(e.SavedSums):
    """Its settings show in no state that it learns."""

    def __init__(self, columns=6, weights=(1,) * 2000):
        super().__init__()
        self.scale = np.array(weights[500:506]) * (np.arange(6) < columns)

    def predict(self, x):
        return super().predict(x * self.scale)


def test_a_checkpoint_of_other_settings_is_not_resumed(interrupted):
    def heads(value):
        weights = np.ones(2000)
        weights[501] = value  # numpy prints no middle of so long an array.
        named = (
            Head(e.SavedSums, name="a", keep=value / 9),
            Head(Narrowed, name="b", weights=weights),
        )
        return [f"sgd:lr={value}", *named, Narrowed(value)]

    assert interrupted(heads(1), heads(5)) == 0


def test_a_head_that_cannot_be_identified_never_resumes(interrupted, caplog):
    lock = threading.Lock()

    class Locking(e.SavedSums):
        def learn(self, x, y):
            with lock:
                super().learn(x, y)

    assert interrupted([Locking]) == 0
    assert "cannot be told from another's" in caplog.text


class Weighted(e.SavedSums):
    """It reads a file only as it learns its first row, so a resumed one never opens that."""

    def learn(self, x, y):
        if not len(self.sums):
            x = x * np.loadtxt(Path("weights").with_suffix(".txt"))
        super().learn(x, y)


@pytest.mark.parametrize(("reuse", "edited"), [(True, False), (True, True), (False, True)])
def test_a_head_resumes_only_while_its_files_are_unchanged(
    tmp_path, monkeypatch, caplog, reuse, edited
):
    def run(**more):
        return replay(STORE, Weighted, **settings | more).results[0]

    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO)
    settings = {"checkpoint": "saved", "checkpoint_every": 0, "cache": "kept", "reuse": reuse}
    (weights := Path("weights.txt")).write_text("1")
    stop_each([Weighted], monkeypatch, **settings)
    weights.write_text("-900" if edited else "1")
    assert outcome(run()) == outcome(run(checkpoint=None, cache=False))
    assert ("resumes at row" in caplog.text) != edited
    assert run().reused == reuse
    weights.write_text("900")
    assert not run().reused


def test_a_head_under_debug_leaves_no_checkpoint(tmp_path, monkeypatch, caplog):
    stop_each([e.SavedSums], monkeypatch, checkpoint=tmp_path, checkpoint_every=0, debug=True)
    assert not list(tmp_path.iterdir())
    assert "runs under --debug" in caplog.text
