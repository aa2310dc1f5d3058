"""The options of `replay-stream` that concern the neighbour search and the machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from stream.neighbours.settings import ENGINES, MODES, USUAL_RECALL

F = TypeVar("F", bound=Callable[..., Any])
_FOLDER = click.Path(path_type=Path, file_okay=False)
_OPTIONS = [
    click.option(
        "--search",
        type=click.Choice(MODES),
        default="auto",
        show_default=True,
        help="auto is exact while that is affordable.",
    ),
    click.option(
        "--recall",
        metavar="SHARE",
        type=float,
        default=USUAL_RECALL,
        show_default=True,
        help="The share of true neighbours that an approximate search should find.",
    ),
    click.option(
        "--search-seed",
        metavar="N",
        type=click.IntRange(0),
        default=0,
        help="Seeds an approximate search and its audit.",
    ),
    click.option(
        "--engine",
        type=click.Choice(ENGINES),
        default="auto",
        show_default=True,
        help="auto is cuda where that can run, and otherwise cpu.",
    ),
    click.option(
        "--graph-k",
        metavar="K",
        type=click.IntRange(1),
        help="Neighbours a row in the graph.  [default: 16, or the largest k]",
    ),
    click.option(
        "--threads",
        metavar="N",
        type=click.IntRange(1),
        help="[default: all that this process may use]",
    ),
    click.option(
        "--memory",
        metavar="SIZE",
        help="The most to allocate, such as 12G.  [default: all that this process may use]",
    ),
    click.option(
        "--scratch",
        metavar="DIR",
        type=_FOLDER,
        help="Where working files go; best on a local disk.  [default: beside the cache]",
    ),
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        help="Spread the work over this Dask scheduler's workers.",
    ),
    click.option(
        "--cache",
        metavar="DIR",
        type=_FOLDER,
        help="Where graphs and results are kept.  [default: in the store]",
    ),
    click.option("--no-cache", is_flag=True, help="Neither read nor keep a graph or result."),
]


def search_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
