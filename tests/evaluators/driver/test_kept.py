"""Reused results, and checkpoints."""

import numpy as np
import pytest
from evaluators.driver import kept, learner_pass, turns

from evaluators import Head, TorchHead, replay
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
    monkeypatch.setattr(kept, "_code_version", lambda: "next")
    assert reused() == [False, False]


@pytest.fixture
def interrupted(monkeypatch, tmp_path):
    """Runs up to row 400, then to the end. Returns the results and where each learner resumed."""
    monkeypatch.setattr(learner_pass, "STEP_ROWS", 100)
    advance = turns.Turns.advance

    def run(heads, second=None, **settings):
        settings |= {"checkpoint": tmp_path, "checkpoint_every": 0}
        starts = {}

        def stopping(self, position):
            if position > 400:
                raise KeyboardInterrupt
            advance(self, position)

        def watching(self, position):
            starts.setdefault(self, self.position)
            advance(self, position)

        monkeypatch.setattr(turns.Turns, "advance", stopping)
        with pytest.raises(KeyboardInterrupt):
            replay(STORE, heads, **settings)
        monkeypatch.setattr(turns.Turns, "advance", watching)
        return replay(STORE, second or heads, **settings).results, list(starts.values())

    return run


@pytest.mark.parametrize(
    "settings", [{}, {"batch": 6, "delays": 50, "warm_start": True, "scale": "online"}]
)
def test_a_resumed_run_equals_an_unbroken_one(interrupted, tmp_path, settings, caplog):
    heads = ["ncm", "slda:refresh=90", "ridge", "ranpac:width=20", "randumb:width=20,refresh=90"]
    heads += ["fecam", "sgd", "er:sampling=mir,cost=1.5", e.SavedSums, e.Sums]
    expected = replay(STORE, heads, **settings).results
    results, starts = interrupted(heads, **settings)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert min(starts[:-1]) >= 400
    assert starts[-1] == 0
    assert "'Sums' has no state_dict" in caplog.text
    assert not list(tmp_path.iterdir())


def test_objects_of_one_name_resume_as_themselves(interrupted):
    first, second = ([e.SavedSums(keep) for keep in keeps] for keeps in ((0.5, 0.9), (0.9, 0.7)))
    expected = replay(STORE, second).results
    results, starts = interrupted(first, second)
    assert starts == [400, 0]
    assert list(map(outcome, results)) == list(map(outcome, expected))


def test_torch_heads_and_heads_from_files_resume(interrupted):
    import torch

    heads = [TorchHead(lambda dim: torch.nn.Linear(dim, 5), torch.optim.Adam)]
    heads.append(f"{e.__file__}:SavedSums:keep=0.9")
    expected = replay(STORE, heads, batch=10).results
    results, starts = interrupted(heads, batch=10)
    assert starts == [400, 400]
    assert list(map(outcome, results)) == list(map(outcome, expected))


def test_a_checkpoint_of_other_options_is_not_resumed(interrupted):
    first, second = ([f"sgd:lr={v}", Head(e.SavedSums, name="mine", keep=v)] for v in (0.5, 0.6))
    assert interrupted(first, second)[1] == [0, 0]
