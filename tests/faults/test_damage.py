"""Our own files, fuzzed and from a newer version: a clear message or the right answer."""

import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from evaluators.out_folder import write_files
from evaluators.report.cli import main as report_main
from evaluators.report.figures import Drawn
from stream import InputError, open_store
from stream.neighbours.cache import Block, GraphCache
from stream.runtime.formats import DAMAGE, NewerFormat, read_arrays, write_arrays
from tests.conftest import Command
from tests.faults.disk import state_of
from tests.faults.writers import WRITERS, W, rows_of
from tests.streams import labelled, stored

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
ODD = None, True, -1, 0, 3, 2**70, 0.5, float("nan"), "", "/../../../x", [], {}, [[]], {"a": 1}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("evaluators.report.page.draw", lambda _: Drawn("", b"", b""))
    W.mkdir()


@pytest.fixture
def store():
    return stored(Path("s").absolute(), 20, train=labelled(0, 40), test=labelled(1, 9))


def spoiled(content, cases):
    """With a flipped bit, a cut, or a run of other bytes."""
    rng = random.Random(0)
    for _ in range(cases * ROUNDS):
        at = rng.randrange(len(content))
        flipped, other = bytes([content[at] ^ 1 << rng.randrange(8)]), rng.randbytes(4)
        ends = [flipped + content[at + 1 :]] * 4 + [b"", other + content[at + 4 :]]
        yield content[:at] + rng.choice(ends)


def edited(value):
    """With one value anywhere in it replaced by an odd one. Of a list, only the first."""
    yield from ODD
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: other} for other in edited(value[key]))
    elif isinstance(value, list) and value:
        yield from ([other, *value[1:]] for other in edited(value[0]))


def test_a_manifest_gives_its_own_rows_or_a_message(store):
    path, clean = Path("s/manifest.json"), rows_of("s")["train"]
    content = path.read_bytes()
    refused = 0
    for text in (
        *spoiled(content, 100),
        *(json.dumps(e).encode() for e in edited(json.loads(content))),
    ):
        path.write_bytes(text)
        try:
            train = open_store("s")["train"]
            found = np.array(train.features).tobytes(), [train.column("labels").tolist()]
        except InputError:
            refused += 1
        else:
            assert found == clean
    assert refused > 300


@pytest.mark.parametrize(
    "name",
    ["../s/shards/x.h5", "/x.h5", "..", "a/../../x.h5", "x.h5\n", "x\0.h5", "x" * 999 + ".h5"],
)
def test_a_manifest_names_only_files_among_its_shards(store, name):
    manifest = json.loads((path := Path("s/manifest.json")).read_text())
    manifest["splits"]["train"]["shards"][0]["file"] = name
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="bad shard name"):
        open_store("s")


