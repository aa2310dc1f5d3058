"""Real streams, against counts from an independent float64 loop."""

import numpy as np
import pytest

from evaluators import replay
from stream import from_arrays, import_split, open_store
from stream.kernels.cpu import KERNEL_VARIABLE, kernel_names

FILES = {
    "outdoor": ("outdoor/outdoorStream.data", "outdoor/outdoorStream.labels"),
    "weather": ("weather/NEweather_data.csv", "weather/NEweather_class.csv"),
}


@pytest.fixture(scope="module")
def stores(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    for name, files in FILES.items():
        import_split(folder / name, *(real_data / file for file in files))
    return folder


@pytest.mark.parametrize("kernel", kernel_names())
@pytest.mark.parametrize(
    ("name", "head", "delay", "batch", "correct"),
    [
        ("outdoor", "knn:k=1", 0, 1, {"cosine": 3560, "euclidean": 3549}),
        ("outdoor", "knn:k=5", 0, 1, {"cosine": 3254, "euclidean": 3261}),
        ("outdoor", "knn:k=1", 10, 1, {"cosine": 2168, "euclidean": 2134}),
        ("outdoor", "knn:k=1", 0, 64, {"cosine": 2240, "euclidean": 2211}),
        ("outdoor", "ncm", 0, 1, {"euclidean": 2426}),
        ("weather", "knn:k=5", 0, 1, {"euclidean": 14226}),
        ("outdoor", "blind:window=1", 0, 1, {"cosine": 3609}),
        ("outdoor", "blind:window=1", 10, 1, {"cosine": 96}),
        ("weather", "blind:window=1", 0, 1, {"cosine": 12352}),
    ],
)
def test_correct_predictions(stores, monkeypatch, kernel, name, head, delay, batch, correct):
    monkeypatch.setenv(KERNEL_VARIABLE, kernel)
    for metric, count in correct.items():
        run = replay(stores / name, head, delays=delay, batch=batch, metric=metric, cache=False)
        assert run.results[0].correct == count


def test_retention_with_every_tenth_row_held_out(stores):
    train = open_store(stores / "outdoor")["train"]
    x, y, held = train.features[:], train.column("labels"), np.arange(4000) % 10 == 9
    store = from_arrays(x[~held], y[~held], test=(x[held], y[held]))
    result = replay(store, "knn:k=1", ir=[100, 400]).results[0]
    assert (result.correct, result.scored) == (3199, 3600)
    assert result.IR == {"100": 0.9, "400": 0.9225, "all": 0.9225}
