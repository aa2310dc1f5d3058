"""Synthetic streams on which lists that were tuned on the past alone miss many neighbours."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Rows = NDArray[np.float32]


def one_hot(rng: Generator, rows: int) -> Rows:
    """Four categorical columns: few distinct rows, and many ties."""
    columns = [np.eye(n, dtype=np.float32)[rng.integers(n, size=rows)] for n in (3, 7, 20, 40)]
    return np.hstack(columns)


def class_after_class(
    rng: Generator, rows: int, classes: int = 400, dim: int = 48, apart: float = 1.0
) -> Rows:
    """Gaussian classes. Under a delay that is longer than a class, no query sees its own."""
    means = apart * rng.normal(size=(classes, dim))
    x = means[np.arange(rows) * classes // rows] + rng.normal(size=(rows, dim))
    return np.asarray(x, np.float32)


def clusters_then_noise(rng: Generator, rows: int, clusters: int = 200, dim: int = 48) -> Rows:
    """Tight clusters, but for the last third."""
    x = rng.normal(size=(clusters, dim))[rng.integers(clusters, size=rows)]
    x += 0.1 * rng.normal(size=x.shape)
    x[2 * rows // 3 :] = rng.normal(size=(rows - 2 * rows // 3, dim))
    return np.asarray(x, np.float32)


def random_walk(rng: Generator, rows: int, dim: int = 16) -> Rows:
    return rng.normal(size=(rows, dim)).cumsum(axis=0).astype(np.float32)
