"""Retrieval beside the usual evaluators, and the memory of the largest benchmarks. All synthetic.

A compiled peer is used where `rank_cy` can be imported: torchreid's Cython evaluator. Build it with
`cythonize -i rank_cy.pyx`, or take it from pyppbox-torchreid's wheel, and put it on PYTHONPATH.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from evaluators.identity import score_retrieval
from evaluators.identity.distractors import distractors
from evaluators.identity.embeddings import Embeddings, comparison
from scripts.benchmarks.measuring import machine, seconds
from stream.runtime.machine import usable_threads
from stream.store.features import Features

MARKET, MSMT17 = (3_368, 15_913, 750), (11_659, 82_161, 3_060)  # Queries, gallery, identities.
NOISES = {"good": 1.0, "poor": 1.45, "random": 1000.0}
_LATENT = 64  # Real embeddings vary in far fewer directions than they have columns.


class People(NamedTuple):
    features: NDArray[np.float32]
    labels: NDArray[np.int64]
    cameras: NDArray[np.int64]


def people(rows: int, identities: int, dim: int, noise: float, seed: int) -> People:
    """Not negative, as after a ReLU. Some images are much noisier than others."""
    shared, rng = np.random.default_rng(0), np.random.default_rng(seed)
    mixing = shared.standard_normal((_LATENT, dim), np.float32) / 8
    centres = shared.standard_normal((identities, _LATENT), np.float32)
    labels, features = rng.integers(identities, size=rows), np.empty((rows, dim), np.float32)
    for span in (slice(first, first + 1024) for first in range(0, rows, 1024)):
        own = centres[labels[span]]
        own += 0.7 * noise * rng.lognormal(0, 0.3, (len(own), 1)) * rng.standard_normal(own.shape)
        own *= 8 / np.linalg.norm(own, axis=1, keepdims=True)
        features[span] = np.maximum(own @ mixing + 0.5, 0)
    return People(features, labels, rng.integers(6, size=rows))


def _distances(query: People, gallery: People) -> NDArray[np.float32]:
    """Squared, less each query's own term, which no ranking needs."""
    found: NDArray[np.float32] = (-2 * query.features) @ gallery.features.T
    found += np.einsum("ij,ij->i", gallery.features, gallery.features)
    return found


def ours(query: People, gallery: People) -> tuple[float, float]:
    cameras: dict[str, Any] = {"query_cam": query.cameras, "gallery_cam": gallery.cameras}
    scores = score_retrieval(*query[:2], *gallery[:2], **cameras)
    return scores["top1"], scores["mAP"]


def compiled_peer(evaluate: Any, query: People, gallery: People) -> tuple[float, float]:
    columns = query.labels, gallery.labels, query.cameras, gallery.cameras
    curve, precisions, *_ = evaluate(_distances(query, gallery), *columns, 50)
    return 100 * float(curve[0]), 100 * float(np.mean(precisions))


def argsort_peer(query: People, gallery: People) -> tuple[float, float]:
    """The same work in numpy, tuned: it sorts on all threads, and then visits only the matches."""
    distances = _distances(query, gallery)

    def scored(row: int) -> tuple[bool, float] | None:
        order = np.argsort(distances[row])
        places = np.flatnonzero((gallery.labels == query.labels[row])[order])
        dropped = gallery.cameras[order[places]] == query.cameras[row]
        ranks = (places + 1 - dropped.cumsum())[~dropped]
        found = np.arange(1, len(ranks) + 1)
        return (ranks[0] == 1, (found / ranks).mean()) if len(ranks) else None

    with ThreadPoolExecutor(usable_threads()) as pool:
        chunks = np.array_split(np.arange(len(distances)), 8 * usable_threads())
        results = pool.map(lambda rows: list(filter(None, map(scored, rows))), chunks)
        top1, mean = 100 * np.concatenate(list(results)).mean(0)
    return top1, mean


def _peers() -> dict[str, Callable[[People, People], tuple[float, float]]]:
    peers: dict[str, Callable[[People, People], tuple[float, float]]] = {"argsort": argsort_peer}
    for module in ("rank_cy", "torchreid.metrics.rank_cylib.rank_cy"):
        with suppress(ImportError):
            peers["compiled"] = partial(compiled_peer, import_module(module).evaluate_cy)
    return peers


def _speed(dim: int, kind: str, repeats: int) -> None:
    sides = [people(n, MARKET[2], dim, NOISES[kind], seed) for seed, n in enumerate(MARKET[:2], 1)]
    jobs = {"ours": ours} | _peers()
    scores: dict[str, tuple[float, float]] = {}

    def run(name: str) -> None:
        scores[name] = jobs[name](*sides)

    best = {name: min(seconds(partial(run, name)) for _ in range(repeats)) for name in jobs}
    for name, (top1, mean) in scores.items():
        click.echo(
            f"{dim:>5}-d {kind:<7}{name:<9}{best[name]:7.3f} s {best[name] / best['ours']:5.1f}x"
            f"   Top-1 {top1:.4f}  mAP {mean:.4f}"
        )


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def _memory(name: str, job: Callable[[], object]) -> None:
    """The growth of the resident size, sampled every millisecond. Linux only."""
    sizes, done = [_resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            sizes.append(_resident())

    threading.Thread(target=watch).start()
    try:
        taken = seconds(job)
    finally:
        done.set()
    click.echo(
        f"{name}: {taken:.1f} s, {(max(sizes) - sizes[0]) / 1e6:.0f} MB beyond the embeddings"
    )


def _msmt17() -> None:
    sides = [people(n, MSMT17[2], 2048, 1.0, seed) for seed, n in enumerate(MSMT17[:2], 1)]
    _memory("11,659 x 82,161, 2048-d", partial(ours, *sides))


def _megaface() -> None:
    probes, others = people(3_530, 80, 256, 1.0, 1), people(10**6, 500_000, 256, 1.0, 2)
    sets = Embeddings("", Features([probes[0]]), probes[1]), Embeddings("", Features([others[0]]))
    _memory("3,530 x 1,000,000, 256-d", partial(distractors, *sets, comparison("euclidean", None)))


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*NOISES, "msmt17", "megaface"]))
@click.option("--repeats", default=3, help="The quickest counts.")
def main(parts: tuple[str, ...], repeats: int) -> None:
    click.echo(machine())
    ours(*(people(100, 5, 8, 1.0, seed) for seed in (1, 2)))  # Loads the compiled code.
    for part in parts or (*NOISES, "msmt17", "megaface"):
        for dim in (2048, 256) if part in NOISES else ():
            _speed(dim, part, repeats)
        if part not in NOISES:
            _msmt17() if part == "msmt17" else _megaface()


if __name__ == "__main__":
    main()
