"""A damaged file is read or refused. It never crashes a reader, or takes much memory."""

import tracemalloc

import pytest

from tests.fuzzing import is_read, targets

FOUND = {
    "megaface.json": [196],
    "plain.mat": [130, 6445],
}  # Faults that longer runs met.


@pytest.mark.slow
def test_damaged_files_are_read_or_refused(tmp_path):
    for name in targets(tmp_path):
        assert is_read(tmp_path, name, None), name
        tracemalloc.start()
        read = [is_read(tmp_path, name, seed) for seed in (*range(20), *FOUND.get(name, ()))]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert not all(read), name
        assert peak < 2**30, name
