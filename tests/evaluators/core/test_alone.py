"""A user's head gives the same answers alone or in company, and cannot leak unnoticed."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from evaluators import Head, TorchHead, check_head, make_report, replay
from evaluators.heads.catalogue import BUILT_IN
from evaluators.heads.knn import Knn
from evaluators.heads.ncm import Ncm
from stream import InputError, from_arrays
from tests.evaluators.heads import examples as e
from tests.evaluators.report.reading import table
from tests.streams import labelled, stored

X, Y = labelled(0, 700)
STORE = from_arrays(X[:600], Y[:600], test=(X[600:], Y[600:]))
NOISE = from_arrays(X[:600], np.random.default_rng(0).integers(10, size=600))
SEEN = []


def outcome(result):
    assert result.error is None
    return result.online.tolist(), None if result.test is None else result.test.tolist()


class InItsClass:
    rows, labels = [], []

    def learn(self, x, y):
        InItsClass.rows.append(x)
        InItsClass.labels.append(y)

    def predict(self, x):
        return np.concatenate(self.labels)[(x @ np.concatenate(self.rows).T).argmax(axis=1)]


class InAGlobal:
    def learn(self, x, y):
        SEEN.extend(zip(x, y, strict=True))

    def predict(self, x):
        rows, labels = map(np.array, zip(*SEEN, strict=True))
        return labels[(x @ rows.T).argmax(axis=1)]


class OnGlobalGenerators(e.Sums):
    def __init__(self, seed=0):
        super().__init__()
        np.random.seed(seed)  # noqa: NPY002

    def learn(self, x, y):
        super().learn(x * np.random.rand() * random.random(), y)  # noqa: NPY002

    def predict(self, x):
        return (x @ self.sums.T + np.random.rand(len(self.sums))).argmax(axis=1)  # noqa: NPY002


class Adapting(e.Mergeable):
    """It learns from its own guesses, row after row, which is no leak."""

    mergeable = False

    def predict(self, x):
        guesses = []
        for row in x:
            guesses.append(guess := int((self.sums @ row).argmax()))
            self.sums[guess] += row
        return guesses


class Sampling(e.Sums):
    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def scores(self, x):
        return x @ self.sums.T + 5 * self.rng.normal(size=(len(x), len(self.sums)))

    def predict(self, x):
        return self.scores(x).argmax(axis=1)


@pytest.mark.parametrize("head", [InItsClass, InAGlobal, OnGlobalGenerators, Adapting, Sampling])
def test_no_company_test_or_ranking_changes_a_heads_answers(head):
    options = {"batch": 10, "delays": 23, "audit": False}
    alone = outcome(replay(STORE, head, **options).results[0])
    for more in {"test_every": 55}, {"top": 3}, {"seeds": 2}, {"delays": [23, 0]}, {"threads": 1}:
        run = replay(STORE, [Head(OnGlobalGenerators, seed=7), head], **options | more)
        ours = next(r for r in run.results[len(run.results) // 2 :] if r.head == head.__name__)
        assert outcome(ours) == alone, more
    assert SEEN == InItsClass.rows == []


def test_state_outside_the_object_hands_no_trial_the_future():
    run = replay(NOISE, [InItsClass, InAGlobal], delays=[0, 100], batch=50)
    assert max(result.a_T for result in run.results) < 0.15
    assert check_head(InItsClass) is check_head(InAGlobal) is None


def test_test_rows_are_not_learned_from_each_other():
    forwards, backwards = (
        replay(from_arrays(X[:30], Y[:30], test=(X[rows], Y[rows])), Adapting).results[0].test
        for rows in (np.r_[100:700], np.r_[699:99:-1])
    )
    assert forwards.tolist() == backwards[::-1].tolist()


def fills_in_from_later_rows(labels, similarities, ages):
    guesses, rows = labels[:, 0].copy(), np.arange(len(labels))[:, None] - ages
    known = (ages > 0) & (rows >= 0)
    guesses[rows[known]] = labels[known]
    return guesses


class CheatsLate(e.Sums):
    calls = 0

    def predict(self, x):
        self.calls += 1
        return super().predict(x - x.mean(axis=0) * (self.calls > 30))


class PeeksInItsBlock(Ncm):
    def learn_between(self, x, y, queries, visible, scores=None):
        super().learn_between(x, y, queries, visible, scores)
        return y[visible.clip(max=len(y) - 1)]


class PeeksAtLabels:
    window = 1

    def after_each(self, labels):
        return np.append(labels, -1)


class VotesAsTheNextRow(Knn):
    def vote(self, neighbours):
        return np.roll(super().vote(neighbours), -1)


@pytest.mark.parametrize(
    ("head", "batch"),
    [
        *(
            (rule, 1)
            for rule in (fills_in_from_later_rows, e.reads_the_next_row, VotesAsTheNextRow)
        ),
        *((head, 1) for head in (PeeksInItsBlock, PeeksAtLabels)),
        *((head, 8) for head in (e.BatchCentred, e.MixedWithOtherRows, CheatsLate)),
    ],
)
def test_a_head_that_leaks_gets_an_error_and_no_score(head, batch):
    leaking, honest = replay(STORE, [head, e.Sums], batch=batch).results
    assert "It leaks" in leaking.error
    assert (np.isnan(leaking.a_T), leaking.IR, honest.error) == (True, {}, None)


def test_a_head_that_draws_from_no_seed_is_not_called_a_cheat():
    class Unseeded(e.Sums):
        def predict(self, x):
            return np.random.default_rng().integers(len(self.sums), size=len(x))

    assert "from its `seed`" in replay(STORE, Unseeded, batch=20).results[0].error


@pytest.mark.parametrize(
    "spec", ["knn:k=5", "acm:period=50", "blind:window=4", "ncm", "sgd", "er:seed=3"]
)
def test_a_users_head_may_have_all_that_makes_a_built_in_one_quick(spec):
    options = {"top": 2, "capacity": 50, "test_every": 200, "delays": 3}
    (theirs,) = replay(STORE, spec, **options).results
    own = Head(BUILT_IN[theirs.source], **theirs.options, **({"seed": 3} if "seed" in spec else {}))
    (ours,) = replay(STORE, own, **options).results
    assert ours.source != theirs.source
    assert outcome(ours) == outcome(theirs)
    for name in "kind", "top", "retention", "capacity", "updates":
        assert getattr(ours, name) == getattr(theirs, name)


def test_check_head_compares_blocks_with_the_plain_loop():
    class Lagging(Ncm):
        def learn_between(self, x, y, queries, visible, scores=None):
            return super().learn_between(x, y, queries, (visible - 5).clip(1), scores)

    with pytest.raises(InputError, match="learn_between differs"):
        check_head(Lagging)


def test_a_learner_cannot_ask_its_past_for_the_future():
    class Prying(e.Sums):
        def use_past(self, past, capacity):
            self.past = past

        def predict(self, x):
            return self.past([self.slot])[1]

    for slot in -1, 599:
        head = type("Prying", (Prying,), {"slot": slot})
        assert "only those from 0 to 0" in replay(STORE, head).results[0].error


@pytest.mark.parametrize(("threads", "together"), [(1, False), (2, True)])
def test_a_sweep_uses_the_cores(tmp_path, threads, together):
    class Meeting(e.Sums):
        """Each waits a while for the other, and fails if it does not come."""

        def learn(self, x, y):
            if not len(self.sums):
                (tmp_path / str(os.getpid())).touch()
                deadline = time.monotonic() + (60 if together else 0.2)
                while len([*tmp_path.iterdir()]) < 2:
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
            super().learn(x, y)

    results = replay(STORE, Meeting, delays=[0, 1], threads=threads).results
    assert all(not result.error for result in results) == together
    assert str(os.getpid()) not in os.listdir(tmp_path)  # noqa: PTH208


def test_debug_runs_here_and_lets_the_exception_through():
    with pytest.raises(ZeroDivisionError):
        replay(STORE, e.Raises, debug=True)
    state = np.random.get_state()[1].tolist()  # noqa: NPY002
    here, apart = (replay(STORE, OnGlobalGenerators, debug=d).results[0] for d in (True, False))
    assert outcome(here) == outcome(apart)
    assert state == np.random.get_state()[1].tolist()  # noqa: NPY002


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(lambda: os._exit(3), "status 3"), (lambda: signal.raise_signal(9), "out of memory")],
)
def test_a_head_whose_process_dies_fails_alone_and_its_prints_arrive(ending, cause, capsys):
    class Dying(e.Sums):
        def learn(self, x, y):
            print("last words")
            ending()

    dead, alive = replay(STORE, [Dying, e.Sums]).results
    assert (cause in dead.error, alive.error) == (True, None)
    assert capsys.readouterr().out == "last words\n"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_command_leaves_no_process(tmp_path, interruptible, number):
    stored(tmp_path / "s", train=labelled(0, 50_000))
    (tmp_path / "slow.py").write_text(
        "import os, time\nclass Slow:\n    def predict(self, x): return [0] * len(x)\n"
        "    def learn(self, x, y): print(os.getpid(), flush=True); time.sleep(0.01)\n"
    )
    command = [Path(sys.executable).with_name("replay-stream"), "s", "--head=slow.py:Slow"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=-1, stderr=-1, text=True) as process:
        status = Path(f"/proc/{int(process.stdout.readline())}/stat")
        process.send_signal(number)
        _, said = process.communicate(timeout=60)  # It ends when no process holds the pipes.
    assert process.returncode == (-9 if number == 9 else 128 + number)
    assert "Traceback" not in said
    assert not status.exists() or status.read_text().split()[2] in "ZXR"


@pytest.mark.slow
def test_where_no_fork_is_safe_a_new_interpreter_gives_the_same(tmp_path, monkeypatch):
    lock = threading.Lock()

    class Locking(e.Sums):  # It cannot be pickled, and is forked regardless.
        def learn(self, x, y):
            with lock:
                super().learn(x, y)

    heads = [f"{e.__file__}:Mixed", OnGlobalGenerators, Head(e.nth, n=1), Locking]
    options = {"order": "shuffle", "test_every": 200, "audit": False}
    stores = STORE, stored(tmp_path / "s", train=(X, Y), test=(X[:9], Y[:9]))
    forked = [replay(store, heads, **options).results for store in stores]
    monkeypatch.setattr("stream.runtime.processes.fork_is_safe", lambda: False)
    for store, expected, count in zip(stores, forked, (1, 4), strict=True):
        results = replay(store, heads[:count], **options).results
        assert [*map(outcome, results)] == [*map(outcome, expected[:count])]


@pytest.mark.slow
def test_torch_may_have_used_its_threads_already_or_be_imported_by_the_head_alone(tmp_path):
    import torch

    (torch.ones(900, 900, requires_grad=True) @ torch.ones(900, 900)).exp().sum().backward()
    wide = TorchHead(lambda dim: torch.nn.Linear(dim, 50_000))
    assert not replay(STORE, wide, batch=200, threads=2).results[0].error
    stored(tmp_path / "s", train=(X, Y))
    (tmp_path / "net.py").write_text(
        "import torch\nfrom evaluators import TorchHead\nhead = TorchHead(torch.nn.Linear(6, 9))\n"
    )
    code = (
        "from evaluators import replay\n"
        "a, b = replay('s', ['net.py:head'] * 2, batch=50).results\n"
        "print(a.a_T == b.a_T, 'torch' in a.imports)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "True True\n", done.stderr


OWN = """import numpy as np
import helper
class Head:
    sums = 0
    def learn(self, x, y): self.sums = self.sums * helper.KEEP * {} + np.eye(5)[y].T @ x
    def predict(self, x): return (x @ self.sums.T).argmax(axis=1)
