"""Whole commands of this checkout and of another, in turn, by default on synthetic 256-d rows."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median

import click

from scripts.benchmarks import datasets
from scripts.benchmarks.measuring import machine, seconds

_OURS = Path(__file__).resolve().parents[2]
_THEIRS = click.argument(
    "checkout", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)
_REPEATS = click.option("--repeats", type=click.IntRange(1), default=3)
Figures = Mapping[str, float]


def _command(checkout: Path, module: str, *arguments: object, **environment: str) -> float:
    """The seconds of a command from that checkout."""
    line = [sys.executable, "-c", f"from {module} import main; main()", *map(str, arguments)]
    settings = os.environ | environment | {"PYTHONPATH": str(checkout)}
    settings.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    return seconds(
        partial(subprocess.run, line, cwd=checkout, env=settings, check=True, capture_output=True)
    )


def _compare(measure: Callable[[Path, Path], Figures], checkout: Path, repeats: int) -> None:
    """`measure` is given a checkout and an empty folder."""
    rounds: dict[Path, list[Figures]] = {_OURS: [], checkout: []}
    for _ in range(repeats):
        for place, figures in rounds.items():
            with tempfile.TemporaryDirectory() as folder:
                figures.append(measure(place, Path(folder)))
    for name in rounds[_OURS][0]:
        ours, theirs = ([own[name] for own in figures] for figures in rounds.values())
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        click.echo(f"{name}: {median(ours):.3g} against {median(theirs):.3g}, ratio {ratio:.3g}")


def _synthetic(rows: int) -> Path:
    folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    datasets.synthetic(store := Path(folder, "store"), rows)
    return store


@click.group(help=__doc__)
def main() -> None:
    click.echo(machine())


@main.command("first-run")
@_THEIRS
@_REPEATS
def first_run(checkout: Path, repeats: int) -> None:
    """Seconds on 4,000 rows, from nothing compiled. Each step finds what those before it left."""
    store, usual = _synthetic(4000), ["--head=acm", "--head=blind"]
    steps = {
        "acm and blind": [*usual, "--no-report"],
        "the same again": [*usual, "--no-report"],
        "with the report": usual,
        "ncm, slda, ridge and er": ["--head=ncm", "--head=slda", "--head=ridge", "--head=er"],
    }

    def measure(place: Path, folder: Path) -> Figures:
        replay = partial(_command, place, "evaluators.cli", store, NUMBA_CACHE_DIR=str(folder))
        return {
            name: replay("--no-cache", *options, f"--out={folder / name}")
            for name, options in steps.items()
        }

    _compare(measure, checkout, repeats)


@main.command()
@_THEIRS
@click.option("--store", type=click.Path(resolve_path=True, path_type=Path), help="A ready store.")
@click.option("--rows", type=click.IntRange(100_000), default=4_000_000, help="Without --store.")
@click.option("--delay", type=click.IntRange(0), default=0)
@_REPEATS
def approx(checkout: Path, store: Path | None, rows: int, delay: int, repeats: int) -> None:
    """Seconds of the approximate search, with its audit, and the recall that the audit finds."""
    stream = store or _synthetic(rows)
    options = "--head=acm", "--search=approx", "--no-cache", "--no-report", "--no-audit"

    def measure(place: Path, folder: Path) -> Figures:
        replay = partial(_command, place, "evaluators.cli", stream, *options, f"--delay={delay}")
        replay("--rows=70000", f"--out={folder / 'compiling'}")
        replay(f"--out={folder / 'run'}")
        search = json.loads((folder / "run" / "summary.json").read_text())["search"]
        return {name: search[name] for name in ("seconds", "recall")}

    _compare(measure, checkout, repeats)


if __name__ == "__main__":
    main()
