"""`extract-features --scheduler`, on a real scheduler and workers."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from extract import tally
from stream import InputError, open_store
from stream.runtime.cluster import Cluster
from stream.store.parts import Parts, Unit
from tests.cluster import cluster  # noqa: F401
from tests.extract.pictures import assert_same

# ruff: noqa: F811
pytestmark = pytest.mark.slow
SHARDED = "--shard-rows=4"


@pytest.fixture
def scheduler(cluster):
    return f"--scheduler={cluster.address}"


def contents(store):
    """The shards are named by their checksums."""
    return sorted(str(path.relative_to(store)) for path in Path(store).rglob("*"))


def test_a_store_is_projected_again_and_faults_are_the_usual_ones(extract, listing, scheduler):
    job = "list.csv", "raw", "--projector=none", "--test-share=0", scheduler
    for path, _ in listing[20:40]:  # All in the last shard, so none is under way at the stop.
        Path(path).rename(f"{path}.away")
    assert "20 of 60" in extract.error(*job)
    for path, _ in listing[21:40]:
        Path(f"{path}.away").rename(path)
    assert "Left out 1 of" in extract(*job).stderr
    extract("raw", "here")
    extract("raw", "there", scheduler)
    assert_same("here", "there")
    assert len(open_store("there").splits) == 2


@pytest.mark.parametrize("order", [list, reversed])
def test_a_job_stops_on_the_same_failures_whichever_shard_is_first(
    extract, listing, monkeypatch, order
):
    class Ordered(Cluster):
        workers = 1

        def __init__(self):
            self.must_see = lambda files: None

        def run(self, function, units):
            return ((unit, function(unit)) for unit in order(units))

    monkeypatch.setattr("extract.job.connected", lambda *_: nullcontext(Ordered()))
    for path, _ in listing[20:]:
        Path(path).unlink()
    options = "--projector=none", "--test-share=0", "--shard-rows=12", "--scheduler=any"
    assert "as 4 of 24 images" in extract.error("list.csv", "s", *options)


def test_a_worker_that_outlives_its_job_leaves_the_store_alone(extract, listing):
    extract("list.csv", "s", "--projector=none")
    before, batch = contents("s"), {"features": np.ones((1, 2), "f4"), "labels": np.ones(1, int)}
    with pytest.raises(InputError, match="finished or removed"):
        Parts(Path("s"), "job", {"train": 1}).write(Unit("train", 0), batch, {})
    assert contents("s") == before


def test_workers_that_cannot_see_the_store_or_the_images_are_named(
    extract, listing, cluster, scheduler
):
    if not (local := Path("/proc/self/cwd")).exists():  # Each process's own working folder.
        pytest.skip("there is no /proc")
    for arguments in (["list.csv", local / "s"], ["list.csv", "s", "--images", local]):
        message = extract.error(*arguments, scheduler)
        assert message.count(f"cannot see {local}") == 2
        assert all(name in message for name in cluster.workers)
        assert not list(Path().glob("s/**/*.h5"))


def test_workers_find_own_code_that_is_named_by_a_relative_path(command, listing, scheduler):
    Path("own.py").write_text("from torch.nn import Flatten")
    options = "--backbone=own.py:Flatten", "--size=4", "--projector=none", "--device=cpu"
    command("list.csv", "here", *options)
    command("list.csv", "there", *options, scheduler)
    assert_same("here", "there")


def test_devices_are_the_workers_and_parts_are_refused(extract, listing, scheduler):
    assert "On worker worker-" in extract.error("list.csv", "s", scheduler, "--device=cuda:99")
    assert "--part cannot" in extract.error("list.csv", "s", scheduler, "--part=1/2")


def test_the_store_is_a_local_runs_also_when_a_worker_is_killed(
    extract, listing, cluster, scheduler, monkeypatch
):
    extract("list.csv", "local", SHARDED)
    monkeypatch.setattr("extract.worker.ImageWorker", None)  # No image is encoded here.
    assert "running on cpu in float32" in extract("list.csv", "spread", SHARDED, scheduler).stderr
    assert contents("spread") == contents("local")
    shutil.rmtree("spread")
    check, checks = tally.Tally.check, []

    def killing(self, root):
        checks.append(root)
        if len(checks) == 9:
            cluster.kill_worker()
        check(self, root)

    monkeypatch.setattr(tally.Tally, "check", killing)
    extract("list.csv", "spread", SHARDED, scheduler)
    assert len(cluster.workers) == 1
    assert contents("spread") == contents("local")
    assert_same("spread", "local")