"""


@pytest.mark.usefixtures("plots", "replay_stream")
@pytest.mark.parametrize(
    ("edited", "helper", "lines"), [(1, "1", 1), (0.5, "1", 2), (1, "0.5", 2)], ids=str
)
def test_a_report_merges_orders_only_of_the_same_code(edited, helper, lines):
    for seed, (own, other) in enumerate([(1, "1"), (edited, helper)]):
        Path("own.py").write_text(OWN.format(own))
        Path("helper.py").write_text(f"KEEP = {other}")
        options = {"order": f"shuffle:seed={seed}", "audit": False, "report": False}
        (result,) = replay(STORE, "own.py:Head", out=f"run{seed}", **options).results
        assert result.imports["numpy"] == np.__version__
    make_report(["run0", "run1"], "both")
    assert len(table("both", "leaderboard")) == lines


def test_an_edit_during_a_run_changes_no_trial_or_fails_it(tmp_path):
    stopping = "\n    def __del__(self): open({!r}, 'w').write('KEEP = 0')\n"
    for file, error in ("own.py", False), ("helper.py", True):
        (tmp_path / "helper.py").write_text("KEEP = 1")
        (tmp_path / "own.py").write_text(OWN.format(1) + stopping.format(str(tmp_path / file)))
        (result,) = replay(STORE, f"{tmp_path}/own.py:Head").results
        assert "has changed" in result.error if error else result.a_T > 0.5


def test_objects_are_the_same_head_only_if_their_code_and_values_are():
    def head(keep=1.0, factor=1, other=False):
        class Own(e.Sums):
            def predict(self, x):
                return super().predict(x * factor)

        if other:
            Own.predict = lambda self, x: e.Sums.predict(self, x * factor)
        return Own(keep)

    def holding_a_lock():
        (own := head()).__class__.lock = threading.Lock()
        return own

    heads = [head(), head(), head(keep=0.5), head(factor=2), head(other=True), holding_a_lock()]
    sources = [result.source for result in replay(STORE, heads, rows=9).results]
    assert (sources[0], sources[-1]) == (sources[1], None)
    assert len(set(sources)) == len(heads) - 1
