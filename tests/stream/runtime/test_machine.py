import pytest

from stream.runtime.machine import usable_memory


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "2000000", "job/step/memory.max": "max"}),
        ("3:memory:/\n4:cpu:/job", {"memory/memory.limit_in_bytes": "2000000"}),
    ],
)
def test_memory_follows_the_tightest_cgroup(tmp_path, membership, files):
    assert usable_memory(tmp_path) > 2_000_000
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_memory(tmp_path) == 2_000_000