def test_a_summary_gives_a_report_inside_its_folder_or_a_message(store, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    replay(store, "knn:k=2", delays=[0, 2], out="w/run", report=False)
    path, report = Path("w/run/summary.json"), Command(report_main)
    summary = json.loads(path.read_text())
    every = [other for other in edited(summary) if other != summary]
    for one in random.Random(0).sample(every, min(len(every), 10 * ROUNDS)):
        path.write_text(json.dumps(one))
        result = report.run("w/run", "--out=w/report")
        assert re.search("run is damaged|newer" if result.exit_code else "changed", result.stderr)
        assert {inner.name for inner in W.iterdir()} <= {"run", "report"}


def test_a_summary_cannot_lead_a_figure_out_of_its_folder():
    """Its delays are part of their names."""
    with pytest.raises(ValueError, match="cannot name a file"):
        write_files(W, {"figures/a_t-delay/../../../x.png": b""})
    assert list(Path().rglob("*")) == [W]


@pytest.mark.parametrize("path", ["../x.npy", "/x.npy", "predictions/../../000-test.npy"])
def test_a_summary_names_only_its_own_predictions(store, path):
    replay(store, "blind", out="run", report=False, audit=False)
    summary = Path("run/summary.json")
    summary.write_text(summary.read_text().replace("predictions/000-test.npy", path))
    assert "not one of its prediction files" in Command(report_main).error("run", "--out=r")


def test_a_graph_block_is_whole_or_is_not_used():
    rng, key = np.random.default_rng(0), "0" * 32
    block = Block(rng.integers(99, size=(9, 2), dtype="i4"), rng.random((9, 2), "f4"))
    GraphCache([W]).save("train", key, block)
    (path,), unused = W.iterdir(), 0
    for content in spoiled(path.read_bytes(), 400):
        path.write_bytes(content)
        found = GraphCache([W]).load(key, 9, 2)
        assert found is None or all(map(np.array_equal, found, block))
        unused += found is None
    assert unused > 350


def as_lists(arrays):
    return {name: (array.dtype, array.tolist()) for name, array in arrays.items()}


def test_saved_arrays_are_whole_or_are_refused():
    """Checkpoints, kept results and a run's counts. numpy alone reads some of these in part."""
    arrays = {"long": np.zeros(9000, "i1"), "text": np.array("a"), "last": np.arange(3.0)}
    write_arrays(path := Path("a.npz"), 1, arrays)
    content = path.read_bytes()
    shorter = [content.replace(b"(9000,)", b"(1000,)")]
    ends = [content[:-600] + end for end in spoiled(content[-600:], 300)]
    refused = 0
    for other in *shorter, *ends, *spoiled(content, 100):
        path.write_bytes(other)
        try:
            found = read_arrays(path, 1)
        except DAMAGE:
            refused += 1
        else:
            assert as_lists(found) == as_lists(arrays)
    assert refused > 200


def make_newer(path):
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    elif path.suffix == ".graph":
        path.write_bytes(path.read_bytes()[:8] + b"\2" + path.read_bytes()[9:])
    elif path.suffix == ".safetensors":
        path.write_bytes(path.read_bytes().replace(b'format\\": 1', b'format\\": 2'))
    else:
        write_arrays(path, 2, read_arrays(path, 1))


@pytest.mark.parametrize(
    ("name", "first", "pattern", "then"),
    [
        ("import-replace", "", "s/manifest.json", ""),
        ("synth", "", "s/manifest.json", ""),
        ("clear-cache", "", "s/manifest.json", ""),
        ("replay-stream", "", "run/summary.json", ""),
        ("replay-stream", "", "s/graphs/*.result", ""),
        ("score-identities", "", "report/scores.json", ""),
        ("extract-features", "", "s/manifest.json", "--replace"),
        ("extract-features", "--prepare", "s/*/plan.json", "--replace"),
        ("extract-features", "--prepare", "s/*/expected.json", "--replace"),
        ("extract-features", "--prepare", "s/*/projector.safetensors", ""),
        ("extract-features", "--part=1/2", "s/*/records/*.json", "--finish"),
        ("train-continual", "", "x/experiment.json", ""),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(name, first, pattern, then, monkeypatch):
    monkeypatch.setattr("stream.neighbours.digests.SETTLED_NANOSECONDS", 10**18)
    writer = WRITERS[name]()
    command = Command(writer.main)
    command(*f"{writer.line} {first}".split())
    make_newer(path := min(W.glob(pattern)))
    before = path.read_bytes(), set(state_of(W))
    result = command.run(*f"{writer.line} {then}".split())
    assert re.search(rf"Error: .*{path.name} was written by a newer version", result.stderr)
    assert result.exit_code
    assert (path.read_bytes(), set(state_of(W))) == before


def test_a_newer_checkpoint_is_refused(store, monkeypatch):
    monkeypatch.setattr("evaluators.core.kept.remove_checkpoints", lambda *_: None)
    options = {"checkpoint": W, "checkpoint_every": 0, "cache": False, "audit": False}
    replay(store, "ncm", **options)
    make_newer(*W.iterdir())
    before = state_of(W)
    with pytest.raises(NewerFormat, match="format 2"):
        replay(store, "ncm", **options)
    assert state_of(W) == before


@pytest.mark.parametrize("pattern", ["train*.graph", "digests.json"])
def test_newer_graphs_are_passed_over_and_left_alone(store, pattern, caplog, monkeypatch):
    monkeypatch.setattr("stream.neighbours.digests.SETTLED_NANOSECONDS", -(10**18))
    monkeypatch.setattr("stream.neighbours.digests.ALWAYS_HASHED_BYTES", 0)
    (clean,) = replay(store, "knn", cache=W, audit=False).results
    make_newer(*W.glob(pattern))
    before = state_of(W)
    (again,) = replay(store, "knn", cache=W, audit=False).results
    np.testing.assert_array_equal(again.online, clean.online)
    assert (state_of(W), caplog.text.count("a newer version")) == (before, 1)


def test_an_export_is_not_mixed_with_an_earlier_one(feature_store, tmp_path):
    stored(tmp_path / "a", train=labelled(0, 9), test=labelled(0, 9))
    stored(tmp_path / "b", train=labelled(1, 9))
    feature_store("export", "a", "out")
    assert "test_features.npy would be read" in feature_store.error(
        "export", "b", "out", "--replace"
    )
