"""Tiny synthetic files of each format. `python -m tests.compatibility.making NAME` saves them.

Each folder in releases/ is what a release wrote, and is never changed. In 6ece7f3, `long` was
searched with the short epochs of that release's own tests, so that its lists were used.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from evaluators.cli import main as replay_main
from evaluators.identity.cli import main as score_main
from extract.cli import main as extract_main
from extract.continual.cli import main as train_main
from stream import import_split
from stream.cli import main as store_main
from tests.conftest import Command

RELEASES = Path(__file__).with_name("releases")
ROWS = {"pretrain": 30, "train": 120, "test": 20}
REPLAY = "--head=knn:k=3", "--head=acm", "--head=blind", "--delay=0", "--delay=5", "--ir=10"
TASKS = (
    *("--head=knn", "--head=ncm", "--head=ridge:penalty=1|100", "--order=classes:tasks=2"),
    *("--orders=2", "--test-every=task", "--capacity=20", "--top=2", "--no-cache"),
)
LONG = "--head=knn:k=16", "--search=approx", "--recall=0.9", "--no-audit"
TRAINING = (
    *("people", "experiment", "--eval=unseen=unseen", "--method=lwf", "--steps=2", "--seeds=1"),
    *("--epochs=2", "--dim=4", "--batch=8", "--device=cpu"),
)


def _stream(rng):
    given, centres = {}, rng.normal(size=(4, 8))
    for split, rows in ROWS.items():
        codes = rng.integers(4, size=rows)
        columns = {
            "features": (centres[codes] + rng.normal(size=(rows, 8))).astype(np.float16),
            "labels": np.array(["007", "Zürich", "a b", "東京"])[codes],
            "ids": np.char.add(split, np.arange(rows).astype(str)),
            "times": 1.6e9 + np.sort(rng.random(rows)) * 1e6,
            "groups": np.arange(rows) // 3,
            "norms": 1 + rng.random(rows, np.float32),
        }
        given |= {f"{split}/{name}": values for name, values in columns.items()}
        for half in (slice(rows // 2), slice(rows // 2, None)):  # Two shards.
            np.savez("in.npz", **{name: values[half] for name, values in columns.items()})
            named = {name: f"in.npz:{name}" for name in columns}
            import_split("store", split=split, mode="append" if half.start else "create", **named)
    np.savez_compressed("given.npz", **given)


def _identities(rng):
    centres = rng.normal(size=(12, 6))
    for store, split, labels in (
        ("people", "train", np.arange(32) % 8),
        ("unseen", "query", 8 + np.arange(8) % 4),
        ("unseen", "gallery", 8 + np.arange(12) % 4),
    ):
        features = centres[labels] + rng.normal(size=(len(labels), 6))
        np.savez("in.npz", features=features, labels=labels)
        import_split(store, "in.npz", split=split)


def _long(rng):
    features = np.tanh(rng.normal(size=(1500, 12)) @ rng.normal(size=(12, 24))).astype(np.float16)
    np.savez("in.npz", features=features, labels=rng.integers(20, size=1500))
    import_split("long", "in.npz")


def make(folder):
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        rng = np.random.default_rng(0)
        _stream(rng)
        _identities(rng)
        _long(rng)
        Command(replay_main)("store", *REPLAY, "--out=run", "--no-report")
        Command(replay_main)("store", *REPLAY, "--search=approx", "--out=approx", "--no-report")
        Command(replay_main)("store", *TASKS, "--out=tasks", "--no-report")
        Command(replay_main)("long", *LONG, "--out=long-run", "--no-report")
        Command(extract_main)("store", "projected", "--dim=4", "--epochs=2", "--device=cpu")
        Command(train_main)(*TRAINING)
        for pattern in ("in.npz", "*/graphs/digests.json", "*/graphs/*.result"):
            for path in Path().glob(pattern):  # No other disk or version would use them.
                path.unlink()
        Path("info.json").write_text(Command(store_main)("info", "store", "--json").stdout)
        Path("scores.json").write_text(Command(score_main)("steps", "experiment", "--json").stdout)
        shutil.rmtree("experiment/report")
        shutil.copytree(work, folder)


if __name__ == "__main__":
    make(RELEASES / sys.argv[1])
