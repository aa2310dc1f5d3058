"""The `feature-store` command."""

import json
from pathlib import Path
from typing import Any

import click

from stream import import_split, open_store, synthesise
from stream.importers.interface import DECIMALS
from stream.importers.options import encoding_option, time_format_option
from stream.neighbours.cache import GRAPHS, holdings, remove
from stream.runtime.machine import project_version
from stream.runtime.scratch import gigabytes
from stream.runtime.terminal import Group, print_table, printable, reporting
from stream.store.export import export_store
from stream.store.folder import describe, verify_store
from stream.store.model import SPLITS

_store = click.argument("store", type=click.Path(path_type=Path))
_cache = click.option(
    "--cache",
    metavar="DIR",
    type=click.Path(path_type=Path, exists=True, file_okay=False),
    help="The folder given to replay-stream --cache.  [default: the store's own]",
)


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(project_version())
@click.pass_context
def main(context: click.Context) -> None:
    """Make and inspect stores: folders of features and labels that replay-stream replays."""
    context.with_resource(reporting())


def _show(store: Path, description: dict[str, Any]) -> None:
    splits = description["splits"]
    kind = ", synthetic" if description["synthetic"] else ""
    click.echo(
        printable(f"{store}: {description['dim']}-d, {description['classes']:,} classes{kind}")
    )
    rows = [
        [
            name,
            *(f"{s[key]:,}" for key in ("rows", "classes", "shards")),
            s["dtype"],
            ", ".join(s["columns"]),
        ]
        for name, s in splits.items()
    ]
    print_table(["split", "rows", "classes", "shards", "type", "columns"], rows, left=(0, 4, 5))


@main.command("import", short_help="Import features and labels as a split.")
@_store
@click.option("--split", type=click.Choice(SPLITS), default="train", show_default=True)
@click.option("--features", metavar="FILE", required=True, help="A row of numbers for each sample.")
@click.option("--labels", metavar="FILE", help="Integers or text.  [default: a part named 'label']")
@click.option("--ids", metavar="FILE", help="A name for each row.")
@click.option("--times", metavar="FILE", help="Numbers or dates, for --ir stream:H.")
@click.option("--groups", metavar="FILE", help="Each row's user, album or camera.")
@click.option("--norms", metavar="FILE", help="Each row's length before it was normalised.")
@click.option("--drop", metavar="COLUMN", multiple=True, help="It is no feature; repeatable.")
@click.option(
    "--keep",
    metavar="COLUMN",
    multiple=True,
    help="It is a feature, though it gives the label away or counts the rows; repeatable.",
)
@click.option("--replace", is_flag=True, help="Replace the split if it exists.")
@click.option("--append", is_flag=True, help="Add the rows to the end of the split.")
@click.option(
    "--header/--no-header",
    default=None,
    help="Whether text files start with column names.  [default: detected]",
)
@click.option(
    "--decimal",
    type=click.Choice(DECIMALS),
    help="The decimal mark in text files; the other parts thousands.  [default: detected]",
)
@time_format_option
@encoding_option
@click.option("--shard-rows", type=click.IntRange(1), help="Rows a shard.  [default: up to 128 MB]")
def import_(store: Path, replace: bool, append: bool, **options: Any) -> None:
    """Import arrays or tables as a split of STORE.

    It reads .npy, .npz, HDF5, .mat, .pt, safetensors, Parquet, Arrow, delimited text, .xlsx,
    JSON Lines, ARFF, LIBSVM and Matrix Market. Text and .npy may be compressed.

    \b
    Each FILE may be written as:
      data.npy         a file
      data.npz:NAME    an array, dataset or column in it
      NAME             the same, in the features file; -1 is a table's last column
      'part*.npy'      several files, in number order (1, 2, 10)
      folder           a Hugging Face data set
    """
    if replace and append:
        raise click.UsageError("Pass --replace or --append, not both.")
    import_split(store, mode="replace" if replace else "append" if append else "create", **options)
    _show(store, describe(open_store(store)))


@main.command()
@_store
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with how each split was made.")
@_cache
def info(store: Path, as_json: bool, cache: Path | None) -> None:
    """Show the splits of STORE, and its cached graphs."""
    description, held = describe(open_store(store)), holdings(cache or store / GRAPHS)
    if as_json:
        click.echo(json.dumps(description | {"cache": held}, indent=2))
        return
    _show(store, description)
    if held:
        click.echo()
        rows = [[one["name"], f"{one['files']:,}", gigabytes(one["bytes"])] for one in held]
        print_table(["cached", "files", "size"], rows, left=(0,))


@main.command("clear-cache", short_help="Remove cached graphs and results.")
@_store
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_cache
def clear_cache(store: Path, names: tuple[str, ...], cache: Path | None) -> None:
    """Remove the cached graphs and results of STORE: those named as by info, or else all."""
    open_store(store)
    click.echo(printable(f"{store}: freed {gigabytes(remove(cache or store / GRAPHS, names))}."))


@main.command()
@_store
def verify(store: Path) -> None:
    """Read all of STORE and check it against its checksums."""
    rows = sum(map(len, verify_store(store).splits.values()))
    click.echo(printable(f"{store}: OK, {rows:,} rows."))


@main.command(short_help="Write a store as .npy files.")
@_store
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option("--replace", is_flag=True, help="Replace files of the same names.")
def export(store: Path, folder: Path, replace: bool) -> None:
    """Write STORE to DIR as SPLIT_features.npy, SPLIT_labels.npy and so on."""
    for path in export_store(open_store(store), folder, replace=replace):
        click.echo(printable(str(path)))


@main.command(short_help="Write a synthetic stream.")
@_store
@click.option("--rows", type=click.IntRange(1), required=True, help="Rows of the train split.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--dim", type=click.IntRange(1), default=256, show_default=True)
@click.option("--classes", type=click.IntRange(1), default=712, show_default=True)
@click.option("--replace", is_flag=True, help="Replace all splits of an existing store.")
def synth(store: Path, **options: Any) -> None:
    """Write a synthetic stream shaped like CLOC: skewed classes, bursts and drift."""
    synthesise(store, **options)
    _show(store, describe(open_store(store)))
