"""Each command's time and peak memory at a usual size and at ten times it, on synthetic data."""

import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from scripts.benchmarks.measuring import machine
from scripts.benchmarks.watching import usage
from stream import import_split, synthesise

COMMANDS = Path(sysconfig.get_path("scripts"))
DIM = 256


class Case(NamedTuple):
    """Commands run in turn, in a folder that `prepare` has filled. {n} in one is the size."""

    unit: str
    size: int
    prepare: Callable[[int], object]
    commands: dict[str, str]


def _identities(rows: int, people: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    centres = np.random.default_rng(0).standard_normal((people, DIM), np.float32)
    labels = np.arange(rows) % people
    noise = np.random.default_rng([1, seed]).standard_normal((rows, DIM), np.float32)
    return centres[labels] + noise, labels


def _arrays(rows: int) -> None:
    for name, array in zip("xy", _identities(rows, 700), strict=True):
        np.save(name, array)


def _table(rows: int) -> None:
    x, y = _identities(1000, 700)
    lines = "".join(f"{','.join(map(str, a))},{b}\n" for a, b in zip(x, y, strict=True))
    Path("rows.csv").write_text(lines * (rows // 1000))


def _stream(rows: int, classes: int = 712) -> None:
    synthesise("store", rows, classes=classes)


def _run_of(heads: int) -> None:
    _stream(10_000)
    specs = [f"--head=knn:k={k + 1}" for k in range(heads)]
    command = [str(COMMANDS / "replay-stream"), "store", *specs, "--no-report", "--out=run"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _two_sides(rows: int, file: str = "set.npz", queries: int = 3400) -> None:
    (x, y), (q, labels) = _identities(rows, rows // 20), _identities(queries, rows // 20, 1)
    np.savez(file, query_f=q, query_label=labels, gallery_f=x, gallery_label=y)


def _pairs(pairs: int) -> None:
    np.savez("set.npz", features=_identities(2 * pairs, 700)[0], same=np.arange(pairs) % 2)


def _crowd(rows: int) -> None:
    x, y = _identities(3500, 80)
    np.savez("set.npz", features=x, labels=y)
    np.save("crowd", 2**0.5 * np.random.default_rng(2).standard_normal((rows, DIM), np.float32))


def _experiment(steps: int) -> None:
    _two_sides(4000, queries=1000)
    for step in range(steps):
        (folder := Path(f"runs/mine/seed-{step // 5}/step-{step % 5 + 1}")).mkdir(parents=True)
        (folder / "set.npz").hardlink_to("set.npz")


def _images(count: int) -> None:
    from PIL import Image

    rng = np.random.default_rng(0)
    for n in range(count):
        (folder := Path(f"images/{n % 50}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            folder / f"{n}.png"
        )


def _trainable(rows: int) -> None:
    _arrays(rows)
    import_split("store", "x.npy", labels="y.npy")


def _labelled(*commands: str) -> dict[str, str]:
    """Each under its first two words."""
    return {f"`{' '.join(command.split()[:2])}`": command for command in commands}


_LEARNERS = "--head=ncm --head=slda --head=er:batch=128 --no-cache"
CASES = {
    "store": Case(
        "rows",
        50_000,
        _arrays,
        _labelled(
            "feature-store synth made --rows={n}",
            "feature-store import store --features=x.npy --labels=y.npy",
            "feature-store info store",
            "feature-store verify store",
            "feature-store export store exported",
        ),
    ),
    "text": Case(
        "rows",
        10_000,
        _table,
        {"`feature-store import`, CSV": "feature-store import s --features=rows.csv --labels=-1"},
    ),
    "search": Case(
        "rows",
        20_000,
        _stream,
        {
            "`replay-stream`, exact search": "replay-stream store --search=exact",
            "`replay-stream`, cached, with its report": "replay-stream store --out=run",
        },
    ),
    "approx": Case(
        "rows",
        40_000,
        _stream,
        {"`replay-stream`, approximate search": "replay-stream store --search=approx"},
    ),
    "learners": Case(
        "rows",
        20_000,
        _stream,
        {"`replay-stream`, three learners": f"replay-stream store {_LEARNERS}"},
    ),
    "classes": Case(
        "classes",
        1000,
        partial(_stream, 20_000),
        {"`replay-stream`, three learners": f"replay-stream store {_LEARNERS} --out=run"},
    ),
    "report": Case("heads", 4, _run_of, {"`replay-report`": "replay-report run --out=report"}),
    "retrieval": Case(
        "gallery rows",
        16_000,
        _two_sides,
        _labelled("score-identities retrieval set.npz", "score-identities centres set.npz"),
    ),
    "pairs": Case("pairs", 6000, _pairs, _labelled("score-identities pairs set.npz")),
    "distractors": Case(
        "distractors", 50_000, _crowd, _labelled("score-identities distractors set.npz crowd.npy")
    ),
    "steps": Case("saved steps", 10, _experiment, _labelled("score-identities steps runs")),
    "extract": Case(
        "images",
        500,
        _images,
        {
            "`extract-features`": "extract-features images store --backbone=resnet18.a1_in1k "
            "--size=32"
        },
    ),
    "train": Case(
        "rows",
        10_000,
        _trainable,
        {"`train-continual`": "train-continual store runs --method=fkd --seeds=1 --epochs=2"},
    ),
}


def _measured(case: Case, size: int, folder: Path) -> list[tuple[float, int, int]]:
    folder.mkdir()
    with chdir(folder):
        case.prepare(size)
        lines = (command.format(n=size).split() for command in case.commands.values())
        found = [usage([str(COMMANDS / name), *rest], folder) for name, *rest in lines]
    shutil.rmtree(folder)
    return found


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--warm/--cold", default=False, help="--cold first runs once untimed, to compile.")
def main(names: tuple[str, ...], warm: bool) -> None:
    click.echo(f"{machine()}\n\n| Command | Size | Seconds | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        for case in (CASES[name] for name in names or CASES):
            sizes = [case.size] * (1 if warm else 2) + [10 * case.size]
            *_, usual, large = (_measured(case, size, Path(temporary, "case")) for size in sizes)
            for label, before, after in zip(case.commands, usual, large, strict=True):
                click.echo(
                    f"| {label} | {case.size:,} → {10 * case.size:,} {case.unit} | "
                    f"{before[0]:.1f} → {after[0]:.1f} | "
                    f"{before[1] / 1e6:,.0f} → {after[1] / 1e6:,.0f} |"
                )


if __name__ == "__main__":
    main()
