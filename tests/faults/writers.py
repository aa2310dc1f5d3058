"""Each command that writes, on tiny synthetic data. All that it writes goes under `w`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evaluators import load_run, replay
from evaluators.cli import main as replay_stream
from evaluators.identity.cli import main as score_identities
from evaluators.report.cli import main as replay_report
from stream import InputError, open_store, synthesise
from stream.cli import main as feature_store
from stream.store.folder import verify_store
from tests.conftest import Command
from tests.evaluators.identity.plain import people
from tests.streams import labelled, stored

W = Path("w")


@dataclass(frozen=True)
class Writer:
    main: object
    line: str
    read: Callable[[], dict]  # What a reader gets. It may raise InputError.
    once: bool = False  # After a success, the same line is another request.
    gaps: tuple[str, ...] = ()  # Faults after which neither the old nor the new may be readable.
    grows: bool = False  # Its result comes in pieces, each of them whole.
    points: int = 10  # At most this many are tried for each fault.

    def run(self):
        return Command(self.main).run(*self.line.split())

    def found(self):
        try:
            return self.read()
        except InputError:
            return {}


def rows_of(folder="w/s"):
    return {
        name: (
            np.array(split.features).tobytes(),
            [split.column(c).tolist() for c in split.columns],
        )
        for name, split in verify_store(Path(folder)).splits.items()
    }


def importing(option):
    x, y = labelled(0, 30)
    np.savez("new.npz", features=x, labels=y)
    if option:
        stored(Path("old").absolute(), 10, train=labelled(1, 20), test=labelled(2, 5))
        Path("old").rename("w/s")
    line = f"import w/s --features=new.npz --shard-rows=15 {option}"
    return Writer(feature_store, line, rows_of, once=option != "--replace")


def synthesising():
    synthesise("w/s", 20, seed=1, dim=4, classes=3)
    return Writer(
        feature_store, "synth w/s --rows=30 --dim=4 --classes=3 --replace", rows_of, points=5
    )


def exporting(option):
    for seed, name in enumerate(("s", "old")):
        stored(Path(name).absolute(), train=labelled(seed, 20), test=labelled(seed, 5))
    if option:
        Command(feature_store)("export", "old", "w/s")
    line = f"export s w/s {option}"
    return Writer(feature_store, line, rows_of, once=not option, gaps=("kill", "signal"))


def _store(folder):
    stored(Path("made").absolute(), train=labelled(0, 250), test=labelled(1, 20))
    return Path("made").rename(folder)


def clearing():
    def read():
        run = replay("w/s", ["knn:k=3", "ncm"], audit=False)
        return {result.head: result.online.tolist() for result in run.results}

    _store("w/s")
    read()
    return Writer(feature_store, "clear-cache w/s", read, points=4)


def replaying():
    def read():
        return {
            r.head: (r.a_T, [r.online.tolist(), r.test.tolist()]) for r in load_run("w/run").results
        } | {"curves": Path("w/run/a_t.csv").read_text()}

    replay(_store("w/s"), ["blind"] * 3, out="w/run", report=False, audit=False)
    line = "w/s --head=knn:k=3 --head=ncm --out=w/run --no-report --no-audit --threads=1"
    saving = "--checkpoint=w/checkpoints --checkpoint-every=0"
    return Writer(replay_stream, f"{line} {saving}", read, gaps=("kill",))


def _report():
    """The page vouches for the files beside it."""
    if not Path("w/report/report.html").exists():
        return {}
    return {path: path.read_bytes() for path in Path("w/report").rglob("[!.]*.*")}


def reporting():
    store = open_store(_store("s"))
    for head in "blind", "ncm":
        replay(store, head, out=head, report=False, audit=False)
    Command(replay_report)("blind", "--out=w/report")
    return Writer(replay_report, "blind ncm --out=w/report", _report, gaps=("kill",), points=4)


def scoring():
    for seed, name in enumerate(("old", "new")):
        np.savez(f"{name}.npz", **people(seed))
    Command(score_identities)("retrieval", "old.npz", "--out=w/report")
    line = "retrieval new.npz --out=w/report"
    return Writer(score_identities, line, _report, gaps=("kill",), points=6)


def extracting():
    from extract.cli import main

    x, y = labelled(0, 40)
    stored(Path("raw").absolute(), 20, pretrain=(x[:20], y[:20]), train=(x, y))
    line = "raw w/s --dim=4 --epochs=1 --device=cpu --threads=1"
    return Writer(main, line, rows_of, points=6)


def training():
    from extract.continual.cli import main

    def read():
        weights = {path: path.read_bytes() for path in Path("w/x").rglob("*.safetensors")}
        weights |= {path: path.read_bytes() for path in Path("w/x").glob("experiment.json")}
        return weights | {path: rows_of(path) for path in Path("w/x").glob("*/*/*/unseen")}

    x, y = labelled(0, 64)[0], np.arange(64) % 8
    stored(Path("seen").absolute(), train=(x, y))
    stored(Path("unseen").absolute(), test=(x[:16] + 1, y[:16] + 8))
    line = "seen w/x --eval=unseen=unseen --method=finetune --method=lfl --steps=2 --seeds=1"
    quick = "--dim=4 --epochs=2 --batch=32 --device=cpu --threads=1"
    return Writer(main, f"{line} {quick}", read, grows=True, points=5)


WRITERS = {
    "import": lambda: importing(""),
    "import-replace": lambda: importing("--replace"),
    "import-append": lambda: importing("--append"),
    "synth": synthesising,
    "export": lambda: exporting(""),
    "export-replace": lambda: exporting("--replace"),
    "clear-cache": clearing,
    "replay-stream": replaying,
    "replay-report": reporting,
    "score-identities": scoring,
    "extract-features": extracting,
    "train-continual": training,
}
