import numpy as np
import pytest
import torch

from extract.network import projector
from extract.network.projector import Output
from stream import InputError


def test_output_keeps_norms_and_zero_rows_and_refuses_overflow():
    found = Output(None, True, "float32")(torch.tensor([[3.0, 4.0], [0.0, 0.0]]))
    np.testing.assert_allclose(found["features"], [[0.6, 0.8], [0, 0]], rtol=1e-6)
    assert found["norms"].tolist() == [5, 0]
    with pytest.raises(InputError, match="--dtype float32"):
        Output(None, False, "float16")(torch.tensor([[1e6]]))


def test_buffers_hold_each_usable_row_once():
    rng = np.random.default_rng(0)
    for rows in (3, 33, 1000, 5003):
        usable = rng.random(rows) < 0.9
        buffers = list(projector._buffers(usable, 900, rng))
        assert all(len(b) <= 932 and (np.diff(b) > 0).all() for b in buffers)
        assert sorted(np.concatenate(buffers)) == np.flatnonzero(usable).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("buffer_values", [2**26, 1])
def test_the_projector_learns_and_is_scored_on_rows_it_never_saw(monkeypatch, buffer_values):
    monkeypatch.setattr(projector, "_BUFFER_VALUES", buffer_values)
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=2000)
    noise = rng.standard_normal((2000, 300), np.float32)

    def accuracy(features):
        def read(rows):
            return torch.from_numpy(features[rows])

        return projector.fit_projector(read, 300, labels, 64, 40, 0, "cpu").about[
            "held_out_accuracy"
        ]

    assert accuracy(noise + 5 * np.eye(4, 300, dtype=np.float32)[labels]) > 0.95
    assert accuracy(noise) < 0.4  # These it can only learn by heart.
