import numpy as np
import pytest

from stream import from_arrays
from stream import rows as scaler
from stream.rows import RowOptions, _widened
from stream.runtime.machine import usable_threads
from stream.store.views import stream_rows
from tests import reference
from tests.streams import labelled


def test_every_float16_widens_as_numpy_does():
    bits = np.arange(2**16, dtype=np.uint16)
    np.testing.assert_array_equal(_widened(bits), bits.view(np.float16).astype(np.float32))


def test_the_scaler_follows_its_definition_from_any_start(monkeypatch):
    monkeypatch.setattr(scaler, "CHECKPOINT_ROWS", 16)
    x, y = labelled(0, 100)
    x[:, 0], x[:, 1] = 0.1, x[:, 1] + 1e4
    test = labelled(1, 9)
    inputs = stream_rows(from_arrays(x, y, test=test), RowOptions(scale=True))
    late = inputs.learned.read(70, 91)
    whole = inputs.learned.read(0, 100)
    np.testing.assert_array_equal(late, whole[70:91])
    np.testing.assert_allclose(whole, reference.scaled(x, x)[0], 1e-6)
    np.testing.assert_allclose(
        inputs.test(50).read(0, 9), reference.scaled(x[:50], test[0])[1], 1e-6
    )


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_affinity_and_cgroup(tmp_path, monkeypatch, membership, files, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_threads(tmp_path) == threads
