"""Past a limit, one message comes before the work."""

import os
from pathlib import Path

import pytest

from stream import InputError
from stream.runtime.limits import MAX_JSON_BYTES
from tests.faults.writers import WRITERS, W
from tests.streams import labelled, stored


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rows=3000000000", "limit is 2,147,483,647"),
        ("--rows=9 --dim=60000", "limit is 8,192"),
        ("--rows=9 --classes=2000000", "limit is 1,000,000"),
        ("--rows=2000000000 --dim=8000", "will take 32,000.0 GB"),
    ],
)
def test_a_synthetic_stream(feature_store, options, message):
    assert message in feature_store.error("synth", "s", *options.split())
    assert not Path("s").exists()


def test_a_huge_manifest_is_not_read(feature_store, tmp_path):
    stored(tmp_path / "s", train=labelled(0, 9))
    os.truncate("s/manifest.json", MAX_JSON_BYTES + 1)
    assert "limit is 200,000,000" in feature_store.error("info", "s")


def test_no_store_is_written_with_more_shards_than_can_be_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    W.mkdir()
    writer = WRITERS["extract-features"]()
    for module in "stream.store.writer", "extract.job":
        monkeypatch.setattr(f"{module}.MAX_SHARDS", 1)
    assert "Raise --shard-rows" in writer.run().stderr
    with pytest.raises(InputError, match="raise --shard-rows"):
        stored(tmp_path / "s", 5, train=labelled(0, 9))
    assert not list(Path().glob("**/s"))
