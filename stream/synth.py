"""A synthetic stream shaped like CLOC: skewed classes, bursts, and drift.

A burst is one user's album: a few rows of one class, in one scene. Each class is found in a dozen
scenes and each scene in several classes, so that near neighbours often disagree. Over the stream,
classes wax and wane and their centres turn. Variance falls off as 1 / rank along the principal
directions. Test rows come singly from albums that are not in the stream, at evenly spread times.
"""

import os
from collections.abc import Generator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, whole_number
from stream.runtime.limits import MAX_CLASSES, MAX_ROWS, MAX_SYNTHETIC_DIM, check_limit
from stream.runtime.machine import usable_memory
from stream.runtime.progress import progress
from stream.runtime.scratch import gigabytes, require_disk
from stream.store.shards import ShardRows
from stream.store.writer import editing, usual_shard_rows

_CLASS, _SCENE, _ALBUM, _NOISE = 0.36, 0.7, 0.5, 0.95  # Typical lengths of a row's four parts.
_SCENES_PER_CLASS, _MEAN_BURST = 12, 3
_CHUNK = 4096
_START, _SECONDS = 1_072_915_200, 10 * 365 * 86_400  # Ten years from 2004.


class _World:
    """The classes and scenes of a seed, from which any chunk of rows can be drawn by itself."""

    def __init__(self, dim: int, classes: int, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        self.seed, self.dim = seed, dim
        spread = np.arange(1, dim + 1) ** -0.5
        rotation = np.linalg.qr(rng.standard_normal((dim, dim))).Q
        self.mixing = (spread[:, None] / np.linalg.norm(spread) * rotation).astype(np.float32)
        self.centres = rng.standard_normal((2, classes, dim), np.float32)
        self.scenes = rng.standard_normal((3 * classes, dim), np.float32)
        self.scenes_of = rng.integers(len(self.scenes), size=(classes, _SCENES_PER_CLASS))
        self.offset = rng.standard_normal(dim, np.float32) * np.float32(0.5 / dim**0.5)
        self.popularity = rng.permutation(1 / np.arange(2, classes + 2))
        self.phases = rng.uniform(0, 2 * np.pi, classes)

    def chunk(
        self, split: int, first: int, moments: NDArray[np.float64], burst: float
    ) -> ShardRows:
        """Rows at `moments`, which run from 0 to 1 over the stream."""
        rng = np.random.default_rng([self.seed, split, first])
        opens = rng.random(len(moments)) < 1 / burst
        opens[0] = True
        album, starts = opens.cumsum() - 1, np.flatnonzero(opens)
        labels = np.concatenate(
            [self._classes(rng, moments[part]) for part in np.array_split(starts, 8) if len(part)]
        )
        turn = (moments[starts, None] * np.pi / 2).astype(np.float32)
        centres = np.cos(turn) * self.centres[0, labels] + np.sin(turn) * self.centres[1, labels]
        scenes = self.scenes_of[labels, rng.integers(_SCENES_PER_CLASS, size=len(labels))]
        albums = _CLASS * centres + _SCENE * self.scenes[scenes]
        albums += _ALBUM * rng.standard_normal(albums.shape, np.float32)
        noise = _NOISE * rng.standard_normal((len(moments), self.dim), np.float32)
        rows = (albums[album] + noise) @ self.mixing + self.offset
        norms = np.linalg.norm(rows, axis=1)
        return {
            "features": (rows / norms[:, None]).astype(np.float16),
            "labels": labels[album],
            "times": _START + moments * _SECONDS,
            "groups": (split << 32) + first + starts[album],
            "norms": norms,
        }

    def _classes(self, rng: np.random.Generator, moments: NDArray[np.float64]) -> NDArray[np.int64]:
        weights = self.popularity * np.exp(np.sin(self.phases + 2 * np.pi * moments.mean()))
        return rng.choice(len(weights), len(moments), p=weights / weights.sum())

    def shards(
        self, name: str, rows: int, period: tuple[float, float], burst: float
    ) -> Generator[ShardRows]:
        split = ("pretrain", "train", "test").index(name) + 1
        step = max(1, usual_shard_rows(self.dim, itemsize=2) // _CHUNK) * _CHUNK
        with progress(f"Making synthetic {name}", rows) as task:
            for start in range(0, rows, step):
                chunks = []
                for first in range(start, min(start + step, rows), _CHUNK):
                    shares = (np.arange(first, min(first + _CHUNK, rows)) + 0.5) / rows
                    chunks.append(
                        self.chunk(split, first, np.interp(shares, (0, 1), period), burst)
                    )
                    task.advance(len(shares))
                yield {role: np.concatenate([c[role] for c in chunks]) for role in chunks[0]}


def synthesise(
    store: str | os.PathLike[str],
    rows: int,
    *,
    seed: int = 0,
    dim: int = 256,
    classes: int = 712,
    replace: bool = False,
) -> None:
    """Write a synthetic stream of `rows` rows, with 5% more as `pretrain` and 1% more as `test`."""
    whole_number("seed", seed, 0)
    for name, value, unit, limit in (
        ("rows", rows, "rows", MAX_ROWS),
        ("dim", dim, "columns", MAX_SYNTHETIC_DIM),
        ("classes", classes, "classes", MAX_CLASSES),
    ):
        count = whole_number(name, value, 1)
        check_limit("The synthetic stream", count, unit, limit, f"Lower --{name}.")
    if (size := 20 * int(classes) * int(dim)) > usable_memory():
        raise InputError(f"The classes need {gigabytes(size)} of memory. Lower --classes or --dim.")
    splits = {  # Each one's rows, period and mean burst.
        "pretrain": (-(-rows // 20), (-0.05, 0.0), _MEAN_BURST),
        "train": (rows, (0.0, 1.0), _MEAN_BURST),
        "test": (-(-rows // 100), (0.0, 1.0), 1),
    }
    origin = {"by": "synth", "synthetic": True, "seed": int(seed), "classes": int(classes)}
    with editing(Path(store)) as edit:
        if replace:
            edit.remove_all()
        for name in ("train", *splits):
            edit.check_free(name, "create")
        require_disk(Path(store), 2 * int(rows) * int(dim), "The features", "lower --rows")
        world = _World(dim, classes, seed)
        for name, settings in splits.items():
            shards = world.shards(name, *settings)
            edit.write(name, shards, origin, "create", "the synthetic stream")
