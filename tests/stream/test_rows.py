import numpy as np

from stream import from_arrays
from stream.rows import RowOptions, _widened
from stream.views import stream_rows
from tests import reference
from tests.streams import labelled


def test_every_float16_widens_as_numpy_does():
    bits = np.arange(2**16, dtype=np.uint16)
    np.testing.assert_array_equal(_widened(bits), bits.view(np.float16).astype(np.float32))


def test_the_scaler_follows_its_definition_from_any_start(monkeypatch):
    monkeypatch.setattr("stream.rows.CHECKPOINT_ROWS", 16)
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
