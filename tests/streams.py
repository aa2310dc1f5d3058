"""Small synthetic streams, including the kinds that break a careless search."""

import numpy as np

from stream import import_split, open_store


def _clusters(rng, n, d):
    return rng.normal(size=(7, d))[rng.integers(7, size=n)] + 0.4 * rng.normal(size=(n, d))


def _with_rows(x, rng, share, value):
    x[rng.random(len(x)) < share] = value
    return x


KINDS = {
    "clusters": _clusters,
    "isotropic": lambda rng, n, d: rng.normal(size=(n, d)),
    "steep": lambda rng, n, d: rng.normal(size=(n, d)) * 0.7 ** np.arange(d).clip(0, 20),
    "cone": lambda rng, n, d: 1 + 0.01 * rng.normal(size=(n, d)),
    "far": lambda rng, n, d: 1e4 + 0.01 * _clusters(rng, n, d),
    "drifting": lambda rng, n, d: rng.normal(size=(n, d)).cumsum(axis=0),
    "ties": lambda rng, n, d: rng.integers(-1, 2, size=(n, d)),
    "one_hot": lambda rng, n, d: np.eye(d)[rng.integers(d, size=n)] * rng.integers(1, 4, (n, 1)),
    "copies": lambda rng, n, d: rng.normal(size=(5, d))[rng.integers(5, size=n)],
    "zeros": lambda rng, n, d: _with_rows(_clusters(rng, n, d), rng, 0.3, 0),
    "outliers": lambda rng, n, d: _with_rows(_clusters(rng, n, d), rng, 0.01, 1e25),
    "all_scales": lambda rng, n, d: _clusters(rng, n, d) * 10 ** rng.uniform(-28, 28, (n, 1)),
    "tiny": lambda rng, n, d: 1e-41 * _clusters(rng, n, d),
}


def features(kind, rng, rows, dim):
    return KINDS[kind](rng, rows, dim).astype(np.float32)


def labelled(seed, rows, dim=6, classes=5):
    """Overlapping classes that come in short bursts."""
    rng = np.random.default_rng(seed)
    y = np.repeat(rng.integers(classes, size=rows), rng.integers(1, 4, size=rows))[:rows]
    return (rng.normal(size=(classes, dim))[y] + rng.normal(size=(rows, dim))).astype("f"), y


def stored(folder, shard_rows=None, mode="create", **splits):
    """A store of splits given as (features, labels) or as a dict of columns."""
    for split, arrays in splits.items():
        if isinstance(arrays, tuple):
            arrays = {"features": arrays[0], "labels": arrays[1]}
        np.savez(file := folder.with_suffix(".npz"), **arrays)
        import_split(folder, file, split=split, shard_rows=shard_rows, mode=mode)
    return open_store(folder)


def named(run, predictions):
    return [None if index < 0 else run.classes[index] for index in predictions]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
